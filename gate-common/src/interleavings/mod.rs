//! The counts, the records and a connection's states, as CPUs race for them.

mod host;
pub mod race;

use self::{
    host::{A, B, C, D, Host},
    race::{
        Orders::{All, Bounded},
        race,
    },
};
use crate::{record::State, slots::Count};

#[test]
fn racing_takers_never_exceed_the_width() {
    let scene = || Host::new(2, &[D]);
    race(
        Bounded,
        scene,
        [|host| host.ingress(A), |host| host.ingress(B), |host| host.ingress(C)],
        |host| {
            host.check_within_width();
            host.turn();
            assert_eq!(host.count(), Count { holders: 2, waiters: 2 });
        },
    );
}

#[test]
fn a_taker_does_not_overtake_a_waiter_between_a_release_and_a_grant() {
    let scene = || Host::new(1, &[A, B]);
    race(Bounded, scene, [|host| host.egress(A), |host| host.ingress(C), Host::turn], |host| {
        host.check_within_width();
        host.turn();
        assert_eq!([B, C].map(|it| host.state(it)), [State::Granted, State::Waiting].map(Some));
    });
}

#[test]
fn a_release_during_a_park_strands_nobody() {
    for scene in [|| Host::new(1, &[A]), || Host::new(1, &[A, B])] {
        race(All, scene, [|host| host.egress(A), |host| host.ingress(C)], Host::check_within_width);
    }
}

/// The daemon is awake too early, and a taker that loses makes the lane look full for an instant.
#[test]
fn a_release_during_a_park_and_a_turn_strands_nobody() {
    let scene = || Host::new(1, &[A]);
    race(
        Bounded,
        scene,
        [|host| host.egress(A), |host| host.ingress(B), Host::turn],
        Host::check_within_width,
    );
}

/// A seeded bug. It shows only if the release falls between the waiter's try and its being counted.
#[test]
#[should_panic(expected = "a waiter is stranded")]
fn a_wake_rule_that_trusts_the_next_release_is_caught() {
    let scene = || {
        let mut host = Host::new(1, &[A]);
        host.join_line = |entry| !entry.shift(State::Waiting);
        host
    };
    race(All, scene, [|host| host.egress(A), |host| host.ingress(B)], Host::check);
}

#[test]
fn a_release_during_a_replays_arrival_strands_nobody() {
    let scene = || {
        let host = Host::new(2, &[A, D, B, C]);
        host.egress(D);
        host.turn();
        assert_eq!(host.state(B), Some(State::Granted));
        host
    };
    race(All, scene, [|host| host.egress(A), |host| host.ingress(B)], Host::check_within_width);
}

#[test]
fn a_close_frees_a_record_that_is_being_granted_repeated_and_lapsed() {
    let hung = || {
        let host = Host::new(1, &[A, B]);
        host.stop_heartbeat();
        host
    };
    let daemon = |host: &Host| {
        host.grant(host.id(B));
        host.lapse(host.id(B), State::Lapsed);
    };
    for scene in [|| Host::new(1, &[A, B]), hung] {
        race(Bounded, scene, [daemon, |host| host.ingress(B), |host| host.close(B)], |host| {
            host.check();
            assert_eq!(host.count(), Count { holders: 1, waiters: 0 });
            assert_eq!(host.state(B), None);
        });
    }
}

#[test]
fn a_stale_id_does_not_change_the_records_next_user() {
    let scene = || {
        let host = Host::new(1, &[A]);
        let old = host.id(A);
        (host, old)
    };
    race(
        All,
        scene,
        [
            |(host, old)| host.lapse(*old, State::Free),
            |(host, _)| {
                host.egress(A);
                host.ingress(A.next());
            },
        ],
        |(host, _)| {
            host.check();
            host.turn();
            assert_eq!(host.count(), Count { holders: 1, waiters: 0 });
        },
    );
}

#[test]
fn two_copies_of_a_request_take_one_slot_or_one_place_in_line() {
    for scene in [|| Host::new(2, &[B]), || Host::new(1, &[B])] {
        race(All, scene, [|host| host.ingress(A); 2], |host| {
            host.check_within_width();
            assert_eq!(host.count().holders + host.count().waiters, 2);
            host.close(A);
            assert_eq!(host.count(), Count { holders: 1, waiters: 0 });
        });
    }
}

/// A client that pipelines does not wait for the reply.
#[test]
fn a_request_during_the_last_ones_reply_leaves_no_record_behind() {
    let lapsed = || {
        let host = Host::new(1, &[A, B]);
        host.lapse(host.id(A), State::Free);
        host.turn();
        host
    };
    for scene in [|| Host::new(1, &[A, B]), lapsed] {
        race(Bounded, scene, [|host| host.egress(A), |host| host.ingress(A.next())], |host| {
            host.check_within_width();
            host.close(A);
            assert_eq!(host.state(A), None, "its connection has lost sight of it");
        });
    }
}
