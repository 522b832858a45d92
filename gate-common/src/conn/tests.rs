use std::cell::Cell;

use super::*;
use crate::{
    admit,
    backend::Sender,
    origin::{Match, Treatment},
    segment::FIN,
    slots::Count,
    stats::{FailOpen, Stats},
    table::{
        STALE_AFTER,
        tests::{NOW, enter, table},
    },
    wire::{Protocol, Status},
};

const PID: u32 = 7;
const COST: Nanos = Nanos::millis(5);

struct Host {
    table: Box<Table>,
    now: Cell<Nanos>,
}

impl Env for Host {
    fn table(&self) -> &Table {
        &self.table
    }

    fn stats(&self) -> &Stats {
        self.table.stats(0)
    }

    fn now(&self) -> Nanos {
        self.now.get()
    }

    fn reweigh(&self, _: u32) {}
}

/// Both ends of a connection, and the hooks between them.
struct Session {
    host: Host,
    conn: Conn,
    /// The next byte of each direction, and how much of the client's the server has.
    client: Seq,
    server: Seq,
    delivered: Seq,
    cpu: Nanos,
}

impl Session {
    fn connect() -> Self {
        let host = Host { table: table(1), now: Cell::new(NOW) };
        // Sequence numbers wrap during each test.
        let start = Seq(u32::MAX - 35);
        let mut conn = Conn::default();
        host.table.tasks().enrol(PID, Nanos(0));
        conn.establish(Origin::default(), start, None, &host);
        Self { host, conn, client: start, server: start, delivered: start, cpu: Nanos(0) }
    }

    /// A pooled connection whose every request needs a slot.
    fn pooled() -> Self {
        let mut session = Self::connect();
        session.query();
        session.pass_time(NEW_UNTIL_AGE);
        session.query();
        session.host.table.set_pacing(Pacing::All);
        session
    }

    fn put_in_class(&mut self, treatment: Treatment, elastic: bool) {
        let (table, place) = (&self.host.table, Match::new(0, ClassId(1)));
        table.set_class(place.class(), place, treatment, elastic);
        table.classes_changed();
        self.conn.follow_classes(table, |was| Origin::new(was.client, place, Match::NONE));
    }

    /// A pooled connection whose request is parked behind another holder.
    fn parked() -> (Self, Segment) {
        let mut session = Self::pooled();
        enter(&session.host.table, Lane::Requests, 1);
        let request = session.next();
        assert_eq!(session.deliver(request), Action::Admit);
        assert_eq!(session.state(), Some(State::Waiting));
        (session, request)
    }

    fn pass_time(&self, time: Nanos) {
        self.host.now.set(Nanos(self.host.now().0 + time.0));
        self.host.table.beat(self.host.now());
    }

    fn next(&mut self) -> Segment {
        let segment = Segment { seq: self.client, len: 10, ..Segment::default() };
        self.client = segment.end();
        segment
    }

    fn deliver(&mut self, segment: Segment) -> Action {
        let action = self.conn.receive(&segment, &[0; 10][..], &self.host);
        if let Action::Admit | Action::Count = action {
            let entry = self.conn.claim(&self.host).unwrap();
            if action.take_slot(&entry, self.conn.origin, &self.host).is_err() {
                admit::join_line(&entry);
            }
        }
        if self.state() != Some(State::Waiting) && segment.covers(self.delivered) {
            self.delivered = self.client;
        }
        action
    }

    fn send(&mut self) -> Action {
        let segment = self.next();
        self.deliver(segment)
    }

    fn answer(&mut self, status: Status) -> bool {
        self.cpu.0 += COST.0;
        let segment =
            Segment { seq: self.server, ack: self.delivered, len: 20, ..Segment::default() };
        self.server = segment.end();
        assert!(self.conn.is_new(&segment));
        let wake =
            self.conn.reply(&segment, status, Sender { pid: PID, cpu: self.cpu }, &self.host);
        assert!(!self.conn.is_new(&segment));
        wake
    }

    fn query(&mut self) -> Action {
        let action = self.send();
        self.answer(Status::Idle);
        action
    }

    fn entry(&self) -> Option<Entry<'_>> {
        self.conn.entry(&self.host.table)
    }

    fn state(&self) -> Option<State> {
        self.entry().map(|entry| entry.state())
    }
}

#[test]
fn a_newcomers_slot_covers_its_login_and_first_request_however_slow() {
    let mut session = Session::connect();
    session.pass_time(Nanos::millis(2_000));
    session.query();
    assert_eq!(session.state(), Some(State::Holding));
    session.query();
    assert_eq!(session.state(), None);
}

#[test]
fn a_newcomer_that_slept_is_counted_again_but_never_parked() {
    let mut session = Session::connect();
    session.query();
    session.entry().unwrap().shift(State::Free);
    assert_eq!((session.send(), session.conn.lane), (Action::Count, Lane::Newcomers));
}

