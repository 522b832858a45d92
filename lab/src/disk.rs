//! A slow disk under the database, and a table that has to be read from it.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise},
    sys::stat::{major, minor},
};

use crate::{Lab, client::Session};

/// The reads of one [`Pages::query`], if none of them is cached.
pub const READS_PER_QUERY: u32 = 10;
/// With this, PostgreSQL's own cache holds next to nothing of the table.
pub const SMALL_CACHE: &str = "shared_buffers = 2MB";
/// Over a quarter of that cache's default size, so that a scan of the table leaves nothing there.
pub const UNCACHED_PAGES: u32 = 4200;
const EVICT_EVERY: Duration = Duration::from_millis(20);

/// A table of PostgreSQL's with one row in each page.
pub struct Pages {
    file: File,
}

impl Pages {
    pub fn create(lab: &Lab, count: u32) -> Result<Self> {
        let mut session = lab.connect()?;
        session.query(&format!(
            "CREATE TABLE pages (id int PRIMARY KEY, filler text) WITH (fillfactor = 10);
             INSERT INTO pages SELECT generate_series(1, {count}), repeat('x', 900)"
        ))?;
        session.query("VACUUM (FREEZE, ANALYZE) pages")?;
        Self::open(&mut session)
    }

    /// Moves a table of [`UNCACHED_PAGES`] to a new file, of which no cache holds anything.
    pub fn make_cold(lab: &Lab) -> Result<()> {
        let mut session = lab.connect()?;
        session.query("VACUUM FULL pages")?;
        Self::open(&mut session)?.evict()
    }

    pub fn existing(lab: &Lab) -> Result<Self> {
        Self::open(&mut lab.connect()?)
    }

    fn open(session: &mut Session) -> Result<Self> {
        session.query("CHECKPOINT")?;
        let path =
            "SELECT current_setting('data_directory') || '/' || pg_relation_filepath('pages')";
        let file = File::open(session.value(path)?)?;
        file.sync_all()?;
        Ok(Self { file })
    }

    /// It reads some of the first `count` pages at random, by their index.
    pub fn query(count: u32) -> String {
        format!(
            "SELECT sum(length(filler)) FROM pages WHERE id = ANY (ARRAY(
                SELECT 1 + (random() * {})::int FROM generate_series(1, {READS_PER_QUERY})))",
            count - 1
        )
    }

    /// Drops the table from the kernel's cache.
    pub fn evict(&self) -> Result<()> {
        Ok(posix_fadvise(&self.file, 0, 0, POSIX_FADV_DONTNEED)?)
    }

    /// Keeps it out of there, as a table far larger than the memory would be, until the result is
    /// dropped.
    pub fn keep_evicted(&self) -> Result<Sender<()>> {
        let (pages, (keeper, kept)) = (Self { file: self.file.try_clone()? }, mpsc::channel());
        thread::spawn(move || {
            while pages.evict().is_ok()
                && kept.recv_timeout(EVICT_EVERY) == Err(RecvTimeoutError::Timeout)
            {}
        });
        Ok(keeper)
    }
}

impl Lab {
    /// Lets PostgreSQL read from the disk only so often a second, until it is restarted. Zero
    /// lifts that.
    pub fn throttle_reads(&self, per_second: u32) -> Result<()> {
        let root = self.scope.roots().blkio.as_ref();
        let root = root.context("a slow disk takes the blkio controller of cgroup version 1")?;
        let cgroup = root.join(self.scope.name());
        fs::create_dir_all(&cgroup)?;
        let limit = format!("{} {per_second}", disk_under(self.dir())?);
        fs::write(cgroup.join("blkio.throttle.read_iops_device"), limit)?;
        let members = fs::read_to_string(self.database_cgroup()?.path().join("cgroup.procs"))?;
        for member in members.lines() {
            // A member may have ended by now.
            let _ = fs::write(cgroup.join("cgroup.procs"), member);
        }
        Ok(())
    }
}

/// Its major and minor number. Only a whole disk can be throttled.
fn disk_under(path: &Path) -> Result<String> {
    let device = fs::metadata(path)?.dev();
    let own = PathBuf::from(format!("/sys/dev/block/{}:{}", major(device), minor(device)));
    let disk = if own.join("partition").exists() { own.join("..") } else { own };
    let number = fs::read_to_string(disk.join("dev"));
    Ok(number
        .with_context(|| format!("{} is on no disk: set TMPDIR", path.display()))?
        .trim()
        .into())
}
