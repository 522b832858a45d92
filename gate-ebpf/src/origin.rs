//! Finds a client's class and valve. Ingress sees only the server's cgroup, so a hook on each
//! class's cgroups tags the SYNs that leave them.

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_TCP_LISTEN, bpf_sock_tuple},
    helpers::{
        bpf_sk_ancestor_cgroup_id, bpf_sk_cgroup_id, bpf_sk_lookup_tcp, bpf_sk_release,
        bpf_skb_ancestor_cgroup_id, bpf_skb_cgroup_id,
    },
    macros::{cgroup_skb, map},
    maps::{LruHashMap, lpm_trie::Key},
    programs::SkBuffContext,
};
use gate_common::{
    origin::{ClientId, Match, Origin},
    segment::{Segment, Seq, Tuple, halves},
    table::Table,
};

use crate::{
    maps::{CLASS_CGROUPS, CLASS_NETWORKS, port},
    socket::{PASS, Skb},
};

const DEEPEST_CGROUP: i32 = 16;

#[derive(Clone, Copy)]
#[repr(C)]
struct Tag {
    cgroup: u64,
    class: u64,
}

impl Tag {
    const NONE: Self = Self { cgroup: 0, class: Match::NONE.0 as u64 };

    fn new(cgroup: u64, ancestor: impl Fn(i32) -> u64) -> Self {
        let mut class = Match::NONE;
        for id in (1..DEEPEST_CGROUP).map(ancestor).take_while(|&id| id != 0) {
            // SAFETY: the value is copied at once.
            class = unsafe { CLASS_CGROUPS.get(id) }.map_or(class, |&found| class.min(found));
        }
        Self { cgroup, class: class.0.into() }
    }

    fn origin(self, address: [u8; 16]) -> Origin {
        let by_address = CLASS_NETWORKS.get(Key::new(128, address)).copied().unwrap_or(Match::NONE);
        let client = if self.cgroup == 0 {
            ClientId::of_address(address)
        } else {
            ClientId::of_cgroup(self.cgroup)
        };
        Origin::new(client, by_address, Match(self.class as u32))
    }
}

/// By initial sequence number, which NAT on the way from a container leaves alone.
#[map]
static TAGS: LruHashMap<Seq, Tag> = LruHashMap::with_max_entries(4096, 0);

#[cgroup_skb(egress)]
pub fn tag(ctx: SkBuffContext) -> i32 {
    crate::stack::zero();
    if let Some(syn) = Skb(&ctx).segment().filter(Segment::is_syn) {
        let skb = ctx.skb.skb;
        // SAFETY: `skb` is the context.
        let tag = unsafe {
            Tag::new(bpf_skb_cgroup_id(skb), |level| bpf_skb_ancestor_cgroup_id(skb, level))
        };
        let _ = TAGS.insert(syn.seq, tag, 0);
    }
    PASS
}

pub fn by_address(address: [u8; 16]) -> Origin {
    Tag::NONE.origin(address)
}

pub fn of_syn(skb: &Skb, syn: &Segment, tuple: &Tuple) -> Origin {
    // SAFETY: the value is copied at once.
    unsafe { TAGS.get(syn.seq) }
        .map_or_else(|| local_peer(skb, tuple), |tag| *tag)
        .origin(tuple.client)
}

/// For a connection that is older than the gate.
pub fn of_old(skb: &Skb, tuple: &Tuple) -> Origin {
    local_peer(skb, tuple).origin(tuple.client)
}

/// For an open connection, once the classes have changed. Of a client in another namespace only
/// its own cgroup is known, and the class that its ancestors gave it before.
pub fn again(skb: &Skb, segment: &Segment, was: Origin, table: &Table) -> Origin {
    let Some(tuple) = segment.tuple(skb) else { return was };
    let mut tag = local_peer(skb, &tuple);
    if let (0, Some(cgroup)) = (tag.cgroup, was.client.cgroup()) {
        // SAFETY: the value is copied at once.
        let own = unsafe { CLASS_CGROUPS.get(cgroup) }.map_or(Match::NONE, |found| *found);
        tag = Tag { cgroup, class: own.min(table.place_of(was.cgroup_class)).0.into() };
    }
    tag.origin(tuple.client)
}

/// A `bpf_sock_tuple` for IPv6.
#[repr(C, align(4))]
struct Lookup {
    from: [u8; 16],
    to: [u8; 16],
    ports: [[u8; 2]; 2],
}

/// The cgroup of the client's socket, if that is in this network namespace.
fn local_peer(skb: &Skb, tuple: &Tuple) -> Tag {
    let ports = [port(), tuple.client_port].map(|port| (port as u16).to_be_bytes());
    let mut lookup = Lookup { from: tuple.server, to: tuple.client, ports };
    let [high, low] = halves(tuple.client);
    let is_v4 = high == 0 && low >> 32 == 0xffff;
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
            return Tag::NONE;
        }
        let tag = if (*socket).state == BPF_TCP_LISTEN {
            Tag::NONE
        } else {
            Tag::new(bpf_sk_cgroup_id(socket.cast()), |level| {
                bpf_sk_ancestor_cgroup_id(socket.cast(), level)
            })
        };
        bpf_sk_release(socket.cast());
        tag
    }
}
