//! A disk that is the bottleneck, while the CPUs have room.

use std::{sync::mpsc::Sender, time::Duration};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, Load, RequestKind, Requests},
    disk::{Pages, SMALL_CACHE},
    gate::Gate,
    process::Run,
    wait::{self, HANG},
};

use crate::support::{assert_all_answered, fatal_refusal, ms};

const PAGES: u32 = 2048;
/// The disk can serve about 20 queries a second, so that even a slow CPU keeps up with the surplus.
const READS_PER_SECOND: u32 = 200;
const QUERIES_PER_SECOND: f64 = 80.0;

/// The table stays out of the cache for as long as the second is kept.
fn slow_lab() -> Result<(Lab, Sender<()>)> {
    let mut lab = Lab::start()?;
    let evicted = Pages::create(&lab, PAGES)?.keep_evicted()?;
    lab.database.restart_with_settings(SMALL_CACHE)?;
    lab.throttle_reads(READS_PER_SECOND)?;
    Ok((lab, evicted))
}

fn refusing(lab: &Lab) -> Result<Gate> {
    lab.gate_with_settings("refuse = \"statements\"")
}

#[test]
fn a_storm_on_a_slow_disk_is_shed() -> Result<()> {
    let (lab, _evicted) = slow_lab()?;
    let gate = lab.gate()?;
    let load = Load::patient(Arrivals::steady(QUERIES_PER_SECOND, HANG), Pages::query(PAGES));
    let storm = Load { patience: Some(ms(1000)), ..load }.start(&lab.clients, lab.target());
    gate.wait_until("the gate sheds", |status| status.overloaded && status.shed >= 50)?;
    gate.wait_for_episode("disk")?;
    let before = storm.so_far().total().answered;
    wait::until("more are answered", || Ok(storm.so_far().total().answered >= before + 10))?;
    wait::until("reads queue", || Ok(gate.metrics()?.sum("dbweir_disk_queue")? > 0.0))?;
    assert_eq!(Vec::from_iter(storm.abandon().total().refusals.into_keys()), [fatal_refusal()]);
    Ok(())
}

#[test]
fn a_statement_that_hogs_the_disk_is_blamed_and_alone_refused() -> Result<()> {
    let (lab, _evicted) = slow_lab()?;
    let pool = Connections::pool(&lab.clients, lab.target(), 32)?;
    let gate = refusing(&lab)?;
    let offer = |name, sql, per_second| {
        Requests::new(Arrivals::steady(per_second, HANG), [RequestKind::query(name, sql)], ms(500))
            .start(&pool)
    };
    let lookups = offer("lookup", lab.cpu_query(ms(1)), 100.0);
    let _hog = offer("hog", Pages::query(PAGES), QUERIES_PER_SECOND);
    gate.wait_until("many are refused", |status| status.statements.refused >= 100)?;
    let cause = gate.wait_for_episode("disk")?["suspects"][0].clone();
    println!("{}", gate.command("why")?.run()?);
    assert!(cause["measure"] == "disk_share" && cause.to_string().contains("pages"), "{cause:#}");
    // No new connection reads, so none is limited for the disk's sake.
    assert_eq!(gate.status()?.limit, 16);
    let lookups = lookups.abandon().total();
    assert!(lookups.answered > 0 && lookups.refused() + lookups.failed() == 0, "{lookups:?}");
    Ok(())
}

#[test]
fn commits_locks_and_timers_are_no_queue_for_the_disk() -> Result<()> {
    let mut lab = Lab::start()?;
    lab.database.restart_with_settings("fsync = on")?;
    lab.ask("CREATE TABLE entries (n int)")?;
    let gate = refusing(&lab)?;
    let arrivals = Arrivals::Looping { clients: 12, span: Duration::from_secs(3) };
    let loads = [
        "INSERT INTO entries SELECT 1 FROM pg_sleep(0.02)",
        "SELECT pg_sleep(0.02) FROM pg_advisory_xact_lock(1)",
    ]
    .map(|sql| {
        let pool = Connections::pool(&lab.clients, lab.target(), 12)?;
        anyhow::Ok(Requests::patient(arrivals, [RequestKind::query("work", sql)]).start(&pool))
    });
    for load in loads {
        assert_all_answered(&load?.finish()?.total());
    }
    // The last second's mean.
    assert!(gate.metrics()?.sum("dbweir_disk_queue")? < 6.0);
    assert_eq!(gate.metrics()?.sum("dbweir_episodes_total")?, 0.0);
    Ok(())
}
