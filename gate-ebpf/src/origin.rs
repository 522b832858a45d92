//! Finds a client's class and valve. Ingress sees only the server's cgroup, so a hook on each
//! class's cgroups tags the SYNs that leave them.

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_TCP_SYN_SENT, bpf_sock_tuple},
    helpers::{
        bpf_sk_cgroup_id, bpf_sk_lookup_tcp, bpf_sk_release, bpf_skb_ancestor_cgroup_id,
        bpf_skb_cgroup_id,
    },
    macros::{cgroup_skb, map},
    maps::{LruHashMap, lpm_trie::Key},
    programs::SkBuffContext,
};
use gate_common::{
    origin::{ClientId, Match, Origin},
    segment::{Segment, Seq, Tuple},
};

use crate::{
    maps::{CLASS_CGROUPS, CLASS_NETWORKS, setting},
    socket::{PASS, Skb},
};

const DEEPEST_CGROUP: i32 = 16;

#[derive(Clone, Copy)]
#[repr(C)]
struct Tag {
    cgroup: u64,
    class: u64,
}

/// By initial sequence number, which NAT on the way from a container leaves alone.
#[map]
static TAGS: LruHashMap<Seq, Tag> = LruHashMap::with_max_entries(4096, 0);

#[cgroup_skb(egress)]
pub fn tag(ctx: SkBuffContext) -> i32 {
    if let Some(syn) = Segment::parse(&Skb(&ctx)).filter(Segment::is_syn) {
        let (skb, mut class) = (ctx.skb.skb, Match::NONE);
        for level in 0..DEEPEST_CGROUP {
            // SAFETY: `skb` is the context, and the map's value is copied at once.
            let found = unsafe { CLASS_CGROUPS.get(bpf_skb_ancestor_cgroup_id(skb, level)) };
            class = found.map_or(class, |&found| class.min(found));
        }
        // SAFETY: `skb` is the context.
        let _ = TAGS.insert(
            syn.seq,
            Tag { cgroup: unsafe { bpf_skb_cgroup_id(skb) }, class: class.0.into() },
            0,
        );
    }
    PASS
}

fn match_address(address: [u8; 16]) -> Match {
    CLASS_NETWORKS.get(Key::new(128, address)).copied().unwrap_or(Match::NONE)
}

/// For a connection whose SYN the gate has not seen.
pub fn by_address(address: [u8; 16]) -> Origin {
    Origin::new(ClientId::of_address(address), match_address(address).class())
}

pub fn of_syn(skb: &Skb, syn: &Segment, tuple: &Tuple) -> Origin {
    // SAFETY: the value is copied at once.
    let tag = unsafe { TAGS.get(syn.seq) }.copied();
    let class =
        match_address(tuple.client).min(tag.map_or(Match::NONE, |tag| Match(tag.class as u32)));
    let cgroup = tag.map(|tag| tag.cgroup).or_else(|| local_cgroup(skb, tuple));
    Origin::new(
        cgroup.map_or(ClientId::of_address(tuple.client), ClientId::of_cgroup),
        class.class(),
    )
}

/// A `bpf_sock_tuple` for IPv6.
#[repr(C, align(4))]
struct Lookup {
    from: [u8; 16],
    to: [u8; 16],
    ports: [[u8; 2]; 2],
}

/// The cgroup of the client's socket, if that is in this network namespace.
fn local_cgroup(skb: &Skb, tuple: &Tuple) -> Option<u64> {
    let ports = [setting(|s| &s.port), tuple.client_port].map(|port| (port as u16).to_be_bytes());
    let mut lookup = Lookup { from: tuple.server, to: tuple.client, ports };
    let is_v4 = u128::from_be_bytes(tuple.client) >> 32 == 0xffff;
    // SAFETY: the tuple is as large as its size says, and the socket is released before the end.
    unsafe {
        let find = |tuple: *mut bpf_sock_tuple, size| {
            bpf_sk_lookup_tcp(skb.0.skb.skb.cast(), tuple, size, BPF_F_CURRENT_NETNS as u64, 0)
        };
        let socket = if is_v4 {
            // For IPv4 it is the last twelve bytes: two addresses and the ports.
            lookup.to[8..12].copy_from_slice(&tuple.server[12..]);
            find((&raw mut lookup).byte_add(24).cast(), 12)
        } else {
            find((&raw mut lookup).cast(), size_of::<Lookup>() as u32)
        };
        if socket.is_null() {
            return None;
        }
        let cgroup = ((*socket).state == BPF_TCP_SYN_SENT).then(|| bpf_sk_cgroup_id(socket.cast()));
        bpf_sk_release(socket.cast());
        cgroup
    }
}
