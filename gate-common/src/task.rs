//! What both sides know about each of the database's tasks: whether it runs, and how much CPU
//! time its present statement has had.
//!
//! A statement begins with a request, and ends when its task sleeps with no request unanswered.
//! On a Unix socket no request is seen, so there any sleep ends it. Hooks on two CPUs may race for
//! a task, which costs one misjudged statement.

use crate::{origin::ClassId, record::RecordId, stats::opaque, time::Nanos, word::Word};

/// Places, by PID. Two busy tasks that share one keep resetting it, and so never yield.
pub const TASKS: usize = 1 << 15;

/// A statement is long once it has had this much CPU time. That is more than a lookup takes, and
/// just under one turn on a CPU at 250 Hz: any more would in effect be two turns.
pub const QUANTUM: Nanos = Nanos::micros(3_500);

/// A new task's first CPU time goes to its start, its login and its empty caches, and so is no
/// statement's. Or each login would be long.
const START_UP: Nanos = Nanos::millis(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Asleep,
    /// It waits for a CPU.
    Ready,
    Running,
}

/// Why a task leaves its CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    Preempted,
    Disk,
    Sleep,
}

/// Why a task that has work to do is asleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// Uninterruptibly, which as a rule is for a disk.
    Disk,
    /// In the middle of a statement: for a lock, a timer, or another task's read.
    Other,
}

/// Whom a task has been seen to answer on the gated port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serves {
    Nobody,
    Client,
    Replica,
}

#[repr(C, align(64))]
pub struct Task {
    pid: Word,
    activity: Word,
    since: Word,
    /// Totals, up to `since`: on a CPU, and on one or waiting for one.
    cpu: Word,
    busy: Word,
    /// The same as its statement began.
    cpu_before: Word,
    busy_before: Word,
    busy_when_short: Word,
    flags: Word,
    /// Its class by address or cgroup, and whom it serves.
    client: Word,
    requests: Word,
    record: Word,
    /// The PID of the task that it has inherited a lowered weight from.
    heir_of: Word,
    // The daemon writes the rest.
    /// With `CANCELLED` above it. One thread writes both, and a close clears them.
    login_class: Word,
    lowered: Word,
    /// What the daemon has found the task to be. Zero for a new one.
    pub role: Word,
}

const _: () = assert!(size_of::<Task>() == 128, "two cache lines");

/// Two ways of being asleep, which follow the numbers of [`Activity`].
const ON_DISK: u64 = 3;
const IN_STATEMENT: u64 = 4;

const LONG: u64 = 1;
const UNANSWERED: u64 = 2;
const ABANDONED: u64 = 4;
const UNJUDGED: u64 = 8;
const CANCELLED: u64 = 1 << 8;

impl Task {
    /// Zero if the place is free.
    pub fn pid(&self) -> u32 {
        self.pid.get() as u32
    }

    pub fn activity(&self) -> Activity {
        match self.activity.get() {
            1 => Activity::Ready,
            2 => Activity::Running,
            _ => Activity::Asleep,
        }
    }

    /// What holds it up, and for how long it has, if it is asleep with work to do.
    pub fn stall(&self, now: Nanos) -> Option<(Stall, Nanos)> {
        let stall = match self.activity.get() {
            ON_DISK => Stall::Disk,
            IN_STATEMENT => Stall::Other,
            _ => return None,
        };
        Some((stall, now.since(Nanos(self.since.get()))))
    }

    /// How long it has been doing `activity`, if that is what it does.
    pub fn time_in(&self, activity: Activity, now: Nanos) -> Nanos {
        if self.activity() == activity { now.since(Nanos(self.since.get())) } else { Nanos(0) }
    }

    pub fn cpu(&self, now: Nanos) -> Nanos {
        Nanos(self.cpu.get() + self.time_in(Activity::Running, now).0)
    }

    /// The time that it has been on a CPU or waiting for one.
    pub fn busy(&self, now: Nanos) -> Nanos {
        let present = self.time_in(Activity::Running, now).0 + self.time_in(Activity::Ready, now).0;
        Nanos(self.busy.get() + present)
    }

