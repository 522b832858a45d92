//! Everything that the daemon finds by name.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    btf_maps::SkStorage,
    macros::{btf_map, map},
    maps::{Array, CgroupArray, HashMap, LpmTrie, LruHashMap, RingBuf, SockMap},
};
use gate_common::{
    abi::{Handshake, MAX_MATCHES, Offsets, Settings},
    conn::Conn,
    origin::Match,
    segment::Tuple,
    table::{RECORDS, Table},
};

#[unsafe(no_mangle)]
static SETTINGS: Settings = Settings {
    netns_cookie: 0,
    port: 0,
    spares_time_wait: 0,
    offsets: Offsets {
        task_pid: 0,
        task_cpu_time: 0,
        sock_net: 0,
        sock_backlog: 0,
        sock_most_backlog: 0,
        net_cookie: 0,
    },
};

/// Reads one of the settings, which the verifier then knows as a constant.
pub fn setting<T: Copy>(field: impl FnOnce(&Settings) -> &T) -> T {
    // SAFETY: a reference is valid for reads. It is volatile because the loader rewrites it.
    unsafe { core::ptr::read_volatile(field(&SETTINGS)) }
}

pub fn port() -> u32 {
    setting(|s| &s.port)
}

#[map]
pub static TABLE: Array<Table> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// Parked packets and wake-ups.
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(4 << 20, 0);

/// The PIDs of tasks whose weights may have to change.
#[map]
pub static REWEIGH: RingBuf = RingBuf::with_byte_size(64 << 10, 0);

/// The PIDs of tasks that get a CPU for a request which has not been judged.
#[map]
pub static STARTS: RingBuf = RingBuf::with_byte_size(4 << 10, 0);

/// The records of connections that have no socket yet. Entries that name a freed record are
/// harmless, and are left to age out.
#[map]
pub static HANDSHAKES: LruHashMap<Tuple, Handshake> =
    LruHashMap::with_max_entries(RECORDS as u32, 0);

/// Each socket's [`Conn`], as words because the kernel must accept the type's BTF.
#[btf_map]
pub static CONNS: SkStorage<[u64; size_of::<Conn>() / 8]> = SkStorage::new();

#[map]
pub static REFUSERS: SockMap = SockMap::with_max_entries(2, 0);

/// The database's cgroup.
#[map]
pub static CGROUP: CgroupArray = CgroupArray::with_max_entries(1, 0);

/// Each network has the first class that has it or a network around it.
#[map]
pub static CLASS_NETWORKS: LpmTrie<[u8; 16], Match> =
    LpmTrie::with_max_entries(2 * MAX_MATCHES, BPF_F_NO_PREALLOC);

/// By cgroup id.
#[map]
pub static CLASS_CGROUPS: HashMap<u64, Match> =
    HashMap::with_max_entries(2 * MAX_MATCHES, BPF_F_NO_PREALLOC);
