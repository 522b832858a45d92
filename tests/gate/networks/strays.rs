//! Ingress sees a segment before TCP has checked it. One that TCP rejects must change nothing.

use anyhow::Result;
use lab::{
    Lab,
    network::{Forgery, Tap},
    wait,
    wire::postgres::Request,
};

use super::{line_of_logins, narrow};
use crate::{
    line::Line,
    support::{assert_all_answered, gate_with_one_slot},
};

const FAR: i32 = 1 << 30;
const STRAY: Request = Request::Simple("SELECT 'stray'");

/// Returns once the server's TCP has seen them.
fn send_strays(lab: &Lab, tap: &mut Tap) -> Result<()> {
    let challenges = || lab.network.server.counter("TcpExtTCPChallengeACK");
    let (before, data) = (challenges()?, STRAY.encode()?);
    for flow in tap.flows()?.into_values() {
        // Within the window, but not the very next byte.
        tap.forge(flow, 1000, Forgery::Reset)?;
        for off_by in [FAR, -FAR, -1000] {
            for forgery in [Forgery::Data(&data), Forgery::Fin, Forgery::Reset] {
                tap.forge(flow, off_by, forgery)?;
            }
        }
    }
    wait::until("TCP challenges a reset", || Ok(challenges()? > before))
}

#[test]
fn strays_start_no_request() -> Result<()> {
    let lab = Lab::start()?;
    let gate = gate_with_one_slot(&lab)?;
    let (mut tap, mut session) = (Tap::new(&lab)?, lab.connect()?);
    session.query("SELECT 1")?;
    let before = gate.wait_until_idle()?.requests;
    send_strays(&lab, &mut tap)?;
    let status = gate.status()?;
    assert_eq!((status.requests, status.holders, status.waiters), (before, 0, 0));
    assert_eq!(session.value("SELECT 'mine'")?, "mine");
    assert_eq!(gate.status()?.requests, before + 1);
    Ok(())
}

#[test]
fn strays_end_no_wait_and_no_hold() -> Result<()> {
    let lab = Lab::start()?;
    let (mut line, mut session) = Line::new(&lab)?;
    let mut tap = Tap::new(&lab)?;
    line.park(&mut session, &[Request::Simple("SELECT 'mine'")])?;
    let before = line.gate.status()?.requests;
    // The crowd gets them too, and one of it holds the slot.
    send_strays(&lab, &mut tap)?;
    assert_eq!(session.reply()?, ["mine"]);
    let status = line.gate.status()?;
    // It was the last in line. Had it lost its place, its retransmission would have gone ahead.
    assert_eq!((status.requests, status.waiting_requests), (before, 0));
    line.finish()
}

#[test]
fn a_stray_reset_frees_no_parked_syn() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate_with(&narrow(&lab, "patient"))?;
    let mut tap = Tap::new(&lab)?;
    let logins = line_of_logins(&lab, &gate)?;
    for flow in tap.flows()?.into_values() {
        tap.forge(flow, FAR, Forgery::Reset)?;
    }
    let clients = logins.finish()?.total();
    assert_all_answered(&clients);
    // A SYN that lost its place would be sent again, and be offered a second time.
    assert_eq!(gate.wait_until_idle()?.offered, clients.offered);
    Ok(())
}