    /// The part of that which went to statements that ended within their quantum.
    pub fn busy_when_short(&self) -> Nanos {
        Nanos(self.busy_when_short.get())
    }

    /// Grows by the time that it waits for a CPU. The CPU time of a task that is older than the gate
    /// would make that negative, so it does not start at zero.
    pub fn waited(&self, now: Nanos) -> Nanos {
        Nanos((1 << 62) + self.busy(now).0 - self.cpu(now).0)
    }

    pub fn is_long(&self) -> bool {
        self.has(LONG)
    }

    /// Whether it is so new that its CPU time is no statement's.
    pub fn is_starting_up(&self) -> bool {
        self.cpu.get() < self.cpu_before.get()
    }

    /// Whether a request has come, and no byte of its reply has left.
    pub fn is_unanswered(&self) -> bool {
        self.has(UNANSWERED)
    }

    /// Whether a request has come, on which the daemon has not acted yet.
    pub fn is_unjudged(&self) -> bool {
        self.has(UNJUDGED)
    }

    /// A race with a hook only makes for an announcement too many, or too few.
    pub fn set_judged(&self) {
        let flags = self.flags.get();
        self.flags.compare_exchange(flags, flags & !UNJUDGED);
    }

    /// Whether its client hung up before the reply.
    pub fn is_abandoned(&self) -> bool {
        self.has(ABANDONED)
    }

    fn has(&self, flag: u64) -> bool {
        self.flags.get() & flag != 0
    }

    fn change(&self, set: u64, clear: u64) {
        self.flags.set(self.flags.get() & !clear | set);
    }

    pub fn serves(&self) -> Serves {
        match self.client.get() >> 8 {
            0 => Serves::Nobody,
            1 => Serves::Client,
            _ => Serves::Replica,
        }
    }

    /// By its client's address or cgroup.
    pub fn class(&self) -> ClassId {
        ClassId(self.client.get() as u8)
    }

    /// By its client's user, database or application, which only the daemon can read.
    pub fn login_class(&self) -> ClassId {
        ClassId(self.login_class.get() as u8)
    }

    pub fn set_login_class(&self, class: ClassId) {
        self.login_class.set(self.login_class.get() & CANCELLED | u64::from(class.0));
    }

    /// How many requests it has been sent.
    pub fn requests(&self) -> u64 {
        self.requests.get()
    }

    /// Its latest request that took a record.
    pub fn record(&self) -> RecordId {
        RecordId(self.record.get())
    }

    pub fn is_lowered(&self) -> bool {
        self.lowered.get() != 0
    }

    pub fn set_lowered(&self, lowered: bool) {
        self.lowered.set(lowered.into());
    }

    /// Its statement is being cancelled, and needs a CPU to find that out.
    pub fn is_cancelled(&self) -> bool {
        self.login_class.get() & CANCELLED != 0
    }

    pub fn set_cancelled(&self, cancelled: bool) {
        self.login_class
            .set(self.login_class.get() & !CANCELLED | if cancelled { CANCELLED } else { 0 });
    }

    /// The task whose lowered weight it was born with. It is told once.
    pub fn take_inheritance(&self) -> Option<u32> {
        let parent = self.heir_of.get();
        (parent != 0 && self.heir_of.compare_exchange(parent, 0)).then_some(parent as u32)
    }

    pub fn inherit_from(&self, parent: u32) {
        self.heir_of.set(parent.into());
    }

    pub fn wake(&self, now: Nanos) {
        if self.activity() == Activity::Asleep {
            self.switch_to(Activity::Ready, now);
        }
    }

    /// It gets a CPU. Gives how long it has waited for it, if its wake-up was seen.
    pub fn run(&self, now: Nanos) -> Nanos {
        let waited = self.time_in(Activity::Ready, now);
        self.switch_to(Activity::Running, now);
        waited
    }

