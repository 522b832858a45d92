//! The grant thread's count of the server's connections, and its verdicts on the last few.

use std::{
    net::{IpAddr, Ipv6Addr},
    sync::atomic::Ordering::Relaxed,
    time::Instant,
};

use gate_common::headroom::Step;

use crate::{
    admission::{
        Plan, Wait,
        headroom::{Headroom, Occupancy, Survey},
    },
    daemon::{
        classes::{Class, Classes},
        mailbox::Mailbox,
        state::GateState,
    },
    kernel::{clock::Now, turnover::TurnoverRing},
};

pub struct HeadroomKeeper {
    headroom: Headroom,
    ring: TurnoverRing,
    surveys: Mailbox<Survey>,
    /// The kernel side's level, from before the ring was last read.
    level: u64,
    may_refuse: bool,
}

impl HeadroomKeeper {
    pub fn new(ring: TurnoverRing, surveys: Mailbox<Survey>) -> Self {
        Self { headroom: Headroom::default(), ring, surveys, level: 0, may_refuse: false }
    }

    /// Brings the count up to date.
    pub fn catch_up(&mut self, state: &GateState, classes: &Classes, plan: &Plan, now: Now) {
        self.level = state.table.watermark().level();
        self.may_refuse = plan.is_enforcing() && plan.breaker.is_none() && !plan.database_silent;
        let headroom = &mut self.headroom;
        let is_complete = self.ring.drain(|event| {
            let at = now.instant - now.since(event.at);
            let address = Ipv6Addr::from(event.address).to_canonical();
            match event.step() {
                Step::Dialled => headroom.dialled(address, at),
                Step::Opened => {
                    headroom.opened(event.cookie, address, classes.get(event.class).priority, at)
                }
                Step::Closed => headroom.closed(event.cookie, at),
            }
        });
        if !is_complete {
            headroom.lose_count();
        }
        if let Some(survey) = self.surveys.take() {
            headroom.survey(survey, now.instant);
        }
        state.wants_connections.store(headroom.wants_connections(), Relaxed);
    }

    pub fn tick(&mut self, now: Instant) -> Option<Occupancy> {
        self.headroom.tick(now);
        self.headroom.occupancy()
    }

    /// Whether a new connection that could be let in must be refused after all.
    pub fn refuses(&mut self, address: IpAddr, class: Class, now: Instant) -> bool {
        let address = address.to_canonical();
        let is_refusable = self.may_refuse && !matches!(class.wait, Wait::Patient | Wait::Bypass);
        let refuses = is_refusable && self.headroom.refuses(address, class.priority, now);
        if !refuses {
            self.headroom.dialled(address, now);
        }
        refuses
    }

    /// Tells the kernel side how many more SYNs it may pass alone.
    pub fn publish(&self, state: &GateState, now: Instant) {
        let room = self.headroom.room(now).map(|it| if self.may_refuse { it } else { i32::MAX });
        state.table.watermark().set(self.level, room);
    }
}
