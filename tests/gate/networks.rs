//! Awkward networks: the gate works in them, or steps aside and says why.
//!
//! A firewall that blocks replays is in `breaker`.

mod handshakes;
mod leavers;
mod strays;
mod time_wait;

use std::{io::Write, net::TcpStream};

use anyhow::Result;
use bytes::BytesMut;
use lab::{
    Lab,
    client::{Arrivals, Load, Pool, RunningLoad, Step},
    gate::{Gate, GateOptions},
    hosts::class,
    network::{Awkward, Family, Hook, damage},
    postgres::PORT,
    wait,
    wire::postgres::Request,
};
use postgres_protocol::message::frontend;

use crate::{
    line::Line,
    support::{
        REFUSAL, assert_all_answered, burst, failed_open, fatal_refusal, gate_with_one_slot,
        keeps_parking, ms, one_slot_and, pacing_gate, storm, weather_a_storm,
    },
};

/// More than fits in one segment, or through a small MTU.
const LETTERS: usize = 1000;

fn lab_in(network: Awkward) -> Result<Lab> {
    let mut lab = Lab::start()?;
    network.set_up(&mut lab)?;
    Ok(lab)
}

/// Starts a login that the server turns down, and then closes.
fn doomed_login(lab: &Lab) -> Result<TcpStream> {
    let (server, mut startup) = (lab.address, BytesMut::new());
    frontend::startup_message([("user", "stranger")], &mut startup)?;
    let mut stream = lab.network.client.within(|| Ok(TcpStream::connect(server)?))?;
    stream.set_read_timeout(Some(wait::HANG))?;
    stream.write_all(&startup)?;
    Ok(stream)
}

/// A gate with one slot, at which the clients have this way to `wait`.
fn narrow(lab: &Lab, wait: &str) -> GateOptions {
    let from = lab.client_address();
    one_slot_and(class("all", &format!("from = [\"{from}\"]\nwait = \"{wait}\"")))
}

/// Most of a second's work for a gate with one slot. Returns once all of it has lined up.
fn line_of_logins(lab: &Lab, gate: &Gate) -> Result<RunningLoad> {
    const LOGINS: usize = 20;
    let before = gate.wait_until_idle()?.offered;
    let logins = burst(lab, LOGINS, lab.cpu_query(ms(40)));
    gate.wait_until("logins wait", |status| {
        status.offered >= before + LOGINS && status.waiting_connections > 0
    })?;
    Ok(logins)
}

/// Runs a busy pool for as long as `meanwhile` takes. Each request must run once, and unchanged.
fn audited_pool(lab: &Lab, letters: usize, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
    lab.ask("CREATE TABLE ledger (entry text, copy text, CHECK (entry = copy))")?;
    let work = lab.cpu_query(ms(5));
    let pool = Pool::start(lab, 32, move |rng| {
        let text: String = (0..letters).map(|_| rng.alphanumeric()).collect();
        vec![Step::Query(format!("INSERT INTO ledger VALUES ('{text}', '{text}'); {work}"))]
    })?;
    meanwhile()?;
    let answered = pool.stop()?.count().to_string();
    assert_eq!(lab.ask("SELECT count(*) FROM ledger")?, [answered]);
    Ok(())
}

/// Returns once the network's trouble has struck, if that can be seen.
fn troubled(lab: &Lab, network: Awkward) -> Result<()> {
    wait::until("the network makes trouble", || Ok(network.occurrences(lab)? != Some(0)))
}

fn paces_a_pool(lab: &Lab, gate: &Gate, network: Awkward) -> Result<()> {
    audited_pool(lab, LETTERS, || {
        keeps_parking(gate)?;
        troubled(lab, network)
    })
}

/// As well as in any other network.
fn works_in(network: Awkward) -> Result<()> {
    let lab = lab_in(network)?;
    let gate = pacing_gate(&lab)?;
    paces_a_pool(&lab, &gate, network)?;
    gate.set("limit=auto")?;
    let clients = weather_a_storm(&lab, &gate)?;
    let status = gate.wait_until_idle()?;
    assert_eq!(failed_open(&status, "replay_missed"), 0);
    assert_eq!((status.shed, status.breaker), (clients.refused(), None));
    Ok(())
}

