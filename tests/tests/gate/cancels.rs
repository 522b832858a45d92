//! Ctrl-C reaches a request that the server has not seen yet.

use anyhow::Result;
use lab::{
    Lab,
    wire::{postgres::Request, tls::Version},
};

use crate::{line::Line, support::assert_cancelled};

fn a_parked_request_is_cancelled(lab: &Lab) -> Result<()> {
    let (mut line, mut session) = Line::new(lab)?;
    line.park(&mut session, &[Request::Simple("SELECT pg_sleep(5)")])?;
    session.cancel()?;
    assert_cancelled(&mut session);
    assert_eq!(session.query("SELECT 'in step'")?, ["in step"]);
    line.finish()
}

#[test]
fn in_plaintext() -> Result<()> {
    a_parked_request_is_cancelled(&Lab::start()?)
}

#[test]
fn on_an_encrypted_session() -> Result<()> {
    a_parked_request_is_cancelled(&Lab::encrypted(Version::Tls13)?)
}
