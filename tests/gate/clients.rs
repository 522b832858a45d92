//! The lab's own application, on whose counts other tests rely. No gate is needed.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Application, Arrivals, Client, Connections, Part, RequestKind, Requests, Step},
    drivers::Driver,
    peers::{Peer, Tuning},
    wire::tls::Version,
};

#[test]
fn requests_tell_answers_refusals_errors_and_broken_connections_apart() -> Result<()> {
    let lab = Lab::start()?;
    lab.ask("CREATE TABLE ledger (entry int)")?;
    let writing = |name, then: &str| {
        let write = Step::Bound("INSERT INTO ledger VALUES ($1)".into(), vec!["7".into()]);
        RequestKind::steps(name, [write, Step::Query(then.into())]).in_transaction(true)
    };
    let kinds = [
        writing("fine", "SELECT 1").weight(3.0),
        writing("cancelled", "SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(9)"),
        writing("wrong", "SELECT 1 / 0"),
        writing("killed", "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(9)"),
    ];
    for (prepared, target) in [(false, lab.target()), (true, lab.local_target())] {
        lab.ask("TRUNCATE ledger")?;
        let pool = Connections::pool(&lab.clients, target, 3)?;
        let requests = Requests::patient(Arrivals::Burst(90), kinds.clone());
        let report = Requests { prepared, ..requests }.start(&pool).finish()?;
        let [fine, cancelled, wrong, killed] =
            kinds.each_ref().map(|it| report.of(it.name).total());
        assert!(fine.offered > 30 && fine.answered == fine.offered, "{fine:?}");
        assert!(cancelled.offered > 0 && cancelled.refused() == cancelled.offered, "{cancelled:?}");
        assert!(wrong.offered > 0 && wrong.failed() == wrong.offered, "{wrong:?}");
        assert!(killed.offered > 0 && report.total().broken == killed.offered, "{killed:?}");
        assert_eq!(lab.ask("SELECT sum(entry) FROM ledger")?, [(7 * fine.answered).to_string()]);
    }
    Ok(())
}

#[test]
fn an_impatient_request_hangs_up_and_tries_three_more_times() -> Result<()> {
    let lab = Lab::start()?;
    let pool = Connections::pool(&lab.clients, lab.target(), 1)?;
    let kind = RequestKind::query("stuck", "SELECT pg_sleep(30)");
    let requests = Requests::new(Arrivals::Burst(1), [kind], Duration::from_millis(400));
    assert_eq!(requests.impatient().start(&pool).finish()?.total().timed_out, 1);
    let abandoned = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    assert_eq!(lab.ask(abandoned)?, ["4"]);
    Ok(())
}

#[test]
fn requests_reach_a_reconfigured_server_through_pgbouncer() -> Result<()> {
    let mut lab = Lab::start()?;
    lab.database.restart_with_settings("autovacuum = on")?;
    let both =
        "SELECT 1 / (inet_client_addr() IS NULL AND current_setting('autovacuum')::bool)::int";
    let report = lab.behind(Peer::Pgbouncer, Tuning::new(2, None), |lab| {
        let pool = Connections::pool(&lab.clients, lab.target(), 4)?;
        let kind = RequestKind::query("local", both);
        Requests::patient(Arrivals::Burst(20), [kind]).start(&pool).finish()
    })?;
    assert_eq!(report.total().answered, 20);
    Ok(())
}

#[test]
fn every_client_plays_its_part_in_plaintext_or_under_tls() -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(100);
    let lab = Lab::encrypted(Version::Tls13)?;
    lab.ask("CREATE TABLE ledger (client text, tls bool, transaction bigint)")?;
    let drivers = [Driver::Psycopg, Driver::Asyncpg, Driver::Jdbc, Driver::NodePostgres];
    let clients = [Client::Pooled, Client::Unpooled, Client::Pgbench];
    let clients = clients.into_iter().chain(drivers.map(Client::Driver));
    let parts = Vec::from_iter(clients.zip(0..).map(|(client, number)| {
        let write = Step::Query(format!(
            "INSERT INTO ledger SELECT '{client}', ssl, txid_current()
             FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
        ));
        let kind = RequestKind::steps("write", [write.clone(), Step::Pause(PAUSE), write]);
        let arrivals = Arrivals::Looping { clients: 2, span: Duration::from_secs(1) };
        let requests = Requests::patient(arrivals, [kind.in_transaction(true)]);
        let requests = Requests { ping: true, ..requests };
        Part { client, plaintext: number % 2 == 0, ..Part::pooled(2, requests) }
    }));
    for (part, report) in parts.iter().zip(Application::default().run(&lab, &parts)?) {
        let (it, client) = (report.total(), part.client);
        assert!(it.answered >= 2 && it.unanswered() == 0, "{client}: {it:?}");
        let stored = lab.ask(&format!(
            "SELECT count(*), count(DISTINCT transaction), bool_or(tls)::text
             FROM ledger WHERE client = '{client}'"
        ))?;
        assert_eq!(stored, [format!("{}|{}|{}", 2 * it.answered, it.answered, !part.plaintext)]);
    }
    Ok(())
}
