//! More clients: on other hosts, and in cgroups of their own.

mod cgroup;

use std::{mem, net::IpAddr};

use anyhow::Result;

pub use cgroup::{Cgroup, Quota};

use crate::{
    Lab,
    client::Clients,
    network::{Family, Host},
    place::Place,
};

/// Clients that the gate can tell from the lab's usual ones. They share those clients' CPU.
pub struct Guest {
    host: Host,
    place: Place,
    clients: Clients,
}

impl Guest {
    pub fn address(&self, family: Family) -> IpAddr {
        self.host.address(family)
    }

    pub fn clients(&self) -> &Clients {
        &self.clients
    }

    /// Puts the guest's programs in `cgroup`. Loads, pools and sessions are threads of this
    /// process, and stay in its cgroup.
    pub fn in_cgroup(self, cgroup: &Cgroup) -> Self {
        Self { place: cgroup.place(&self.place), ..self }
    }

    /// A `[[gate.class]]` for this guest's addresses, with further `settings`.
    pub fn class(&self, name: &str, settings: &str) -> String {
        let [v4, v6] = [Family::V4, Family::V6].map(|family| self.address(family));
        class(name, &format!("from = [\"{v4}\", \"{v6}\"]\n{settings}"))
    }

    fn trade_places(&mut self, lab: &mut Lab) {
        mem::swap(&mut self.host, &mut lab.network.client);
        mem::swap(&mut self.place, &mut lab.client);
        mem::swap(&mut self.clients, &mut lab.clients);
    }
}

/// A `[[gate.class]]`, for [`GateOptions::settings`](crate::gate::GateOptions::settings).
pub fn class(name: &str, settings: &str) -> String {
    format!("[[gate.class]]\nname = \"{name}\"\n{settings}\n")
}

impl Lab {
    /// Clients on a new host, whose address follows the last one's.
    pub fn guest(&mut self) -> Result<Guest> {
        let host = self.network.add_host()?;
        self.guest_on(host)
    }

    /// Clients on the server's own host, which connect from its address.
    pub fn local_guest(&self) -> Result<Guest> {
        self.guest_on(self.network.server.clone())
    }

    /// Every client that `work` starts is the guest's, and may run on afterwards.
    pub fn as_guest<T>(&mut self, guest: &mut Guest, work: impl FnOnce(&Self) -> T) -> T {
        guest.trade_places(self);
        let result = work(self);
        guest.trade_places(self);
        result
    }

    fn guest_on(&self, host: Host) -> Result<Guest> {
        let place = self.client.on_host(&host);
        Ok(Guest { clients: Clients::at(&place)?, host, place })
    }
}
