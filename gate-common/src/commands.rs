//! What each of Redis's commands costs each client, and which of them may be made to wait.
//!
//! One thread runs a request from the moment that it reads it, until it reads another or writes a
//! reply. None of this is followed unless the daemon is watching.

use crate::{
    origin::ClientId,
    segment::{Segment, Seq},
    shape::Hash,
    statements::Index,
    time::Nanos,
    wire::redis::{Command, Name},
    word::Word,
};

/// Pairs of a client and a command. One that finds no place is not counted, and never waits.
pub const COSTS: usize = 1024;
/// A command is slow from this much CPU time. It is half of what Redis's own slow log notes.
pub const SLOW: Nanos = Nanos::millis(5);

/// One client's use of one command.
#[repr(C)]
pub struct Cost {
    pub address: [Word; 2],
    pub name: [Word; 2],
    /// Totals: its runs, the slow ones among them, and their CPU time.
    pub runs: Word,
    pub slow_runs: Word,
    pub cpu_nanos: Word,
    /// The daemon's verdict. Not zero if these commands are to take turns.
    pub takes_turns: Word,
}

/// All zeroes is an empty table that is not watched.
#[repr(C)]
pub struct Commands {
    /// Not zero while the daemon watches, and another number each time that it begins to.
    watch: Word,
    /// The PID of the thread that runs commands.
    thread: Word,
    /// One more than the place of the cost that is running, or zero; and the thread's CPU time as it began.
    running: Word,
    running_from: Word,
    /// When the last command came that does not take turns.
    pub other_asked: Word,
    /// When the last command that takes turns ended, and its CPU time.
    pub turn_ended: Word,
    pub turn_nanos: Word,
    /// The time from requests' arrivals until they were read.
    pub waited_nanos: Word,
    /// Requests that an I/O thread has read. What the serving thread then does cannot be told.
    pub foreign_reads: Word,
    pub costs: Index<Cost, COSTS>,
}

/// What one connection has been seen to do, during one watch.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Dialogue {
    watch: u64,
    /// When its latest request came. Zero once that has been read.
    asked_at: Nanos,
    /// The end of what its client has sent.
    received: Seq,
    /// One more than the place of its latest request's cost, or zero.
    place: u16,
    is_unanswered: bool,
    /// It pipelines, subscribes, replicates or uses transactions, so it never waits.
    is_spared: bool,
}

impl Commands {
    /// `number` is zero to stop.
    pub fn watch(&self, number: u64, thread: u32) {
        self.running.set(0);
        self.thread.set(thread.into());
        self.watch.set(number);
    }

    pub fn is_watched(&self) -> bool {
        self.watch.get() != 0
    }

    pub fn is_serving_thread(&self, pid: u32) -> bool {
        self.thread.get() == u64::from(pid)
    }

    /// The place of the cost that is running, and its CPU time so far, given the thread's.
    pub fn running(&self, cpu: Nanos) -> Option<(usize, Nanos)> {
        let place = self.running.get().checked_sub(1)?;
        Some((place as usize, cpu.since(Nanos(self.running_from.get()))))
    }

    /// Whether these bytes of a client's are neither a retransmission nor a replay.
    pub fn is_new(&self, dialogue: &Dialogue, request: &Segment) -> bool {
        dialogue.watch != self.watch.get() || request.end().is_after(dialogue.received)
    }

    /// The place of a client's cost for a command. Its address is asked for only the first time.
    pub fn place_of(
        &self,
        client: ClientId,
        name: Name,
        address: impl FnOnce() -> [u64; 2],
    ) -> Option<usize> {
        let place = self.costs.claim(Hash(client.0).word(name.0[0]).word(name.0[1]).0)?;
        let cost = &self.costs.at(place).value;
        if cost.name[0].get() == 0 {
            let [high, low] = address();
            cost.address[0].set(high);
            cost.address[1].set(low);
            cost.name[1].set(name.0[1]);
            cost.name[0].set(name.0[0]);
        }
        Some(place)
    }

    /// A client has sent new bytes. True if they are to wait for their turn.
    pub fn ask(
        &self,
        dialogue: &mut Dialogue,
        request: &Segment,
        command: Command,
        place: Option<usize>,
        now: Nanos,
    ) -> bool {
        // Only the reply to an earlier command shows that no transaction is open.
        let is_known = dialogue.watch == self.watch.get();
        let is_in_parts = is_known && dialogue.is_unanswered;
        dialogue.is_spared = is_known && dialogue.is_spared || is_in_parts || command.is_spared();
        (dialogue.watch, dialogue.received) = (self.watch.get(), request.end());
        if is_in_parts && command.name == Name::UNKNOWN {
            return false;
        }
        (dialogue.asked_at, dialogue.is_unanswered) = (now, true);
        dialogue.place = place.map_or(0, |place| place as u16 + 1);
        let takes_turns = place.is_some_and(|it| self.costs.at(it).value.takes_turns.get() != 0);
        if !takes_turns {
            self.other_asked.set(now.0);
        }
        takes_turns && is_known && command.is_whole && !dialogue.is_spared
    }