#[test]
fn an_unreadable_stream_is_counted_and_never_parked() {
    let mut session = Session::connect();
    session.pass_time(NEW_UNTIL_AGE);
    session.entry().unwrap().shift(State::Lapsed);
    for _ in 0..5 {
        assert_eq!(session.send(), Action::Pass);
        session.answer(Status::Other);
    }
    assert_eq!(session.host.stats().unreadable_requests.get(), 5);
}

#[test]
fn a_busy_newcomer_settles_although_the_probe_rests() {
    const RECORD: [u8; 10] = [0x17, 3, 3, 0, 5, 0, 0, 0, 0, 0];
    for has_seen_login in [false, true] {
        let mut session = Session::connect();
        if has_seen_login {
            session.query();
        }
        session.host.table.set_probe_resting(true);
        for expected in [Some(State::Holding), Some(State::Holding), None, None] {
            let request = session.next();
            assert_eq!(session.conn.receive(&request, &RECORD[..], &session.host), Action::Pass);
            assert_eq!(session.state(), expected, "{has_seen_login}");
            session.delivered = session.client;
            session.pass_time(Nanos(NEW_UNTIL_SERVED.0 / 2));
            session.answer(Status::Other);
        }
    }
}

#[test]
fn a_newcomer_that_pauses_is_counted_when_it_works_and_a_busy_one_soon_settles() {
    let mut session = Session::connect();
    (0..2).for_each(|_| _ = session.query());
    session.entry().unwrap().shift(State::Free);
    session.pass_time(Nanos::millis(600));
    assert_eq!(session.send(), Action::Count);
    session.pass_time(NEW_UNTIL_SERVED);
    session.answer(Status::Idle);
    assert_eq!((session.send(), session.state()), (Action::Pass, None));
}

#[test]
fn under_a_trial_only_what_follows_a_prompt_bare_begin_is_parked() {
    let mut session = Session::pooled();
    session.host.table.set_pacing(Pacing::Transactions);
    for (rest, status, expected) in [
        (0, Status::Idle, Action::Pass),
        (0, Status::InTransaction, Action::Pass),
        (0, Status::Begun, Action::Count),
        (0, Status::Begun, Action::Count),
        (0, Status::Begun, Action::Admit),
        (0, Status::Begun, Action::Count),
        (0, Status::Begun, Action::Count),
        (20, Status::Begun, Action::Count),
    ] {
        session.pass_time(Nanos::millis(rest));
        assert_eq!(session.send(), Action::Pass);
        session.answer(status);
        assert_eq!(session.query(), expected, "{status:?}");
    }
}

#[test]
fn only_a_client_that_leaves_unanswered_has_given_up() {
    for (waited, status, ack, left) in
        [(200, None, 0, 1), (200, None, 9, 0), (1, None, 0, 0), (200, Some(Status::Idle), 0, 0)]
    {
        let mut session = Session::connect();
        session.query();
        session.send();
        session.pass_time(Nanos::millis(waited));
        status.map(|status| session.answer(status));
        let fin = Segment::data(session.client, Seq(session.server.0.wrapping_add(ack)), 0);
        (0..2).for_each(|_| session.conn.hang_up(&fin, &session.host));
        assert_eq!(session.host.stats().left.get(), left);
        let task = session.host.table.tasks().get(PID).unwrap();
        assert_eq!(task.is_abandoned(), status.is_none() && ack == 0);
    }
}

#[test]
fn a_prepare_and_a_close_leave_a_session_idle_and_without_a_slot() {
    let mut session = Session::pooled();
    session.host.table.set_protocol(Protocol::Mysql);
    assert_eq!(session.send(), Action::Admit);
    session.answer(Status::Unchanged);
    let close = Segment { len: 9, ..session.next() };
    assert_eq!(
        session.conn.receive(&close, &b"\x05\0\0\0\x19\x01\0\0\0"[..], &session.host),
        Action::Pass
    );
    (session.client, session.delivered) = (close.end(), close.end());
    assert_eq!((session.state(), session.send()), (None, Action::Admit));
}

#[test]
fn a_transaction_keeps_its_slot_and_wakes_the_daemon_at_its_end() {
    let mut session = Session::pooled();
    assert_eq!(session.send(), Action::Admit);
    enter(&session.host.table, Lane::Requests, 1);
    for _ in 0..3 {
        assert!(!session.answer(Status::Other));
        assert_eq!(session.send(), Action::Pass);
        assert_eq!(session.state(), Some(State::Holding));
    }
    assert!(session.answer(Status::Idle));
    assert_eq!(session.state(), None);
}

#[test]
fn a_lapsed_slot_is_not_taken_again_until_the_session_has_been_idle() {
    let mut session = Session::pooled();
    session.send();
    session.entry().unwrap().shift(State::Free);
    session.answer(Status::Other);
    assert_eq!(session.query(), Action::Pass);
    assert_eq!(session.send(), Action::Admit);
}

#[test]
fn only_the_expected_byte_starts_a_request() {
    let mut session = Session::pooled();
    let old =
        Segment { seq: Seq(session.client.0.wrapping_sub(10)), len: 10, ..Segment::default() };
    let (first, second) = (session.next(), session.next());
    assert_eq!(session.deliver(old), Action::Pass);
    assert_eq!(session.deliver(second), Action::Pass);
    assert_eq!(session.deliver(first), Action::Admit);
    assert_eq!(session.deliver(first), Action::Pass);
}

