//! The thread that asks the server each second how many connections it has and may have, and
//! whether they pile up behind a lock.
//!
//! Its work grows with the connections, so it runs at an ordinary priority.

use std::{
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{
    admission::{episodes::pileup::MIN_WAITERS, headroom::Survey},
    daemon::{mailbox::Mailbox, state::GateState},
    kernel::{
        privileges::{self, Urgency},
        turnover,
        wake::wait_to_read,
    },
    servers::{Gauge, Kind},
};

const EVERY: Duration = Duration::from_secs(1);

pub struct Surveyor {
    pub state: Arc<GateState>,
    pub surveys: Mailbox<Survey>,
}

impl Surveyor {
    pub fn run(self) {
        privileges::schedule(Urgency::Fair);
        let (mut gauge, mut is_new) = (None, false);
        loop {
            wait_to_read([self.state.survey_thread.as_fd()], EVERY);
            self.state.survey_thread.clear();
            if self.state.is_stopping() {
                return;
            }
            let server = self.state.new_server.lock().unwrap().take();
            if let Some(server) = server {
                let open = Kind::of(self.state.table.protocol()).gauge;
                (gauge, is_new) = (open.map(|open| open(&server)), true);
            }
            let has_just_attached = is_new;
            let survey = gauge.as_mut().map(|gauge| self.survey(gauge, is_new));
            let trouble = survey.as_ref().and_then(|it| it.as_ref().err());
            *self.state.limit_unknown.lock().unwrap() = trouble.map(|it| format!("{it:#}"));
            is_new &= !self.surveys.offer(survey.and_then(Result::ok).unwrap_or_default());
            self.state.grant_thread.wake();
            let gauge = gauge.as_ref().and_then(|gauge| gauge.as_deref().ok());
            self.look_for_pileup(gauge, has_just_attached);
        }
    }

    /// Sessions that have slept since before the gate attached are not among the sleepers.
    fn look_for_pileup(&self, gauge: Option<&dyn Gauge>, has_just_attached: bool) {
        let is_due = has_just_attached
            || self.state.sleepers.load(Relaxed) >= MIN_WAITERS
            || self.state.pileup.lock().unwrap().is_some();
        let pileup = gauge.filter(|_| is_due).and_then(Gauge::pileup);
        *self.state.pileup.lock().unwrap() = pileup;
    }

    fn survey(&self, gauge: &mut Result<Box<dyn Gauge>>, is_new: bool) -> Result<Survey> {
        let configured = self.state.classes().config.max_connections();
        let list = || turnover::open_connections(self.state.port);
        match (gauge, configured) {
            (Ok(gauge), _) => {
                let is_wanted = is_new || self.state.wants_connections.load(Relaxed);
                let connections = is_wanted.then(list).transpose()?;
                // Last, so that few clients come or go before the grant thread has the count.
                let read = gauge.read().context("the server's memory cannot be read")?;
                Ok(Survey { limit: configured.or(read.limit), connections, ..read })
            }
            (Err(_), Some(limit)) => {
                let connections = list()?;
                let (limit, sessions) = (Some(limit), connections.len() as u32);
                Ok(Survey { limit, sessions, exempt: 0, connections: Some(connections) })
            }
            (Err(why), None) => anyhow::bail!("{why:#}"),
        }
    }
}
