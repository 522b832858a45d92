//! Finds the network namespace in which a port's server listens.

use std::os::{
    linux::net::SocketAddrExt,
    unix::net::{SocketAddr, UnixDatagram},
};

use anyhow::{Result, ensure};
use nix::unistd::geteuid;
use tracing::warn;

use crate::kernel::{
    cgroup::Mounts,
    discover::{self, Server},
    netns::Namespace,
    sock_diag,
};

/// These only hold a published port on the host. Its traffic goes past them, to the container.
const PORT_HOLDERS: [&str; 3] = ["docker-proxy", "dockerd", "conmon"];

pub struct Site {
    pub namespace: Namespace,
    pub server: Server,
}

impl Site {
    /// The daemon's own namespace comes first. None if nothing listens anywhere.
    pub fn find(port: u16, mounts: &Mounts) -> Result<Option<Self>> {
        if let Some(site) = Self::at_home(port, mounts)? {
            return Ok(Some(site));
        }
        let mut found = Namespace::containers().filter_map(|namespace| {
            let listeners = namespace.enter(|| discover::listeners(port)).ok()?;
            (!listeners.is_empty()).then_some((namespace, listeners))
        });
        let Some((namespace, listeners)) = found.next() else { return Ok(None) };
        ensure!(
            found.next().is_none(),
            "several containers listen on port {port}; start the daemon within one, with `nsenter --net`"
        );
        Ok(Some(Self { namespace, server: Server::behind(listeners, mounts)? }))
    }

    pub fn at_home(port: u16, mounts: &Mounts) -> Result<Option<Self>> {
        let listeners = discover::listeners(port)?;
        if listeners.is_empty() {
            return Ok(None);
        }
        let (namespace, server) = (Namespace::own()?, Server::behind(listeners, mounts)?);
        Ok((!PORT_HOLDERS.contains(&server.name.as_str())).then_some(Self { namespace, server }))
    }
}

/// Keeps other daemons off a port. An abstract socket belongs to the calling thread's network
/// namespace, as the port does, and goes with the daemon.
///
/// Anybody may bind such a name. None if another user has, who must not keep the gate from starting.
pub fn lock(port: u16) -> Result<Option<UnixDatagram>> {
    let name = format!("dbweir/{port}");
    if let Ok(lock) = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?) {
        return Ok(Some(lock));
    }
    let owners = sock_diag::owners_of_abstract(&name).unwrap_or_default();
    ensure!(
        !owners.is_empty() && owners.iter().all(|&user| !user.is_root() && user != geteuid()),
        "another dbweir already gates port {port}; stop that one first (`ss -xap src @{name}` names it)"
    );
    warn!(
        "another user holds the socket @{name}, so a second dbweir would not be kept off port {port}"
    );
    Ok(None)
}
