//! A way to park one chosen request, for long enough to do something about it.

use std::{thread, time::Duration};

use anyhow::Result;
use lab::{Lab, client::Session, gate::Gate, wire::postgres::Request};

use crate::support::{gate_with_one_slot, ms};

const CROWD: usize = 16;

/// What each of the crowd asks for: within its lease, and together most of a second.
const CROWD_COST: Duration = ms(50);

/// Younger connections are newcomers, which have a lane of their own.
const SETTLING: Duration = ms(600);

/// A gate with one slot, and a crowd that queues for it ahead of the session under test.
pub struct Line<'a> {
    pub gate: Gate,
    lab: &'a Lab,
    crowd: Vec<Session>,
    crowd_is_waiting: bool,
}

impl<'a> Line<'a> {
    /// Also returns the session to test.
    pub fn new(lab: &'a Lab) -> Result<(Self, Session)> {
        let gate = gate_with_one_slot(lab)?;
        let session = lab.connect()?;
        let crowd = (0..CROWD).map(|_| lab.connect()).collect::<Result<_>>()?;
        thread::sleep(SETTLING);
        Ok((Self { gate, lab, crowd, crowd_is_waiting: false }, session))
    }

    pub fn park(&mut self, session: &mut Session, requests: &[Request]) -> Result<()> {
        self.park_with(session, |session| session.send(requests))
    }

    /// Lines the crowd up, calls `send`, and returns once what it sent has been parked.
    pub fn park_with(
        &mut self,
        session: &mut Session,
        send: impl FnOnce(&mut Session) -> Result<()>,
    ) -> Result<()> {
        self.drain()?;
        // Each is a newcomer until its first answer.
        for session in self.crowd.iter_mut().chain([&mut *session]) {
            session.query("SELECT")?;
        }
        let before = self.gate.status()?.parked_requests;
        for member in &mut self.crowd {
            member.send(&[Request::Simple(&self.lab.cpu_query(CROWD_COST))])?;
        }
        self.crowd_is_waiting = true;
        let lined_up = self.gate.wait_until("all of the crowd but one is parked", |status| {
            status.parked_requests >= before + CROWD - 1
        })?;
        // The crowd sends nothing more, so the next request to be parked can only be this one.
        send(session)?;
        self.gate.wait_until("the request is parked", |status| {
            status.parked_requests > lined_up.parked_requests
        })?;
        Ok(())
    }

    /// Checks that the crowd was served, that no slot is left, and that no replay went missing.
    pub fn finish(mut self) -> Result<()> {
        self.drain()?;
        let status = self.gate.wait_until_idle()?;
        // TCP's own retransmission would hide a replay that was lost or damaged.
        assert_eq!((status.fail_open, status.breaker), (0, None));
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        if std::mem::take(&mut self.crowd_is_waiting) {
            for member in &mut self.crowd {
                assert_eq!(member.reply()?.len(), 1);
            }
        }
        Ok(())
    }
}
