//! Every kind of dialogue comes through a parked start unharmed.

use std::{thread, time::Duration};

use anyhow::Result;
use lab::{
    Lab,
    client::Session,
    wire::{
        postgres::Request::{CopyData, CopyDone, Extended, Simple},
        tls::Version,
    },
};

use crate::line::Line;

/// Runs `dialogue`, after which the session must still be in step with the server.
fn converse(dialogue: impl FnOnce(&Lab, &mut Line, &mut Session) -> Result<()>) -> Result<()> {
    converse_in(&Lab::start()?, dialogue)
}

fn converse_in(
    lab: &Lab,
    dialogue: impl FnOnce(&Lab, &mut Line, &mut Session) -> Result<()>,
) -> Result<()> {
    let (mut line, mut session) = Line::new(lab)?;
    dialogue(lab, &mut line, &mut session)?;
    assert_eq!(session.query("SELECT 'in step'")?, ["in step"]);
    line.finish()
}

#[test]
fn extended_protocol() -> Result<()> {
    converse(|_, line, session| {
        line.park(session, &[Extended("SELECT 6 * 7")])?;
        assert_eq!(session.reply()?, ["42"]);
        Ok(())
    })
}

#[test]
fn a_pipeline_keeps_its_order() -> Result<()> {
    converse(|_, line, session| {
        line.park(session, &[Extended("SELECT 1"), Extended("SELECT 2"), Simple("SELECT 3")])?;
        // These travel in a segment of their own, behind the parked one.
        session.send(&[Extended("SELECT 4"), Simple("SELECT 5")])?;
        for expected in ["1", "2", "3", "4", "5"] {
            assert_eq!(session.reply()?, [expected]);
        }
        Ok(())
    })
}

#[test]
fn a_request_and_a_reply_split_over_segments() -> Result<()> {
    converse(|_, line, session| {
        let request = Simple("SELECT repeat('x', 1000) FROM generate_series(1, 500)").encode()?;
        let (head, tail) = request.split_at(3);
        line.park_with(session, |session| session.send_bytes(head))?;
        for piece in tail.chunks(20) {
            session.send_bytes(piece)?;
            thread::sleep(Duration::from_millis(5));
        }
        assert!(session.reply()? == vec!["x".repeat(1000); 500]);
        Ok(())
    })
}

fn an_unparked_transaction(lab: &Lab, line: &mut Line, session: &mut Session) -> Result<()> {
    let mut rival = lab.connect()?;
    session.query("CREATE TABLE marks ()")?;
    line.park(session, &[Simple("BEGIN")])?;
    session.reply()?;
    // While the transaction idles, its slot goes to others, and a new line forms.
    line.park(&mut rival, &[Simple("SELECT count(*) FROM marks")])?;
    let parked = line.gate.status()?.parked_requests;
    session.query("INSERT INTO marks DEFAULT VALUES")?;
    assert!(session.query("SELECT 1 / 0").is_err());
    session.query("ROLLBACK")?;
    assert_eq!(rival.reply()?, ["0"]);
    assert_eq!(line.gate.wait_until_idle()?.parked_requests, parked);
    Ok(())
}

#[test]
fn nothing_is_parked_inside_a_transaction() -> Result<()> {
    converse(an_unparked_transaction)
}

#[test]
fn nothing_is_parked_inside_a_transaction_under_tls() -> Result<()> {
    converse_in(&Lab::encrypted(Version::Tls13)?, an_unparked_transaction)
}

#[test]
fn copy_in_and_out() -> Result<()> {
    converse(|_, line, session| {
        let rows: Vec<_> = (0..2000).map(|number| format!("{number}\n")).collect();
        session.query("CREATE TABLE numbers (n int)")?;
        line.park(session, &[Simple("COPY numbers FROM STDIN")])?;
        session.reply()?;
        for row in &rows {
            session.send(&[CopyData(row)])?;
        }
        session.send(&[CopyDone])?;
        session.reply()?;

        line.park(session, &[Simple("COPY (SELECT n FROM numbers ORDER BY n) TO STDOUT")])?;
        assert!(session.reply()? == rows);
        Ok(())
    })
}

#[test]
fn a_notification_reaches_a_listener_whose_request_is_parked() -> Result<()> {
    converse(|lab, line, session| {
        // On the Unix socket, so that it does not wait behind the listener.
        let mut notifier = Session::open(&lab.clients, lab.local_target())?;
        session.query("LISTEN news")?;
        line.park(session, &[Simple("SELECT 'mine'")])?;
        notifier.query("NOTIFY news, 'extra'")?;
        assert_eq!(session.reply()?, ["mine"]);
        assert_eq!(session.notifications(), ["extra"]);
        Ok(())
    })
}
