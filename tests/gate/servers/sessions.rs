//! What the gate sees of MariaDB's and MySQL's sessions, and what it makes of that.

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, Conversation, Pool, RequestKind, Requests, Step},
    hosts::class,
    process::Run,
    services::Kind,
    terminal::Terminal,
    wait::{self, HANG},
    wire::tls::Version,
};

use crate::support::ms;

#[test]
fn why_and_top_name_one_shape_for_text_and_prepared_statements_under_tls() -> Result<()> {
    const CLIENTS: usize = 8;
    let lab = Lab::serving(&[Kind::Mariadb], Some(Version::Tls13))?;
    let sql = format!("SELECT concat($1, ({})) AS `the culprit`", lab.cpu_query(ms(20)));
    let culprit = RequestKind::steps("culprit", [Step::Bound(sql, vec!["secret".into()])]);
    let loads = [("texter", false), ("preparer", true)].map(|(user, prepared)| {
        let pool = Connections::pool(&lab.clients, lab.mariadb_account(user, "lab")?, CLIENTS)?;
        let arrivals = Arrivals::Looping { clients: CLIENTS, span: HANG };
        anyhow::Ok(
            Requests { prepared, ..Requests::patient(arrivals, [culprit.clone()]) }.start(&pool),
        )
    });
    let _loads = loads.into_iter().collect::<Result<Vec<_>>>()?;
    // The daemon comes in the middle of the incident.
    let gate = lab.gate_with_settings("mode = \"observe\"")?;

    let why = || gate.command("why")?.arg("--json").run();
    let cause = wait::until_some("an episode has a cause", || {
        let cause = gate.why()?["episodes"][0]["suspects"][0].clone();
        Ok(cause.is_object().then_some(cause))
    })?;
    let statement = cause["statement"].as_str().unwrap_or_default();
    assert!(statement.starts_with("SELECT concat(?, (SELECT "), "{cause:#}");
    assert!(!why()?.contains("\"application\""));
    assert!(statement.ends_with(")) AS `the culprit`"), "{cause:#}");

    let mut top = Terminal::open(&lab, &gate.command("top")?)?;
    let address = lab.client_address().to_string();
    top.wait_until("both users and their one shape are shown", |screen| {
        ["texter", "preparer", &address].iter().all(|name| screen.contains(name))
            && screen.matches("SELECT concat(?").count() == 1
    })?;
    assert!(!(why()? + &top.screen().contents() + &gate.daemon.log()).contains("secret"));
    Ok(())
}

#[test]
fn classes_follow_the_user_and_the_schema_and_a_reused_thread_forgets_its_class() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    let batch = lab.mariadb_account("batch", "lab")?;
    lab.ask("CREATE DATABASE archive")?;
    // Each request of an elastic class is parked, which shows the class.
    let settings = class("batch", "users = ['batch']\ndatabases = ['archive']\nelastic = true");
    let gate = lab.gate_with_settings(&settings)?;
    let open = |destination| Conversation::open(&lab.clients, destination);
    let wait_until_elastic = |is_elastic: bool, session: &mut Conversation| {
        wait::until(&format!("whether it is elastic is {is_elastic}"), || {
            let before = gate.status()?.class("batch")?.parked;
            (0..5).try_for_each(|_| session.ask("SELECT 1").map(drop))?;
            std::thread::sleep(ms(200));
            Ok((gate.status()?.class("batch")?.parked > before) == is_elastic)
        })
    };

    let mut mover = open(lab.destination())?;
    for (schema, is_elastic) in [("lab", false), ("archive", true), ("lab", false)] {
        mover.ask(&format!("USE {schema}"))?;
        wait_until_elastic(is_elastic, &mut mover)?;
    }
    // Each takes over the thread of the one before.
    for (destination, is_elastic) in [(batch, true), (lab.destination(), false)] {
        wait_until_elastic(is_elastic, &mut open(destination)?)?;
    }
    Ok(())
}

#[test]
fn the_gate_stands_aside_for_a_thread_pool_and_says_so() -> Result<()> {
    let mut lab = Lab::serving(&[Kind::Mariadb], None)?;
    lab.services[0].restart_with(&["--thread-handling=pool-of-threads", "--thread-pool-size=8"])?;
    let gate = lab.gate()?;
    let _reports = Pool::looping(&lab, 4, lab.cpu_query(ms(200)))?;
    let _lookups = Pool::looping(&lab, 2, lab.cpu_query(ms(1)))?;
    let status = gate.wait_until("the lookups have long competed", |it| it.requests > 200)?;
    for why in [status.cannot_yield, status.statements.unreadable] {
        assert!(why.as_ref().is_some_and(|why| why.contains("thread pool")), "{why:?}");
    }
    assert_eq!(lab.lowered_tasks()?, [].into());
    assert_eq!(gate.command("status")?.run()?.matches("thread pool").count(), 2);
    Ok(())
}