#[test]
fn dnat() -> Result<()> {
    works_in(Awkward::Dnat)
}

#[test]
fn redirect() -> Result<()> {
    works_in(Awkward::Redirect)
}

#[test]
fn strict_rp_filter() -> Result<()> {
    works_in(Awkward::StrictRpFilter)
}

#[test]
fn syn_cookies() -> Result<()> {
    works_in(Awkward::SynCookies)
}

#[test]
fn a_small_loopback_mtu() -> Result<()> {
    works_in(Awkward::SmallMtu)
}

/// A client that is shed may lose so much that the refuser hangs up before it has spoken.
fn sheds_a_storm_over_a_bad_wire(lab: &Lab, gate: &Gate) -> Result<()> {
    let clients = storm(lab, gate)?.stop()?.total();
    let status = gate.wait_until_idle()?;
    assert!(clients.refusals.keys().all(|message| message.ends_with(REFUSAL)), "{clients:?}");
    assert!(clients.answered > 0 && clients.failed() < clients.refused() / 20, "{clients:?}");
    assert!(clients.refused() + clients.failed() <= status.shed, "{:?} {status:?}", clients.errors);
    assert_eq!(status.breaker, None);
    Ok(())
}

#[test]
fn two_percent_loss() -> Result<()> {
    let lab = lab_in(Awkward::Loss)?;
    let gate = pacing_gate(&lab)?;
    paces_a_pool(&lab, &gate, Awkward::Loss)?;
    sheds_a_storm_over_a_bad_wire(&lab, &gate)
}

#[test]
fn damaged_segments() -> Result<()> {
    let lab = lab_in(Awkward::Damage)?;
    let gate = pacing_gate(&lab)?;
    audited_pool(&lab, LETTERS, || {
        wait::until("a damaged copy is discarded", || {
            Ok(failed_open(&gate.status()?, "replay_missed") > 0)
        })?;
        keeps_parking(&gate)?;
        troubled(&lab, Awkward::Damage)
    })?;
    sheds_a_storm_over_a_bad_wire(&lab, &gate)
}

/// Returns once more has passed that would have waited, had it been possible to replay it.
fn passes_as_unreplayable(gate: &Gate) -> Result<()> {
    let before = failed_open(&gate.status()?, "unreplayable");
    wait::until("segments pass", || Ok(failed_open(&gate.status()?, "unreplayable") > before + 50))
}

/// Logins that find no slot are let in, and counted.
fn logins_pass_in(network: Awkward) -> Result<(Lab, Gate)> {
    let lab = lab_in(network)?;
    let gate = gate_with_one_slot(&lab)?;
    // Fast Open needs the cookie of an earlier visit.
    lab.ask("SELECT 1")?;
    assert_all_answered(&burst(&lab, 20, lab.cpu_query(ms(10))).finish()?.total());
    troubled(&lab, network)?;
    assert!(failed_open(&gate.status()?, "unreplayable") > 0);
    assert_eq!(gate.wait_until_idle()?.parked_connections, 0);
    Ok((lab, gate))
}

fn steps_aside_in(network: Awkward) -> Result<()> {
    let (lab, gate) = logins_pass_in(network)?;
    audited_pool(&lab, LETTERS, || passes_as_unreplayable(&gate))?;
    assert_eq!(gate.wait_until_idle()?.parked_requests, 0);
    sheds_what_it_cannot_park(&lab, &gate)
}

