//! What `dbweir throttle` has ordered. It stands until it expires, through reloads and restarts.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    activity::{MAX_THROTTLES, Target, Throttle},
    explain,
    health::ThrottleRow,
    state_file::{StateFile, Versioned},
};

/// What is to last longer belongs in the config, as a class.
const MAX_SPAN: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    port: u16,
    target: Target,
    limit: u32,
    /// By the wall clock, which alone goes on through a reboot.
    expires: SystemTime,
}

pub struct ThrottleList {
    file: StateFile<Versioned<Vec<Order>>>,
    orders: Vec<Order>,
}

impl ThrottleList {
    pub fn of(control_socket: &Path) -> Self {
        let file = StateFile::lasting(control_socket, "throttles");
        let mut list = Self { orders: file.load(), file };
        list.expire();
        list
    }

    /// Throttles the target at all of these ports, or at none. Returns when that expires.
    pub fn set(
        &mut self,
        ports: &[u16],
        target: &Target,
        limit: u32,
        span: Duration,
    ) -> Result<SystemTime> {
        ensure!(
            (Duration::from_secs(1)..=MAX_SPAN).contains(&span),
            "a throttle may last from 1s to 30days; for longer, make a class"
        );
        let others = |port| self.at(port).filter(|order| order.target != *target).count();
        ensure!(
            ports.iter().all(|&port| others(port) < MAX_THROTTLES),
            "a gate may have at most {MAX_THROTTLES} throttles; lift one with `off`"
        );
        let expires = SystemTime::now() + span;
        for &port in ports {
            self.lift(port, target);
            self.orders.push(Order { port, target: target.clone(), limit, expires });
        }
        Ok(expires)
    }

    /// False if there was no such throttle.
    pub fn lift(&mut self, port: u16, target: &Target) -> bool {
        self.orders.extract_if(.., |it| it.port == port && it.target == *target).count() > 0
    }

    /// Returns the ports and targets of those that have expired.
    pub fn expire(&mut self) -> Vec<(u16, Target)> {
        let now = SystemTime::now();
        self.orders.extract_if(.., |it| it.expires <= now).map(|it| (it.port, it.target)).collect()
    }

    pub fn save(&self) -> Result<()> {
        self.file.save(self.orders.clone())
    }

    pub fn throttles(&self, port: u16) -> Vec<Throttle> {
        self.at(port).map(|it| Throttle { target: it.target.clone(), limit: it.limit }).collect()
    }

    pub fn rows(&self, port: u16) -> Vec<ThrottleRow> {
        let row = |order: &Order| ThrottleRow {
            target: order.target.clone(),
            limit: order.limit,
            expires_at: explain::timestamp(order.expires),
        };
        self.at(port).map(row).collect()
    }

    fn at(&self, port: u16) -> impl Iterator<Item = &Order> {
        self.orders.iter().filter(move |order| order.port == port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_gate_takes_no_more_but_can_change_one() {
        let dir = tempfile::tempdir().unwrap();
        let mut list = ThrottleList::of(&dir.path().join("control.sock"));
        let (user, hour) =
            (|number: usize| Target::User(number.to_string()), Duration::from_secs(3600));
        (0..MAX_THROTTLES).for_each(|number| _ = list.set(&[1], &user(number), 1, hour).unwrap());
        assert!(list.set(&[2, 1], &user(MAX_THROTTLES), 1, hour).is_err());
        assert!(list.set(&[2], &user(0), 1, Duration::MAX).is_err());
        assert_eq!(list.throttles(2), []);
        list.set(&[1], &user(0), 7, hour).unwrap();
        let throttles = list.throttles(1);
        assert_eq!((throttles.len(), throttles.last().unwrap().limit), (MAX_THROTTLES, 7));
    }
}
