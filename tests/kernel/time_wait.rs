//! Some kernels mishandle the drop of a SYN that reuses a tuple in TIME_WAIT. There it passes, and
//! elsewhere it is parked.

use std::{
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::Result;
use lab::{Lab, wait};
use socket2::{Domain, Socket, Type};

use crate::{
    CROWD, assert_replays_arrived,
    support::{assert_all_answered, burst, failed_open, ms, one_slot_and},
};

/// Below those that the lab's hosts hand out.
const CLIENT_PORT: u16 = 9000;

/// Always from the same port. The server closes first, which leaves it the tuple in TIME_WAIT.
fn visit(lab: &Lab) -> Result<()> {
    let server = lab.address;
    lab.network.client.within(|| {
        let mut socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, CLIENT_PORT)).into())?;
        socket.connect_timeout(&server.into(), wait::HANG)?;
        socket.set_read_timeout(Some(wait::HANG))?;
        // No startup packet is this short.
        socket.write_all(&[0; 4])?;
        Ok(socket.read_to_end(&mut Vec::new()).map(drop)?)
    })?;
    let in_time_wait = format!(":{CLIENT_PORT:04X} 06 ");
    wait::until("the tuple is in TIME_WAIT", || {
        let sockets = || Ok(fs::read_to_string("/proc/thread-self/net/tcp")?);
        Ok(lab.network.server.within(sockets)?.contains(&in_time_wait))
    })
}

#[test]
#[ignore = "for a guest"]
fn a_syn_that_reuses_a_tuple_gets_in() -> Result<()> {
    let mut lab = Lab::start()?;
    let mut reuser = lab.guest()?;
    let gate = lab.gate_with(&one_slot_and(reuser.class("reuser", "")))?;
    lab.as_guest(&mut reuser, visit)?;
    wait::until("its SYN has found no slot", || {
        let before = gate.status()?.parked_connections;
        let crowd = burst(&lab, CROWD, lab.cpu_query(ms(100)));
        gate.wait_until("the crowd lines up", |status| status.parked_connections > before)?;
        lab.as_guest(&mut reuser, visit)?;
        assert_all_answered(&crowd.finish()?.total());
        let status = gate.status()?;
        Ok(status.class("reuser")?.parked > 0 || failed_open(&status, "time_wait") > 0)
    })?;
    assert_replays_arrived(&gate)
}
