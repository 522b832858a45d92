//! A primary and its standby.

use std::{fs, net::IpAddr, process::Command};

use anyhow::Result;

use super::{Launch, PASSWORD, PORT, Postgres, SUPERUSER};
use crate::{Lab, place::give_to_server, process::Run};

impl Lab {
    /// Starts a standby of the database on the clients' host.
    pub fn add_standby(&mut self) -> Result<Postgres> {
        let standby = self.copy_database()?;
        standby.follow(self.address.ip())?;
        self.database.start_again()?;
        let mut standby = Postgres { postmaster: standby.postmaster()?, launch: standby };
        standby.postmaster.wait_for_log("started streaming WAL")?;
        Ok(standby)
    }

    /// Makes the database the standby of a new primary on the clients' host.
    pub fn add_primary(&mut self) -> Result<Postgres> {
        let launch = self.copy_database()?;
        let primary = Postgres { postmaster: launch.postmaster()?, launch };
        self.database.launch.follow(self.client_address())?;
        self.database.start_again()?;
        Ok(primary)
    }

    /// Leaves the database stopped.
    fn copy_database(&mut self) -> Result<Launch> {
        self.database.stop()?;
        let original = &self.database.launch;
        let copy =
            Launch { place: self.client.clone(), dir: self.dir().join("copy"), ..original.clone() };
        fs::create_dir_all(copy.sockets())?;
        give_to_server(&copy.sockets())?;
        Command::new("cp").arg("-a").arg(original.data()).arg(copy.data()).run()?;
        Ok(copy)
    }
}

impl Launch {
    fn follow(&self, primary: IpAddr) -> Result<()> {
        let source = format!("host={primary} port={PORT} user={SUPERUSER} password={PASSWORD}");
        let settings = format!("primary_conninfo = '{source}'\n");
        fs::write(self.data().join("postgresql.auto.conf"), settings)?;
        Ok(fs::write(self.data().join("standby.signal"), "")?)
    }
}
