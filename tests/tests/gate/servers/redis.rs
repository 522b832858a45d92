//! Redis's connections are gated when they are new, and never after.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
};

use anyhow::Result;
use lab::{Lab, client::Pool, services::Kind, wait};

use crate::support::{gate_with_one_slot, ms};

#[test]
fn an_idle_server_refuses_no_silent_connection() -> Result<()> {
    const CLIENTS: usize = 5000;
    const THREADS: usize = 100;
    let lab = Lab::serving(&[Kind::Redis], None)?;
    let gate = lab.gate()?;
    let server = (lab.address.ip(), Kind::Redis.port());
    let open = || (0..CLIENTS / THREADS).map(|_| TcpStream::connect(server)).collect::<Vec<_>>();
    let sockets = lab.network.client.within(|| {
        thread::scope(|scope| {
            let threads = [(); THREADS].map(|()| scope.spawn(open));
            Ok(threads
                .into_iter()
                .flat_map(|it| it.join().unwrap())
                .collect::<Result<Vec<_>, _>>()?)
        })
    })?;
    let status = gate.wait_until_idle()?;
    assert_eq!(status.shed, 0);
    assert!(status.offered >= CLIENTS, "{status:?}");

    for mut socket in sockets {
        let mut answer = [0; 7];
        socket.set_read_timeout(Some(wait::HANG))?;
        socket.write_all(b"PING\r\n")?;
        socket.read_exact(&mut answer)?;
        assert_eq!(&answer, b"+PONG\r\n");
    }
    Ok(())
}

#[test]
fn no_command_is_parked() -> Result<()> {
    let lab = Lab::serving(&[Kind::Redis], None)?;
    // With this limit and this load, PostgreSQL's and MySQL's requests are parked.
    let gate = gate_with_one_slot(&lab)?;
    let pool = Pool::looping(&lab, 16, lab.cpu_query(ms(5)))?;
    thread::sleep(ms(1500));
    assert!(pool.stop()?.count() > 0);
    let status = gate.wait_until_idle()?;
    assert_eq!((status.offered, status.parked_requests, status.fail_open), (16, 0, 0));
    Ok(())
}
