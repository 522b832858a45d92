//! What the server's bytes do to a connection.

use super::{Conn, Turn};
use crate::{
    admit::Env,
    backend::Sender,
    record::{Awaits, RecordId, State},
    segment::Segment,
    table::Pacing,
    task::Serves,
    time::Nanos,
    wire::Status,
};

impl Conn {
    /// Whether some of these bytes are being sent for the first time, and could matter.
    pub fn is_new(&self, reply: &Segment) -> bool {
        !self.opaque && reply.end().is_after(self.sent)
    }

    /// The backend that wrote the reply which is being sent.
    pub fn writer(&self, sender: Sender) -> u32 {
        self.backend.pid().filter(|_| self.is(Turn::Server)).unwrap_or(sender.pid)
    }

    /// The server sent new data. True if the daemon must be woken.
    pub fn reply(
        &mut self,
        segment: &Segment,
        status: Status,
        sender: Sender,
        env: &impl Env,
    ) -> bool {
        self.sent = segment.end();
        self.note_backend(status, sender, env);
        let (id, parked) = self.entry(env.table()).map_or((RecordId::NONE, false), |entry| {
            (entry.id, matches!(entry.state(), State::Waiting | State::Granted))
        });
        if parked && !segment.ack.is_after(self.expected) {
            // It still works on something older, so the client is pipelining. Leave it alone.
            return false;
        }
        self.expected = segment.ack;

        match status {
            Status::Idle => return self.idle(id, env),
            Status::Unchanged if self.asked_when_idle => return self.idle(id, env),
            Status::AcceptsTls | Status::DeclinesTls => {
                env.table().set_declines_tls(status == Status::DeclinesTls);
            }
            Status::Replicating => self.announce_at = self.announce_at.max(Nanos(1)),
            Status::Answered => {
                self.answers = 2;
                self.opaque = !self.is_newcomer(env);
            }
            _ => {}
        }
        self.turn.set(if status == Status::Begun { Turn::Begun } else { Turn::Server } as u64);
        if matches!(status, Status::Answered | Status::Failed) {
            return self.rest(id, env);
        }
        let Some(entry) = env.table().find(id) else { return false };
        if parked {
            // The parked bytes got in by another way.
            return entry.finish(env.stats(), env.now());
        }
        let is_ready = matches!(status, Status::Begun | Status::InTransaction | Status::Unchanged);
        entry.record.touch(if is_ready { Awaits::Client } else { self.awaits_server() }, env.now());
        false
    }

    fn note_backend(&mut self, status: Status, sender: Sender, env: &impl Env) {
        if !self.settled {
            let now = env.now();
            if self.backend.pid().is_none() {
                env.table().greeted(now);
            }
            if self.is(Turn::Client) {
                self.served_for.0 += now.since(self.asked_at).0;
            }
        }
        // In a pool of threads, the one that was asked need not be the one that answers.
        if let Some(task) = self.task(env.table()) {
            task.answer();
        }
        let is_new = self.backend.sent(sender, !self.is(Turn::Server));
        let is_replica = status == Status::Replicating || self.announce_at != Nanos(0);
        if let Some(task) = self.task(env.table())
            && (is_new || is_replica || task.serves() == Serves::Nobody)
        {
            let whom = if is_replica { Serves::Replica } else { Serves::Client };
            task.serve(whom, self.origin.class);
        }
    }

    fn idle(&mut self, id: RecordId, env: &impl Env) -> bool {
        // Elastic work is charged even if its slot has lapsed.
        let cpu = self.backend.take_cpu();
        if self.is_elastic(env.table()) {
            env.stats().elastic_nanos.add(cpu.0);
        }
        self.answers = self.answers.saturating_add(1).min(2);
        if env.table().pacing() == Pacing::Transactions {
            self.idle_since = env.now();
        }
        self.turn.set(Turn::Idle as u64);
        self.rest(id, env)
    }

    /// The server has nothing left to do. Only a newcomer keeps its slot.
    fn rest(&mut self, id: RecordId, env: &impl Env) -> bool {
        let is_newcomer = id != RecordId::NONE && self.is_newcomer(env);
        let wake = match env.table().find(id) {
            Some(entry) if is_newcomer && entry.state() == State::Holding => {
                entry.record.touch(Awaits::Client, env.now());
                return false;
            }
            Some(entry) => entry.finish(env.stats(), env.now()),
            None => false,
        };
        // Once the turn has changed, the record may already be that of the next request.
        let latest = RecordId(self.record.get());
        if latest != RecordId::NONE && env.table().is_gone(latest) {
            self.record.compare_exchange(latest.0, RecordId::NONE.0);
        }
        wake
    }
}