    /// The serving thread has read a connection's bytes, with so much `cpu` time in its life.
    pub fn begin(&self, dialogue: &mut Dialogue, cpu: Nanos, now: Nanos) {
        self.end(cpu, now);
        if dialogue.watch == self.watch.get() {
            let asked_at = core::mem::take(&mut dialogue.asked_at);
            self.waited_nanos.add(if asked_at == Nanos(0) { 0 } else { now.since(asked_at).0 });
            self.running_from.set(cpu.0);
            self.running.set(dialogue.place.into());
        }
    }

    /// The serving thread has turned to something else.
    pub fn end(&self, cpu: Nanos, now: Nanos) {
        let Some((place, used)) = self.running(cpu) else { return };
        self.running.set(0);
        let cost = &self.costs.at(place).value;
        cost.cpu_nanos.add(used.0);
        cost.runs.add(1);
        cost.slow_runs.add((used >= SLOW).into());
        if cost.takes_turns.get() != 0 {
            self.turn_nanos.set(used.0);
            self.turn_ended.set(now.0);
        }
    }
}

impl Dialogue {
    /// The server has sent bytes. True if they begin the reply to the latest request, which may
    /// show a transaction or a subscription.
    pub fn answer(&mut self, reply: &Segment, shows_a_mode: impl FnOnce() -> bool) -> bool {
        let was_read = self.asked_at == Nanos(0) && !self.received.is_after(reply.ack);
        let begins_reply = self.is_unanswered && was_read;
        if begins_reply {
            (self.is_unanswered, self.is_spared) = (false, self.is_spared || shows_a_mode());
        }
        begins_reply
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::tests::{NOW, table};

    const KEYS: Command = Command { name: Name::of(b"keys"), is_whole: true };

    /// Whether each command waits. `KEYS` takes turns. Behind each is whether its reply shows a
    /// mode, or None if it gets none before the next command comes.
    fn waits<const N: usize>(talk: [(Command, Option<bool>); N]) -> [bool; N] {
        let (table, mut dialogue, mut seq) = (table(1), Dialogue::default(), 0);
        let commands = table.commands();
        commands.watch(1, 7);
        let place = |name| commands.place_of(ClientId(1), name, || [0; 2]);
        commands.costs.at(place(KEYS.name).unwrap()).value.takes_turns.set(1);
        talk.map(|(command, reply)| {
            seq += 10;
            let request = Segment::data(Seq(seq), Seq(0), 10);
            assert!(commands.is_new(&dialogue, &request));
            let waits = commands.ask(&mut dialogue, &request, command, place(command.name), NOW);
            assert!(!commands.is_new(&dialogue, &request));
            commands.begin(&mut dialogue, Nanos(0), NOW);
            let answer = Segment::data(Seq(0), request.end(), 5);
            reply.inspect(|&shows_a_mode| assert!(dialogue.answer(&answer, || shows_a_mode)));
            waits
        })
    }

    #[test]
    fn only_a_lone_slow_command_in_a_plain_dialogue_waits() {
        let plain = |name: &[u8]| (Command { name: Name::of(name), is_whole: true }, Some(false));
        let keys = plain(b"keys");
        assert_eq!(waits([keys, keys, plain(b"get"), keys]), [false, true, false, true]);
        for before in [
            plain(b"multi"),
            plain(b"watch"),
            plain(b"psubscribe"),
            plain(b"replconf"),
            (Command { name: Name::PIPELINE, is_whole: false }, Some(false)),
            (keys.0, Some(true)),
            (keys.0, None),
        ] {
            assert_eq!(waits([before, keys, keys]), [false; 3], "{before:?}");
        }
        assert_eq!(waits([keys, (Command { is_whole: false, ..KEYS }, None)]), [false; 2]);
    }

    #[test]
    fn a_command_is_charged_from_its_read_to_the_next_read_or_reply() {
        let (table, ms) = (table(1), Nanos::millis);
        let commands = table.commands();
        commands.watch(1, 7);
        let [(mut slow, keys), (mut quick, get)] = [KEYS.name, Name::of(b"get")].map(|name| {
            let place = commands.place_of(ClientId(1), name, || [0; 2]);
            let (mut dialogue, command) = (Dialogue::default(), Command { name, is_whole: true });
            commands.ask(&mut dialogue, &Segment::data(Seq(0), Seq(0), 9), command, place, ms(100));
            (dialogue, &commands.costs.at(place.unwrap()).value)
        });
        commands.begin(&mut slow, ms(10), ms(100));
        commands.begin(&mut quick, ms(60), ms(150));
        commands.end(ms(61), ms(151));
        commands.end(ms(99), ms(199));
        let totals = |it: &Cost| [&it.runs, &it.slow_runs, &it.cpu_nanos].map(Word::get);
        assert_eq!([keys, get].map(totals), [[1, 1, ms(50).0], [1, 0, ms(1).0]]);
        assert_eq!(commands.waited_nanos.get(), ms(50).0);
    }
}