#[test]
fn retransmissions_are_dropped_until_the_grant_and_later_segments_pass() {
    let (mut session, request) = Session::parked();
    assert_eq!(session.send(), Action::Pass);
    assert_eq!(session.deliver(request), Action::Drop);
    assert!(session.entry().unwrap().end_wait(State::Granted, NOW));
    assert_eq!(session.deliver(request), Action::Pass);
    assert_eq!(session.state(), Some(State::Holding));
}

#[test]
fn a_retransmission_passes_once_the_heartbeat_is_stale() {
    let (mut session, request) = Session::parked();
    session.host.now.set(Nanos(session.host.now().0 + STALE_AFTER.0 + 1));
    assert_eq!(session.deliver(request), Action::Pass);
    assert!(
        !session.entry().unwrap().end_wait(State::Granted, NOW),
        "the copy must not be replayed"
    );
    assert_eq!(session.host.stats().fail_open[FailOpen::StaleHeartbeat as usize].get(), 1);
}

#[test]
fn a_retransmission_passes_when_a_live_daemon_is_overdue() {
    let (mut session, request) = Session::parked();
    session.pass_time(Nanos::millis(3_500));
    assert_eq!(session.deliver(request), Action::Pass);
    assert_eq!(session.host.stats().fail_open[FailOpen::LongestWait as usize].get(), 1);
}

#[test]
fn a_notification_does_not_disturb_a_parked_request() {
    let (mut session, request) = Session::parked();
    session.answer(Status::Other);
    assert_eq!(session.deliver(request), Action::Drop);
}

#[test]
fn a_request_that_got_in_unseen_stops_waiting() {
    let (mut session, _) = Session::parked();
    session.delivered = session.client;
    session.answer(Status::Other);
    assert_eq!(session.state(), None);
}

#[test]
fn a_close_ends_the_wait() {
    let (session, _) = Session::parked();
    session.conn.release(&session.host);
    assert_eq!(session.host.table.slots(Lane::Requests).count(), Count { holders: 1, waiters: 0 });
}

#[test]
fn goodbyes_pass() {
    let mut session = Session::pooled();
    let request = Segment { len: 5, ..session.next() };
    assert_eq!(session.conn.receive(&request, &b"X\0\0\0\x04"[..], &session.host), Action::Pass);

    let mut session = Session::pooled();
    let last = Segment { flags: FIN, ..session.next() };
    assert_eq!(session.deliver(last), Action::Pass);
}

#[test]
fn an_open_connection_follows_its_class_to_bypass_or_elastic() {
    let (mut session, _) = Session::parked();
    session.conn.release(&session.host);
    session.delivered = session.client;
    session.answer(Status::Idle);
    session.put_in_class(Treatment::Bypass, false);
    session.send();
    assert_eq!(session.state(), Some(State::Holding));
    session.answer(Status::Idle);

    session.put_in_class(Treatment::Usual, true);
    assert_eq!((session.query(), session.conn.lane), (Action::Admit, Lane::Elastic));
    assert_eq!(session.host.stats().elastic_nanos.get(), COST.0);
}

#[test]
fn a_kill_is_deferred_only_while_requests_are_parked() {
    for (waiters, expected) in [(0, Action::Pass), (1, Action::Defer)] {
        let mut session = Session::connect();
        session.host.table.set_protocol(Protocol::Mysql);
        session.query();
        (0..=waiters).for_each(|hint| _ = enter(&session.host.table, Lane::Requests, hint));
        let (request, kill) =
            (Segment { len: 17, ..session.next() }, b"\x0d\0\0\0\x03KILL QUERY 7");
        assert_eq!(session.conn.receive(&request, &kill[..], &session.host), expected);
    }
}

#[test]
fn the_next_request_waits_for_a_kill_that_is_on_its_way() {
    let mut session = Session::pooled();
    assert!(session.host.table.held().hold(PID) && !session.host.table.held().hold(PID));
    let request = session.next();
    assert_eq!(session.conn.receive(&request, &[0; 64][..], &session.host), Action::Defer);
}

#[test]
fn a_replica_is_announced_now_and_then() {
    let mut session = Session::pooled();
    assert!(!session.conn.is_due_as_replica(&session.host));
    for _ in 0..2 {
        session.answer(Status::Replicating);
        assert!(session.conn.is_due_as_replica(&session.host));
        assert!(!session.conn.is_due_as_replica(&session.host));
        session.pass_time(ANNOUNCE_EVERY);
    }
}

#[test]
fn a_protocol_that_tells_nothing_is_gated_only_while_it_is_new() {
    let mut session = Session::connect();
    session.send();
    session.answer(Status::Answered);
    assert_eq!(session.entry().unwrap().record.awaits(), Awaits::Client);
    session.pass_time(NEW_UNTIL_AGE);
    session.send();
    session.answer(Status::Answered);
    assert_eq!((session.send(), session.state()), (Action::Pass, None));
}
