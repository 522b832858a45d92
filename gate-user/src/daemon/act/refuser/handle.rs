//! What the rest of the daemon may read of a refuser, and set.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicI32, AtomicU64, Ordering::Relaxed},
};
use std::time::Instant;

use gate_common::origin::{CLASSES, ClassId, Origin};
use tokio::sync::Notify;

use super::{
    Certificate, Replicas,
    postgres::{Fallbacks, login_id},
};

#[derive(Clone)]
pub struct RefuserHandle(pub(super) Arc<Common>);

pub(super) struct Common {
    pub gate_name: Mutex<String>,
    pub certificate: Mutex<Certificate>,
    pub server_pid: AtomicI32,
    pub fallbacks: Mutex<Fallbacks>,
    pub replicas: Replicas,
    pub shed: [AtomicU64; CLASSES],
    pub shed_for_headroom: AtomicU64,
    pub resets: AtomicU64,
    pub cancels_forwarded: AtomicU64,
    pub stop: Notify,
}

impl RefuserHandle {
    pub fn new(gate_name: &str, certificate: Certificate) -> Self {
        Self(Arc::new(Common {
            gate_name: Mutex::new(gate_name.into()),
            certificate: certificate.into(),
            server_pid: AtomicI32::default(),
            fallbacks: Mutex::default(),
            replicas: Replicas::default(),
            shed: Default::default(),
            shed_for_headroom: AtomicU64::default(),
            resets: AtomicU64::default(),
            cancels_forwarded: AtomicU64::default(),
            stop: Notify::new(),
        }))
    }

    pub fn configure(&self, gate_name: &str, certificate: Certificate) {
        *self.0.gate_name.lock().unwrap() = gate_name.into();
        *self.0.certificate.lock().unwrap() = certificate;
    }

    /// Call it at each attach: a standby's clients are refused in other words than a primary's.
    pub fn set_server(&self, pid: i32) {
        self.0.server_pid.store(pid, Relaxed);
    }

    /// The refuser's thread ends once the refusals under way are done.
    pub fn stop(&self) {
        self.0.stop.notify_one();
    }

    pub fn replicas(&self) -> &Replicas {
        &self.0.replicas
    }

    /// Whether a plaintext StartupMessage is the retry of a login that was refused under TLS. If so,
    /// it counts as shed, and the caller must keep it from the server. The lock is held only briefly.
    pub fn cuts_off(&self, origin: Origin, message: &[u8], now: Instant) -> bool {
        let login = login_id(message);
        let is_retry = self.0.fallbacks.lock().unwrap().is_retry(origin.client, login, now);
        self.0.shed[origin.class.index()].fetch_add(is_retry.into(), Relaxed);
        self.0.resets.fetch_add(is_retry.into(), Relaxed);
        is_retry
    }

    pub fn shed(&self, class: ClassId) -> u64 {
        self.0.shed[class.index()].load(Relaxed)
    }

    pub fn shed_total(&self) -> u64 {
        self.0.shed.iter().map(|count| count.load(Relaxed)).sum()
    }

    /// Those of the shed that were kept from the server's last connections.
    pub fn shed_for_headroom(&self) -> u64 {
        self.0.shed_for_headroom.load(Relaxed)
    }

    /// Those of the shed that got a reset in place of a message.
    pub fn resets(&self) -> u64 {
        self.0.resets.load(Relaxed)
    }

    pub fn cancels_forwarded(&self) -> u64 {
        self.0.cancels_forwarded.load(Relaxed)
    }
}
