//! A parked request arrives exactly as it was sent, or not at all.

use anyhow::Result;
use fastrand::Rng;
use lab::{
    Lab,
    client::Session,
    network::Family,
    wait,
    wire::{postgres::Request, tls::Version},
};

use crate::line::Line;

fn requests_arrive_byte_for_byte(lab: &Lab) -> Result<()> {
    let (mut line, mut session) = Line::new(lab)?;
    let mut rng = Rng::with_seed(1);
    for size in [2_000, 100_000, 5_000_000] {
        let text: String = (0..size).map(|_| rng.alphanumeric()).collect();
        line.park(&mut session, &[Request::Simple(&format!("SELECT '{text}'"))])?;
        assert!(session.reply()? == [text], "a request of {size} bytes came back changed");
    }
    line.finish()
}

#[test]
fn any_size_with_offloads_on() -> Result<()> {
    requests_arrive_byte_for_byte(&Lab::start()?)
}

#[test]
fn any_size_with_offloads_off() -> Result<()> {
    let lab = Lab::start()?;
    lab.network.turn_offloads_off()?;
    requests_arrive_byte_for_byte(&lab)
}

#[test]
fn any_size_over_ipv6() -> Result<()> {
    let mut lab = Lab::start()?;
    lab.use_family(Family::V6);
    requests_arrive_byte_for_byte(&lab)
}

#[test]
fn any_size_under_tls_1_2() -> Result<()> {
    requests_arrive_byte_for_byte(&Lab::encrypted(Version::Tls12)?)
}

#[test]
fn any_size_under_tls_1_3() -> Result<()> {
    requests_arrive_byte_for_byte(&Lab::encrypted(Version::Tls13)?)
}

/// Parks an insert, lets `hang_up` end its connection, and counts the rows once all is over.
fn rows_after(hang_up: impl FnOnce(Session) -> Result<()>) -> Result<String> {
    let lab = Lab::start()?;
    let (mut line, mut session) = Line::new(&lab)?;
    let backend = session.value("CREATE TABLE marks (); SELECT pg_backend_pid()")?;
    line.park(&mut session, &[Request::Simple("INSERT INTO marks DEFAULT VALUES")])?;
    hang_up(session)?;
    line.finish()?;

    let mut observer = lab.connect()?;
    let running = format!("SELECT 1 FROM pg_stat_activity WHERE pid = {backend}");
    wait::until("the backend has gone", || Ok(observer.query(&running)?.is_empty()))?;
    observer.value("SELECT count(*) FROM marks")
}

#[test]
fn a_reset_discards_the_parked_request() -> Result<()> {
    assert_eq!(rows_after(Session::reset)?, "0");
    Ok(())
}

#[test]
fn a_fin_lets_the_parked_request_run_once() -> Result<()> {
    let half_close = |mut session: Session| {
        session.stop_sending()?;
        session.reply().map(drop)
    };
    assert_eq!(rows_after(half_close)?, "1");
    Ok(())
}
