//! One connection, driven step by step.

use std::io;

use anyhow::{Context, Result};
use tokio::runtime::Handle;

use super::{Clients, Task, block_on};
use crate::{
    wait::HANG,
    wire::{
        postgres::{Connection, Request, Target},
        tls::Tls,
    },
};

pub struct Session {
    runtime: Handle,
    connection: Connection,
}

impl Session {
    pub fn open(clients: &Clients, target: Target) -> Result<Self> {
        let runtime = clients.handle().clone();
        let login = Task::spawn(&runtime, async move { Connection::open(&target).await });
        Ok(Self { connection: login.join()??, runtime })
    }

    pub fn query(&mut self, sql: &str) -> Result<Vec<String>> {
        self.drive(async |connection| connection.ask(Request::Simple(sql)).await)
    }

    /// The first row that `sql` returns.
    pub fn value(&mut self, sql: &str) -> Result<String> {
        self.query(sql)?.into_iter().next().with_context(|| format!("no row from: {sql}"))
    }

    /// Sends the requests in one write, and waits for no reply.
    pub fn send(&mut self, requests: &[Request]) -> Result<()> {
        let mut bytes = Vec::new();
        for request in requests {
            bytes.extend_from_slice(&request.encode()?);
        }
        self.send_bytes(&bytes)
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.drive(async |connection| connection.send(bytes).await)
    }

    pub fn reply(&mut self) -> Result<Vec<String>> {
        self.drive(Connection::reply)
    }

    pub fn notifications(&self) -> &[String] {
        &self.connection.notifications
    }

    /// In plaintext, as libpq before 17 does even for an encrypted session.
    pub fn cancel(&self) -> Result<()> {
        self.cancel_with(None)
    }

    pub fn cancel_with(&self, tls: Option<Tls>) -> Result<()> {
        Ok(Task::spawn(&self.runtime, self.connection.cancel(tls)).join()??)
    }

    pub fn stop_sending(&mut self) -> Result<()> {
        self.drive(Connection::stop_sending)
    }

    pub fn reset(self) -> Result<()> {
        Ok(self.connection.reset()?)
    }

    fn drive<T>(&mut self, step: impl AsyncFnOnce(&mut Connection) -> io::Result<T>) -> Result<T> {
        Ok(block_on(&self.runtime, HANG, step(&mut self.connection))??)
    }
}
