//! Hosts wired to a server. Their namespaces have no names, so they end with their last user.

mod awkward;
mod firewall;
mod tap;

use std::{
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::AsRawFd,
    panic,
    process::{self, Command},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use socket2::{Domain, Socket, Type};

pub use awkward::{Awkward, come_back, damage};
pub use firewall::Hook;
pub use tap::{Flow, Forgery, Tap};

use crate::process::Run;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

pub struct Network {
    pub server: Host,
    pub client: Host,
    hosts: u8,
}

impl Network {
    pub(crate) fn new() -> Result<Self> {
        let (server, client) = (Host::new(1)?, Host::new(2)?);
        server.run("ip link set lo up")?;
        client.wire_to(&server, "eth0")?;
        Ok(Self { server, client, hosts: 2 })
    }

    /// One more host for clients, with the next address and a wire of its own to the server.
    pub(crate) fn add_host(&mut self) -> Result<Host> {
        self.hosts += 1;
        let (host, device) = (Host::new(self.hosts)?, format!("eth{}", self.hosts));
        host.wire_to(&self.server, &device)?;
        for family in [Family::V4, Family::V6] {
            self.server.run(&format!("ip route add {} dev {device}", host.address(family)))?;
        }
        Ok(host)
    }

    /// From now on segments fit the wire and carry whole checksums.
    pub fn turn_offloads_off(&self) -> Result<()> {
        for host in [&self.server, &self.client] {
            host.run("ethtool --offload eth0 tx off rx off sg off tso off gso off gro off")?;
        }
        Ok(())
    }
}

/// A network namespace with one address of each family.
#[derive(Clone)]
pub struct Host {
    namespace: Arc<File>,
    number: u8,
}

impl Host {
    fn new(number: u8) -> Result<Self> {
        let namespace = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
            Ok(File::open("/proc/thread-self/ns/net")?)
        })?;
        Ok(Self { namespace: Arc::new(namespace), number })
    }

    /// The namespace that the lab was started in. It has none of the lab's addresses.
    pub(crate) fn this_machine() -> Result<Self> {
        Ok(Self { namespace: Arc::new(File::open("/proc/self/ns/net")?), number: 0 })
    }

    /// Joins this host's `eth0` to a new `device` of the server.
    fn wire_to(&self, server: &Self, device: &str) -> Result<()> {
        let peer = format!("/proc/{}/fd/{}", process::id(), self.namespace.as_raw_fd());
        server.run(&format!("ip link add {device} type veth peer name eth0 netns {peer}"))?;
        for (host, device) in [(server, device), (self, "eth0")] {
            let [v4, v6] = [Family::V4, Family::V6].map(|family| host.address(family));
            host.run(&format!("ip address add {v4}/24 dev {device}"))?;
            host.run(&format!("ip address add {v6}/64 dev {device} nodad"))?;
            host.run(&format!("ip link set {device} up"))?;
        }
        self.run("ip link set lo up")?;
        // A storm from one address goes through its ports faster than TIME_WAIT gives them back.
        self.set("ipv4/ip_local_port_range", "10000 64999")?;
        self.set("ipv4/tcp_tw_reuse", "1")
    }

    /// These come from the ranges set aside for documentation.
    pub fn address(&self, family: Family) -> IpAddr {
        match family {
            Family::V4 => Ipv4Addr::new(192, 0, 2, self.number).into(),
            Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, self.number.into()).into(),
        }
    }

    /// Moves the calling thread to this host.
    pub(crate) fn enter(&self) -> nix::Result<()> {
        setns(&*self.namespace, CloneFlags::CLONE_NEWNET)
    }

    /// Does `work` on this host; the sockets and processes that it makes stay there.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            self.enter()?;
            work()
        })
    }

    /// With `IPPROTO_RAW` it sends whole packets, and with another protocol it hears them.
    pub(crate) fn raw_socket(&self, domain: Domain, protocol: i32) -> Result<Socket> {
        self.within(|| Ok(Socket::new(domain, Type::RAW, Some(protocol.into()))?))
    }

    /// Runs a command, whose words are split at spaces, on this host.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut words = line.split_whitespace();
        let program = words.next().context("the command is empty")?;
        self.within(|| Command::new(program).args(words).run())
    }

    /// One of the network stack's own counters, by the name that `nstat` gives it.
    pub fn counter(&self, name: &str) -> Result<u64> {
        let table = self.run(&format!("nstat --ignore --noupdate --zeros {name}"))?;
        let value = table.split_whitespace().skip_while(|&word| word != name).nth(1);
        Ok(value.with_context(|| format!("the kernel has no counter {name}"))?.parse()?)
    }

    /// Changes a setting below `/proc/sys/net`, on this host alone.
    fn set(&self, setting: &str, value: &str) -> Result<()> {
        self.within(|| Ok(fs::write(format!("/proc/sys/net/{setting}"), value)?))
            .with_context(|| format!("cannot set {setting}"))
    }
}

/// Namespaces belong to threads, so a passing one leaves the caller's as it was.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}
