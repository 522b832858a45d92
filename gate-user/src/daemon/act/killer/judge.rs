//! Follows each of the server's threads from statement to statement, and picks those to kill.

use std::collections::HashMap;

use gate_common::{
    shape::Kind,
    statements::{Backend, Clock, Request, StatementTable},
    table::Table,
    task::{Activity, Task},
    time::Nanos,
};

use crate::{
    admission::TICK,
    daemon::sense::labels::application_hash,
    servers::mysql::{Glance, Layout, Victim},
};

pub struct Judge<'j> {
    layout: &'j Layout,
    tasks: &'j Table,
    table: &'j StatementTable,
}

/// What is known of the server's threads, by PID.
pub type Threads = HashMap<u32, Thread>;

#[derive(Default)]
pub struct Thread {
    /// Its CPU time at the last look.
    cpu: Nanos,
    /// The part of that which statements were seen to use. One that is seen only once is charged
    /// nothing, or it would pay for all those that are too short to be seen.
    charged: Nanos,
    statement: Option<Running>,
}

struct Running {
    /// How many requests its thread had been sent.
    request: u64,
    glance: Glance,
    text: Vec<u8>,
    has_lasted: bool,
    /// None if it is exempt.
    may_kill_from: Option<Nanos>,
    /// It is to be killed once it runs.
    is_doomed: bool,
}

#[derive(Default)]
pub struct Round {
    /// Each with the PID of its thread.
    pub victims: Vec<(u32, Victim)>,
    /// One of them came by the Unix socket, where no start is announced.
    pub has_local_victim: bool,
    /// A thread is slow to begin, or plans a statement that is to be killed.
    pub is_unfinished: bool,
}

impl<'j> Judge<'j> {
    pub fn new(layout: &'j Layout, tasks: &'j Table, table: &'j StatementTable) -> Self {
        Self { layout, tasks, table }
    }

    /// Looks at each thread that has run since the last round, and picks up to `room` victims.
    pub fn round(&self, threads: &mut Threads, room: usize, now: Nanos) -> Round {
        let tasks = self.tasks.tasks();
        threads.retain(|&pid, _| tasks.get(pid).is_some());
        // A statement that has ended makes room for one that has begun.
        let (asleep, awake): (Vec<_>, Vec<_>) = (threads.iter_mut())
            .filter_map(|(&pid, thread)| Some((tasks.get(pid)?, thread)))
            .partition(|(task, _)| task.activity() == Activity::Asleep);
        let mut round = Round::default();
        for (task, thread) in asleep.into_iter().chain(awake) {
            if round.victims.len() == room {
                break;
            }
            let has_run = task.cpu(now) != thread.cpu;
            if has_run {
                self.look(task, thread, now);
            }
            let running = thread.statement.as_mut();
            if let Some(victim) = running.and_then(|it| self.pick(task, it, has_run, now)) {
                round.victims.push((task.pid(), victim));
                round.has_local_victim |= !task.is_unanswered();
            }
            // A request with no statement, such as a login, is given up on once it is long.
            if thread.statement.as_ref().map_or(task.is_long(), |it| !it.is_doomed) && has_run {
                task.set_judged();
            }
            round.is_unfinished |= has_run && task.is_unjudged();
        }
        round
    }

    /// Tells the table of a statement's end and of a new one's start.
    fn look(&self, task: &Task, thread: &mut Thread, now: Nanos) {
        let used = task.cpu(now).since(std::mem::replace(&mut thread.cpu, task.cpu(now)));
        let glance = self.layout.glance(task.pid()).filter(Glance::has_statement);
        if let Some(running) = &mut thread.statement {
            let goes_on = glance == Some(running.glance)
                && (self.layout.has_query_ids() || task.requests() == running.request);
            running.has_lasted |= goes_on;
            thread.charged.0 += if running.has_lasted { used.0 } else { 0 };
            if goes_on {
                return;
            }
        }
        let clock = Clock { now, cpu: thread.charged, waited: task.waited(now) };
        if let (Some(_), Some(backend)) = (&thread.statement, self.backend(task)) {
            self.table.rest(backend, 0, clock);
        }
        thread.statement = glance.and_then(|glance| self.admit(task, glance, clock));
    }

    /// None if the statement changed while it was read.
    fn admit(&self, task: &Task, glance: Glance, clock: Clock) -> Option<Running> {
        let text = self.layout.statement(&glance).filter(|it| self.layout.confirms(&glance, it))?;
        let statement = self.layout.parse(&glance, &text);
        // Only a request that came by the gated port can be held back.
        let can_aim = self.layout.has_query_ids() || task.is_unanswered();
        let request = Request {
            state: 0,
            shape: statement.id,
            kind: if can_aim { statement.kind } else { Kind::Exempt },
            tagged: self.table.first_class_of(&statement.tags),
            application: application_hash(b""),
        };
        let place = self.table.enrol(task.pid(), glance.connection_id)?;
        Some(Running {
            request: task.requests(),
            glance,
            text,
            has_lasted: false,
            may_kill_from: (request.kind != Kind::Exempt).then_some(clock.now),
            is_doomed: !self.table.admit(&self.table.backends.at(place).value, &request, clock),
        })
    }

    /// Some if the statement is to be killed now.
    fn pick(
        &self,
        task: &Task,
        running: &mut Running,
        has_run: bool,
        now: Nanos,
    ) -> Option<Victim> {
        running.may_kill_from.filter(|&from| from <= now)?;
        let is_ordered = self.backend(task).is_some_and(|it| self.table.take_order(it, now));
        running.is_doomed |= is_ordered;
        if !(is_ordered || running.is_doomed && has_run) {
            return None;
        }
        let victim = self.aim(task, running)?;
        // The next tick may still find it on its way out.
        running.may_kill_from = Some(Nanos(now.0 + Nanos::from(2 * TICK).0));
        running.is_doomed = false;
        Some(victim)
    }

    /// None while a kill would not be safe.
    fn aim(&self, task: &Task, running: &Running) -> Option<Victim> {
        let is_running = || self.layout.is_running(&running.glance, &running.text);
        if self.layout.has_query_ids() {
            return is_running().then_some(Victim::Statement(running.glance.query_id));
        }
        // It is seen to run after the hold is set, so its client's next request comes after that too.
        let held = self.tasks.held();
        held.hold(task.pid()).then_some(())?;
        let is_safe = is_running();
        if !is_safe {
            held.release(task.pid());
        }
        is_safe.then_some(Victim::Connection(running.glance.connection_id))
    }

    fn backend(&self, task: &Task) -> Option<&Backend> {
        self.table.backends.get(task.pid().into())
    }
}
