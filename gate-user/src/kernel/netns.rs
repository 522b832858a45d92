//! Network namespaces: the daemon's own, and containers'.

use std::{
    collections::HashSet,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    thread,
};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};

pub struct Namespace {
    file: File,
    id: u64,
}

impl PartialEq for Namespace {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Namespace {
    fn of(process: impl std::fmt::Display) -> Result<Self> {
        let file = File::open(format!("/proc/{process}/ns/net"))
            .context("cannot open a network namespace")?;
        Ok(Self { id: file.metadata()?.ino(), file })
    }

    pub fn own() -> Result<Self> {
        Self::of("self")
    }

    /// That of the calling thread.
    pub fn current() -> Result<Self> {
        Self::of("thread-self")
    }

    pub fn is_own(&self) -> bool {
        Self::own().is_ok_and(|own| own == *self)
    }

    /// The other namespaces that have a process. A daemon that has been put in a namespace of its
    /// own is meant for that one alone, and gets none.
    pub fn containers() -> impl Iterator<Item = Self> {
        // Unlike the namespace's link, its own files can be seen without leave to trace PID 1.
        let [init, own] = ["1", "self"]
            .map(|process| Some(fs::metadata(format!("/proc/{process}/net/dev")).ok()?.ino()));
        let host = Self::own().ok().filter(|_| init.is_some() && init == own);
        let mut seen = HashSet::from_iter(host.as_ref().map(|host| host.id));
        let processes = host
            .and_then(|_| procfs::process::all_processes().ok())
            .into_iter()
            .flatten()
            .flatten();
        let namespaces = processes.filter_map(|process| Self::of(process.pid).ok());
        namespaces.filter(move |namespace| HashSet::<u64>::insert(&mut seen, namespace.id))
    }

    /// Does some work on a thread within it. The sockets and threads that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let within = || {
            if !self.is_own() {
                setns(&self.file, CloneFlags::CLONE_NEWNET)
                    .context("cannot enter a container without CAP_SYS_ADMIN")?;
            }
            work()
        };
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, within)?.join().expect("a panic aborts")
        })
    }
}