    /// It leaves its CPU, with so much `cpu` in its life. True if its statement has turned long,
    /// or was long and has ended.
    pub fn pause(&self, why: Pause, cpu: Nanos, now: Nanos) -> bool {
        self.cpu.set(cpu.0);
        self.switch_to(
            if why == Pause::Preempted { Activity::Ready } else { Activity::Asleep },
            now,
        );
        match why {
            Pause::Sleep if !self.is_unanswered() => return self.end_statement(),
            Pause::Sleep => self.activity.set(IN_STATEMENT),
            Pause::Disk => self.activity.set(ON_DISK),
            Pause::Preempted => {}
        }
        let turns_long = !self.is_long() && self.has_had_quantum();
        if turns_long {
            self.change(LONG, 0);
        }
        turns_long
    }

    /// It has left the database, or ended.
    pub fn forget(&self) {
        self.pid.set(0);
    }

    fn switch_to(&self, activity: Activity, now: Nanos) {
        self.busy.set(self.busy(now).0);
        self.since.set(now.0);
        self.activity.set(activity as u64);
    }

    fn has_had_quantum(&self) -> bool {
        self.cpu.get().saturating_sub(self.cpu_before.get()) >= QUANTUM.0
    }

    /// True if it was long.
    fn end_statement(&self) -> bool {
        let (was_long, busy) = (self.is_long(), self.busy.get());
        if was_long {
            self.change(0, LONG);
        } else if !self.has_had_quantum() {
            let spent = busy.saturating_sub(self.busy_before.get());
            self.busy_when_short.set(self.busy_when_short.get() + spent);
        }
        self.cpu_before.set(self.cpu.get().max(self.cpu_before.get()));
        self.busy_before.set(busy);
        was_long
    }

    /// A request has come. True if the statement before it was long, and had not been seen to end.
    pub(crate) fn ask(&self, class: ClassId) -> bool {
        self.client.set(self.client.get() & !0xff | u64::from(class.0));
        self.requests.set(self.requests() + 1);
        self.change(UNANSWERED | UNJUDGED, 0);
        self.end_statement()
    }

    pub(crate) fn answer(&self) {
        self.change(0, UNANSWERED | UNJUDGED);
    }

    /// Its connection is closed. The next one that a thread serves must not have this one's class.
    pub(crate) fn part(&self) {
        self.client.set(self.client.get() & !0xff);
        self.login_class.set(0);
        self.change(0, UNANSWERED | UNJUDGED | ABANDONED);
    }

    pub(crate) fn abandon(&self) {
        self.change(ABANDONED, 0);
    }

    pub(crate) fn serve(&self, whom: Serves, class: ClassId) {
        self.client.set((whom as u64) << 8 | u64::from(class.0));
    }

    pub(crate) fn set_record(&self, id: RecordId) {
        self.record.set(id.0);
    }
}

#[repr(C)]
pub struct Tasks {
    /// One bit for each that has been awake since the daemon last looked.
    stirred: [Word; TASKS / 64],
    places: [Task; TASKS],
}

impl Tasks {
    fn place(&self, pid: u32) -> &Task {
        &self.places[opaque(pid as usize) % TASKS]
    }

    pub fn get(&self, pid: u32) -> Option<&Task> {
        Some(self.place(pid))
            .filter(|task| pid != 0 && task.pid() == pid)
            .inspect(|task| task.pid.acquire())
    }

    /// Gives a task its place, with nothing known of it but its `cpu` time so far.
    pub fn enrol(&self, pid: u32, cpu: Nanos) -> &Task {
        let task = self.place(pid);
        task.activity.set(0);
        task.busy.set(0);
        task.busy_before.set(0);
        task.busy_when_short.set(0);
        task.flags.set(0);
        task.client.set(0);
        task.record.set(0);
        task.heir_of.set(0);
        task.login_class.set(0);
        task.lowered.set(0);
        task.role.set(0);
        task.cpu.set(cpu.0);
        task.cpu_before.set(cpu.0);
        task.pid.set(pid.into());
        task
    }

    /// The same for a task that has just been made.
    pub fn enrol_new(&self, pid: u32) -> &Task {
        let task = self.enrol(pid, Nanos(0));
        task.cpu_before.set(START_UP.0);
        task
    }

