//! A fixed limit holds for statements that use next to no CPU.

use std::{fs::File, path::Path, thread, time::Duration};

use anyhow::{Context, Result};
use lab::{
    Lab,
    client::{Arrivals, Connections, RequestKind, Requests},
    pgbench::{self, ACCOUNTS_PER_SCALE},
};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::bench::{
    Bench, Case, Pair, SCALE, Side,
    front::Front,
    row::{Row, Target},
};

const LIMIT: u32 = 4;
const SESSIONS: usize = 40;

/// Until then the sessions are newcomers, whose lane has as many slots again.
const SETTLING: Duration = Duration::from_millis(600);

/// Too short a time for the sessions to read much of the table back in.
const EVICT_EVERY: Duration = Duration::from_millis(50);

/// How many statements were running when each began: the median, and the 99th percentile.
const AT_ONCE: &str = "
    WITH edges AS (SELECT began AS at, 1 AS step FROM spans UNION ALL SELECT ended, -1 FROM spans),
         counts AS (SELECT step, sum(step) OVER (ORDER BY at, step) AS running FROM edges)
    SELECT unnest(percentile_disc(ARRAY[0.5, 0.99]) WITHIN GROUP (ORDER BY running))
    FROM counts WHERE step = 1";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("app-limit-sleepers", |bench| measure(bench, "pg_sleep(0.02)", None)),
        Case::new("app-limit-disk-readers", disk_readers),
    ]
}

fn disk_readers(bench: &mut Bench) -> Result<Vec<Row>> {
    bench.lab.database.restart_with_settings("shared_buffers = 4MB")?;
    pgbench::initialize(&bench.lab, SCALE)?;
    let path = "SELECT current_setting('data_directory') || '/' || pg_relation_filepath('pgbench_accounts')";
    bench.lab.ask("CHECKPOINT")?;
    let table = File::open(Path::new(&bench.lab.connect()?.value(path)?))?;
    // Only clean pages can be evicted.
    table.sync_all()?;
    let accounts = SCALE * ACCOUNTS_PER_SCALE;
    let reads = format!(
        "(SELECT sum(abalance) FROM pgbench_accounts
          WHERE aid = ANY (ARRAY(SELECT (random() * {accounts})::int FROM generate_series(1, 8)))) AS reads"
    );
    measure(bench, &reads, Some(&table))
}

/// `source` is what a statement selects from, and `table` is kept out of the page cache.
fn measure(bench: &mut Bench, source: &str, table: Option<&File>) -> Result<Vec<Row>> {
    bench.lab.ask("CREATE TABLE spans (began timestamptz, ended timestamptz, result text)")?;
    let sql = format!(
        "INSERT INTO spans SELECT statement_timestamp(), clock_timestamp(), it::text
         FROM (SELECT * FROM {source} OFFSET 0) AS it"
    );
    let arrivals = Arrivals::Looping { clients: SESSIONS, span: bench.span(2) };
    let requests = Requests::patient(arrivals, [RequestKind::query("cheap", sql)]);
    let run = |lab: &Lab| {
        lab.ask("TRUNCATE spans")?;
        let pool = Connections::pool(&lab.clients, lab.target(), SESSIONS)?.warm_up("SELECT 1")?;
        thread::sleep(SETTLING);
        let load = requests.clone().start(&pool);
        while let Some(table) = table.filter(|_| !load.remaining().is_zero()) {
            posix_fadvise(table, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
            thread::sleep(EVICT_EVERY);
        }
        let rate = load.finish()?.throughput(Duration::ZERO);
        let at_once = lab.ask(AT_ONCE)?;
        let at_once = |index: usize| anyhow::Ok(at_once.get(index).context("none ran")?.parse()?);
        Ok([at_once(0)?, at_once(1)?, rate])
    };
    let pairs: Vec<Pair<[f64; 3]>> = bench.pairs(|bench, side| {
        bench.behind(
            if side == Side::Gated { Front::FixedLimit(LIMIT) } else { Front::Nothing },
            run,
        )
    })?;
    let p99 = pairs.iter().map(|it| it.with[1]);
    Ok(vec![
        Row::absolute("running at once, p99", p99, Target::AtMost(LIMIT.into())),
        Row::compare("running at once, p50", &pairs, |it| it[0], Target::None),
        Row::compare("statements, /s", &pairs, |it| it[2], Target::None),
    ])
}
