//! Busy pools, driven by pgbench: the gate must help where it can, and cost little elsewhere.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    pgbench::{self, ACCOUNTS_PER_SCALE, Script},
    process::Process,
};

use super::{
    Bench, Case, SCALE, WARM_UP,
    row::{Row, Target, percentile},
};

#[derive(Clone, Copy)]
struct Plan {
    script: fn(&Lab) -> Script,
    connections: usize,
    wal_receivers: usize,
    warm_up: Duration,
    seconds: u64,
    throughput: Target,
    p99: Target,
}

/// The other cases are told by how they differ from this one.
const SELECTS: Plan = Plan {
    script: |_| Script::Builtin("select-only"),
    connections: 16,
    wal_receivers: 0,
    warm_up: WARM_UP,
    seconds: 3,
    throughput: Target::AtLeast(0.95),
    p99: Target::AtMost(1.25),
};

pub fn cases() -> Vec<Case> {
    let tpcb = Plan {
        script: |_| Script::Builtin("tpcb-like"),
        connections: 64,
        seconds: 4,
        throughput: Target::AtLeast(1.3),
        p99: Target::AtMost(0.5),
        ..SELECTS
    };
    let writes = Plan { script: |_| Script::Builtin("simple-update"), wal_receivers: 3, ..SELECTS };
    // Its slow queries end in waves, so a run is only measured fairly from its very start.
    let mixed = Plan { script: mixed, warm_up: Duration::ZERO, seconds: 8, ..SELECTS };
    [
        ("pool-tpcb-64", tpcb),
        ("pool-select-1", Plan { connections: 1, ..SELECTS }),
        ("pool-select-8", Plan { connections: 8, ..SELECTS }),
        ("pool-select-64", Plan { connections: 64, ..SELECTS }),
        ("pool-advisory-lock", Plan { script: advisory_lock, ..SELECTS }),
        ("pool-wal-receivers", writes),
        ("pool-mixed", mixed),
    ]
    .map(|(name, plan)| Case::new(name, move |bench| measure(bench, plan)))
    .into()
}

pub fn point_select() -> String {
    let accounts = SCALE * ACCOUNTS_PER_SCALE;
    format!(
        "\\set aid random(1, {accounts})\nSELECT abalance FROM pgbench_accounts WHERE aid = :aid;"
    )
}

fn advisory_lock(_: &Lab) -> Script {
    let select = point_select();
    Script::Custom(format!(
        "SELECT pg_advisory_lock(1);\n{select}\nSELECT pg_advisory_unlock(1);\n"
    ))
}

/// Every twentieth query is slow. Left to chance, their number would swamp the comparison.
fn mixed(lab: &Lab) -> Script {
    let (slow, fast) = (lab.cpu_query(Duration::from_millis(100)), point_select());
    Script::Custom(format!(
        "\\set turn :turn + 1\n\\if (:turn + :client_id) % 20 = 0\n{slow};\n\\else\n{fast}\n\\endif\n"
    ))
}

fn measure(bench: &mut Bench, plan: Plan) -> Result<Vec<Row>> {
    pgbench::initialize(&bench.lab, SCALE)?;
    let span = bench.span(plan.seconds);
    let pairs = bench.compare(|lab| {
        let receivers = (0..plan.wal_receivers).map(|_| lab.receive_wal());
        let mut receivers = receivers.collect::<Result<Vec<_>>>()?;
        let script = (plan.script)(lab);
        let outcome = pgbench::run(lab, &script, plan.connections, plan.warm_up, span)?;
        receivers.iter_mut().try_for_each(Process::check_running)?;
        Ok(outcome)
    })?;
    Ok(vec![
        Row::compare("throughput, /s", &pairs, |it| it.per_second, plan.throughput),
        Row::compare("p99, ms", &pairs, |it| percentile(&it.latencies, 99), plan.p99),
    ])
}