    pub fn stir(&self, pid: u32) {
        let (word, bit) =
            (&self.stirred[opaque(pid as usize / 64) % (TASKS / 64)], 1 << (pid % 64));
        // Most of the time it is set, and a read leaves the cache line shared.
        if word.get() & bit == 0 {
            word.or(bit);
        }
    }

    /// The tasks that have been awake since the last call. There may be only one caller.
    pub fn take_stirred(&self) -> impl Iterator<Item = &Task> {
        let words = self.stirred.iter().zip(self.places.chunks(64));
        let words = words.map(|(word, places)| (word.get(), word, places));
        let tasks = words.filter(|&(bits, ..)| bits != 0).flat_map(|(bits, word, places)| {
            word.sub(bits);
            places.iter().zip(0..).filter(move |(_, bit)| bits >> bit & 1 == 1)
        });
        tasks.map(|(task, _)| task).filter(|task| task.pid() != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::tests::table;

    /// Waits a millisecond for a CPU, and has it for so many.
    fn work(task: &Task, millis: u64, then: Pause) -> bool {
        let (start, cpu) = (task.since.get(), task.cpu.get());
        let after = |millis| Nanos(start + Nanos::millis(millis).0);
        task.wake(after(0));
        assert_eq!(task.run(after(1)), Nanos::millis(1));
        task.pause(then, Nanos(cpu + Nanos::millis(millis).0), after(1 + millis))
    }

    #[test]
    fn a_statement_is_long_from_its_quantum_to_its_end() {
        let table = table(1);
        let task = table.tasks().enrol(7, Nanos::millis(900));
        assert!(!work(task, 3, Pause::Preempted) && !task.is_long());
        assert!(work(task, 3, Pause::Disk) && task.is_long());
        assert!(!work(task, 3, Pause::Preempted));
        assert!(work(task, 1, Pause::Sleep) && !task.is_long());
        assert_eq!(task.busy_when_short(), Nanos(0));
    }

    #[test]
    fn a_login_is_not_long() {
        let table = table(1);
        let task = table.tasks().enrol_new(7);
        assert!(!work(task, 6, Pause::Preempted) && !work(task, 1, Pause::Sleep));
        assert!(!work(task, 4, Pause::Preempted) && work(task, 1, Pause::Preempted));
    }

    #[test]
    fn short_statements_never_add_up_to_a_long_one() {
        let table = table(1);
        let task = table.tasks().enrol(7, Nanos(0));
        assert!((0..5).all(|_| !work(task, 3, Pause::Sleep)));
        // A client that is back before its backend has gone to sleep.
        assert!((0..5).all(|_| !work(task, 3, Pause::Preempted) && !task.ask(ClassId(0))));
        assert_eq!(task.busy_when_short(), Nanos::millis(40));
    }

    #[test]
    fn a_sleep_before_the_reply_does_not_end_the_statement() {
        let table = table(1);
        let task = table.tasks().enrol(7, Nanos(0));
        task.ask(ClassId(0));
        assert!(!work(task, 3, Pause::Sleep) && work(task, 3, Pause::Sleep) && task.is_long());
        task.answer();
        assert!(work(task, 1, Pause::Sleep) && !task.is_long());
    }

    #[test]
    fn a_thread_loses_its_classes_with_its_connection() {
        let table = table(1);
        let task = table.tasks().enrol(7, Nanos(0));
        task.serve(Serves::Client, ClassId(1));
        task.set_login_class(ClassId(2));
        task.part();
        assert_eq!([task.class(), task.login_class()], [ClassId(0); 2]);
        assert_eq!(task.serves(), Serves::Client);
    }

    #[test]
    fn a_place_tells_only_of_its_own_task_and_of_each_stirring_once() {
        let table = table(1);
        let (tasks, other) = (table.tasks(), 7 + TASKS as u32);
        tasks.enrol(7, Nanos(0)).abandon();
        assert!(!tasks.enrol(other, Nanos(0)).is_abandoned() && tasks.get(7).is_none());
        tasks.stir(other);
        assert_eq!(Vec::from_iter(tasks.take_stirred().map(Task::pid)), [other]);
        assert_eq!(tasks.take_stirred().count(), 0);
    }
}
