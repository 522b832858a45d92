//! A pool that is offered too much, of everything or of one statement.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, RequestKind, Requests, RunningLoad},
    gate::Gate,
    peers::{Peer, Tuning},
    wait::{self, HANG},
    wire::tls::Version,
};

use super::{CANCELLED, POOL, SCHEMA, refusing};
use crate::support::{assert_all_answered, ms};

const DEADLINE: Duration = Duration::from_secs(2);

/// Four times capacity, half of it in transactions that write.
fn overload(lab: &Lab, pool: &Connections, prepared: bool) -> RunningLoad {
    let work = lab.cpu_query(ms(10));
    let write = format!("INSERT INTO entries SELECT 1 FROM ({work}) AS work");
    let kinds =
        [RequestKind::query("read", work), RequestKind::query("write", write).in_transaction(true)];
    let requests = Requests::new(Arrivals::steady(400.0, HANG), kinds, DEADLINE);
    Requests { prepared, ..requests }.start(pool)
}

fn weather(lab: &Lab, gate: &Gate, load: RunningLoad) -> Result<()> {
    let before = gate.status()?.statements.refused;
    gate.wait_until("many are refused", |status| status.statements.refused >= before + 300)?;
    let report = load.stop()?;
    for kind in ["read", "write"] {
        let clients = report.of(kind).total();
        assert_eq!(clients.errors, [].into());
        assert_eq!(Vec::from_iter(clients.refusals.keys()), [CANCELLED]);
        assert!(clients.answered > 0);
    }
    let writes = report.of("write").total();
    let stored = "WITH gone AS (DELETE FROM entries RETURNING *) SELECT count(*) FROM gone";
    gate.wait_until("the probe is detached", |status| !status.statements.probing)?;
    assert_eq!(lab.ask(stored)?, [(writes.answered + writes.late).to_string()]);
    Ok(())
}

#[test]
fn nothing_fails_until_the_operator_allows_it_and_then_what_is_acknowledged_is_stored() -> Result<()>
{
    let lab = Lab::encrypted(Version::Tls13)?;
    lab.ask(SCHEMA)?;
    let gate = lab.gate()?;
    let load = overload(&lab, &Connections::pool(&lab.clients, lab.target(), POOL)?, true);
    wait::until("the pool has long been saturated", || Ok(load.so_far().total().offered >= 150))?;
    assert!(load.so_far().total().refused() == 0 && !gate.status()?.statements.probing);

    gate.set("refuse=statements")?;
    weather(&lab, &gate, load)?;
    assert!(gate.metrics()?.sum("dbweir_statements_refused_total")? >= 300.0);
    Ok(())
}

#[test]
fn it_works_through_pgbouncer_on_the_unix_socket() -> Result<()> {
    let mut lab = Lab::start()?;
    let gate = refusing(&lab, "")?;
    lab.behind(Peer::Pgbouncer, Tuning::new(POOL as u32, None), |lab| {
        let pool = Connections::pool(&lab.clients, lab.target(), 2 * POOL)?;
        weather(lab, &gate, overload(lab, &pool, false))
    })
}

#[test]
fn a_culprit_among_endless_shapes_is_refused_alone_and_only_until_its_cure() -> Result<()> {
    let lab = Lab::start()?;
    let gate = refusing(&lab, "")?;
    let mut operator = lab.connect()?;
    operator.query("INSERT INTO entries VALUES (600)")?;
    let pool = Connections::pool(&lab.clients, lab.target(), POOL)?;
    let start = |kind, per_second| {
        Requests::patient(Arrivals::steady(per_second, HANG), [kind]).start(&pool)
    };
    let culprit = start(RequestKind::query("culprit", "SELECT spin(entry) FROM entries"), 50.0);
    gate.wait_until("the culprit is refused", |status| status.statements.refused >= 20)?;

    let others = RequestKind::new("others", |rng| {
        vec![lab::client::Step::Query(format!("SELECT count(*) AS c{} FROM entries", rng.u32(..)))]
    });
    let others = start(others, 200.0);
    wait::until("many others are done", || Ok(others.so_far().total().offered >= 200))?;

    operator.query("UPDATE entries SET entry = 0")?;
    gate.wait_until("the cure is noticed", |status| !status.statements.shedding)?;
    assert!(super::running(&mut operator, "SELECT spin(entry) FROM entries")? > 0);
    assert_all_answered(&others.stop()?.total());
    assert_eq!(culprit.abandon().total().errors, [].into());
    Ok(())
}
