//! A parked request arrives exactly as it was sent, or not at all.

use anyhow::Result;
use fastrand::Rng;
use lab::{
    Lab,
    network::{Awkward, Family},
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

#[test]
fn any_size_through_a_small_loopback_mtu() -> Result<()> {
    let mut lab = Lab::start()?;
    Awkward::SmallMtu.set_up(&mut lab)?;
    requests_arrive_byte_for_byte(&lab)
}