/// Until it is seen to be an overload, all of the storm gets in. Later clients are answered in time.
fn sheds_what_it_cannot_park(lab: &Lab, gate: &Gate) -> Result<()> {
    gate.set("limit=auto")?;
    let (arrivals, query) = (Arrivals::steady(200.0, wait::HANG), lab.cpu_query(ms(10)));
    let storm = Load { arrivals, query, deadline: ms(300), patience: Some(ms(300)) };
    let storm = storm.start(&lab.clients, lab.destination());
    gate.wait_until("the gate sheds", |status| status.shed >= 50)?;
    let since = storm.elapsed();
    wait::until("clients are answered again", || {
        Ok(storm.so_far().summary(since..wait::HANG).answered >= 30)
    })?;
    let clients = storm.stop()?.total();
    assert_eq!(
        (Vec::from_iter(clients.refusals.keys()), clients.failed()),
        (vec![&fatal_refusal()], 0)
    );
    assert_eq!(gate.status()?.parked_connections, 0);
    Ok(())
}

#[test]
fn ipv6_extension_headers() -> Result<()> {
    steps_aside_in(Awkward::ExtensionHeaders)
}

#[test]
fn mptcp() -> Result<()> {
    steps_aside_in(Awkward::Mptcp)
}

#[test]
fn a_listener_bound_to_a_device() -> Result<()> {
    steps_aside_in(Awkward::BoundListener)
}

#[test]
fn fast_open() -> Result<()> {
    let (lab, gate) = logins_pass_in(Awkward::FastOpen)?;
    paces_a_pool(&lab, &gate, Awkward::FastOpen)?;
    sheds_what_it_cannot_park(&lab, &gate)
}

#[test]
fn a_packet_over_64_kib_passes() -> Result<()> {
    let mut lab = Lab::start()?;
    lab.use_family(Family::V6);
    lab.network.client.run("ip link set eth0 gso_max_size 180000")?;
    let gate = pacing_gate(&lab)?;
    audited_pool(&lab, 50_000, || passes_as_unreplayable(&gate))?;
    gate.wait_until_idle().map(drop)
}

/// Some interfaces join segments and leave the checksum of the first, which looks like damage.
#[test]
fn large_packets_pass_once_one_was_damaged() -> Result<()> {
    let lab = lab_in(Awkward::Damage)?;
    for host in [&lab.network.server, &lab.network.client] {
        host.run("ip link set eth0 mtu 9000")?;
    }
    let gate = pacing_gate(&lab)?;
    audited_pool(&lab, LETTERS, || passes_as_unreplayable(&gate))?;
    assert!(failed_open(&gate.status()?, "replay_missed") > 0);
    Ok(())
}

#[test]
fn heavy_damage_does_not_open_the_breaker() -> Result<()> {
    let lab = Lab::start()?;
    let gate = pacing_gate(&lab)?;
    audited_pool(&lab, 10, || {
        keeps_parking(&gate)?;
        damage(&lab, 40)?;
        wait::until("copies are discarded", || {
            Ok(failed_open(&gate.status()?, "replay_missed") >= 15)
        })?;
        lab.network.server.clear_rules()?;
        keeps_parking(&gate)
    })
}

/// Conntrack takes whoever it hears first for the client.
#[test]
fn a_firewall_that_starts_under_an_open_connection() -> Result<()> {
    let lab = Lab::start()?;
    let (server, (mut line, mut session)) = (&lab.network.server, Line::new(&lab)?);
    let mut locker = lab.connect()?;
    locker.query("SELECT pg_advisory_lock(1)")?;
    session.send(&[Request::Simple("SELECT pg_advisory_lock(1)")])?;
    server.add_rule(Hook::Input, "ct state established accept")?;
    locker.reset()?;
    session.reply()?;

    server.add_rule(Hook::Arrival, &format!("iifname lo tcp dport {PORT} counter"))?;
    let before = line.gate.status()?.parked_requests;
    line.park(&mut session, &[Request::Simple("SELECT 1")])?;
    assert_eq!(session.reply()?, ["1"]);
    let parked = line.gate.wait_until_idle()?.parked_requests - before;
    assert_eq!(server.counted_by_rules()?, parked as u64, "a replay went the wrong way");

    line.finish()
}
