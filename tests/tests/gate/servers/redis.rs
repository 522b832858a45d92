//! Redis's connections are gated when they are new, and never after.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load, Pool},
    process::{Process, Run},
    services::Kind,
    wait,
};

use crate::support::{assert_all_answered, gate_with_one_slot, ms};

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
fn a_snapshot_is_not_taken_for_the_servers_own_work() -> Result<()> {
    let lab = Lab::serving(&[Kind::Redis], None)?;
    let redis = |words: &[&str]| lab.redis_tool("redis-cli").args(words).run();
    redis(&["EVAL", "for n = 1, 400000 do redis.call('SET', n, n) end", "0"])?;
    let dir = lab.dir().join("redis");
    let gate = lab.gate()?;
    let mut saver = lab.redis_tool("redis-cli");
    let _saver = Process::start(saver.args(["-r", "-1", "-i", "0.002", "BGSAVE"]), lab.dir())?;
    wait::until("snapshots are written", || Ok(dir.join("dump.rdb").exists()))?;
    let load = Load::patient(Arrivals::steady(400.0, ms(2000)), "PING".into());
    assert_all_answered(&load.start(&lab.clients, lab.destination()).finish()?.total());
    gate.wait_until("the thread is seen to be idle", |it| it.cpu_usage < 0.3 && it.shed == 0)?;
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
