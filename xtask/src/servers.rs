//! The servers that Debian does not package, and the lab's tests that must pass on each.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use crate::setup;

#[derive(Clone, Copy, ValueEnum)]
pub enum Server {
    /// Oracle's MySQL, in place of MariaDB
    Mysql,
    /// Valkey, in place of Redis
    Valkey,
}

/// A throw-away installation, which goes when this is dropped.
pub struct Installed {
    /// The `NAME=VALUE` that makes the lab run it.
    pub setting: String,
    _dir: TempDir,
}

impl Server {
    pub fn install(self) -> Result<Installed> {
        let (package, variable, program) = match self {
            Self::Mysql => ("mysql-server=9.6", "DBWEIR_MYSQL", "mysqld"),
            Self::Valkey => ("valkey-server=9.1", "DBWEIR_REDIS", "valkey-server"),
        };
        // The lab runs its servers as `nobody`, who may not get into the checkout or the home.
        let dir = tempfile::tempdir()?;
        fs::set_permissions(&dir, Permissions::from_mode(0o755))?;
        let prefix = dir.path().join(program);
        setup::install_from_conda_forge(package, &prefix)?;
        let setting = format!("{variable}={}", prefix.join("bin").join(program).display());
        Ok(Installed { setting, _dir: dir })
    }

    /// Its tests, among the names of all.
    pub fn pick_tests<'n>(self, all: &[&'n str]) -> Result<Vec<&'n str>> {
        let (wanted, unfit): (&[_], &[_]) = match self {
            Self::Mysql => (
                &[
                    "cancels::kill_query_",
                    "headroom::visitors_get_in_beside_a_leak_on_mariadb",
                    "servers::kills::",
                    "servers::refusals::mysql_",
                    "servers::sessions::",
                    "traps::get_lock_",
                    "yielding::mariadbs_",
                ],
                // These need MariaDB's sequence tables, and its thread pool.
                &["::a_block_spares_", "_for_a_thread_pool_"],
            ),
            Self::Valkey => {
                (&["replicas::a_redis_", "servers::redis::", "servers::refusals::redis_"], &[])
            }
        };
        // Or a test that is renamed would drop out unseen.
        for part in wanted.iter().chain(unfit) {
            ensure!(all.iter().any(|name| name.contains(part)), "no test's name contains {part}");
        }
        let has = |name: &str, parts: &[&str]| parts.iter().any(|part| name.contains(part));
        Ok(all.iter().filter(|name| has(name, wanted) && !has(name, unfit)).copied().collect())
    }
}
