//! The latest episodes of all gates, kept in a file and told to the log.

use std::{
    collections::VecDeque,
    path::Path,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tracing::warn;

use crate::{
    explain::Entry,
    state_file::{StateFile, Versioned},
};

/// Of those that have ended. Each takes under 4 KiB.
const MAX_ENDED: usize = 50;

/// An episode is saved as it begins and then this often, so that a crash leaves the evidence.
const SAVE_EVERY: Duration = Duration::from_secs(10);

pub struct History {
    file: StateFile<Versioned<VecDeque<Entry>>>,
    /// The newest first.
    entries: VecDeque<Entry>,
    /// When the file must catch up.
    due: Option<Instant>,
    /// Saving waits for the disk, which may be just what is overloaded.
    saver: Option<JoinHandle<()>>,
}

impl History {
    pub fn of(control_socket: &Path) -> Self {
        let file = StateFile::lasting(control_socket, "history");
        let mut history = Self { entries: file.load(), file, due: None, saver: None };
        history.cut_short(|_| true);
        history
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.entries.iter().cloned().collect()
    }

    /// Takes the latest word on an episode.
    pub fn record(&mut self, entry: Entry) {
        let known = self.entries.iter_mut().find(|it| it.port == entry.port && it.episode.ongoing);
        let can_wait = known.is_some() && entry.episode.ongoing;
        let due = Instant::now() + if can_wait { SAVE_EVERY } else { Duration::ZERO };
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        if !entry.episode.ongoing {
            warn!("{}", entry.line());
        }
        match known {
            Some(known) => *known = entry,
            None => self.entries.push_front(entry),
        }
        let mut ended = 0;
        self.entries.retain(|entry| {
            ended += usize::from(!entry.episode.ongoing);
            entry.episode.ongoing || ended <= MAX_ENDED
        });
    }

    /// Ends the episodes on ports that nobody watches any more.
    pub fn cut_short(&mut self, is_unwatched: impl Fn(u16) -> bool) {
        let open = self.entries.iter().filter(|it| it.episode.ongoing && is_unwatched(it.port));
        for mut entry in Vec::from_iter(open.cloned()) {
            (entry.episode.ongoing, entry.cut_short) = (false, true);
            self.record(entry);
        }
    }

    pub fn save_if_due(&mut self) {
        if self.saver.as_ref().is_none_or(JoinHandle::is_finished)
            && self.due.take_if(|due| *due <= Instant::now()).is_some()
        {
            self.saver = thread::Builder::new().name("history".into()).spawn(self.saving()).ok();
        }
    }

    fn saving(&self) -> impl FnOnce() + use<> {
        let (file, entries) = (self.file.clone(), self.entries.clone());
        move || _ = file.save(entries).inspect_err(|error| warn!("{error:#}"))
    }
}

impl Drop for History {
    fn drop(&mut self) {
        self.cut_short(|_| true);
        let _ = self.saver.take().map(JoinHandle::join);
        if self.due.is_some() {
            self.saving()();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::admission::episodes::{Episode, Resource};

    fn entry(port: u16, seconds: f64, ongoing: bool) -> Entry {
        let episode = Episode {
            seconds,
            ongoing,
            resource: Resource::Cpus,
            cpus: 1.0,
            cpu_usage: 1.0,
            stretch: 9.0,
            connections_per_second: Default::default(),
            connections: None,
            pileup: None,
            disk: None,
            suspects: Vec::new(),
            actions: Default::default(),
            levers: Default::default(),
        };
        Entry::new("main", port, false, SystemTime::UNIX_EPOCH, episode)
    }

    #[test]
    fn the_present_episode_and_the_last_fifty_are_kept() {
        let dir = tempfile::tempdir().unwrap();
        let open = || History::of(&dir.path().join("control.sock"));
        let mut history = open();
        history.record(entry(2, 0.0, true));
        for seconds in 1..=70 {
            history.record(entry(1, 0.0, true));
            history.record(entry(1, seconds.into(), false));
        }
        let lengths = |history: &History| {
            Vec::from_iter(history.entries.iter().map(|it| it.episode.seconds as u32))
        };
        assert_eq!(lengths(&history), Vec::from_iter((21..=70).rev().chain([0])));
        drop(history);
        assert_eq!(lengths(&open()), Vec::from_iter((21..=70).rev()));
    }
}
