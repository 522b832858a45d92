//! MariaDB's and MySQL's reads are stopped by a kill, and nothing else ever is.

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, Conversation, RequestKind, Requests},
    gate::{Gate, GateOptions, binary},
    process::{Run, Signal},
    services::{
        Kind,
        mariadb::{PORT, is_mysql, numbers},
    },
    wait::{self, HANG},
    weights::niceness,
    wire::tls::Version,
};

use crate::support::{assert_all_answered, complaint, ms};

const KILLED: &str = "ERROR 1317: #70100Query execution was interrupted";
const SETTING: &str = "refuse = \"statements\"";
const TABLE: &str = "CREATE TABLE entries (entry int)";

const NO_ROW: &str =
    "SELECT 1 AS n WHERE NOT EXISTS (SELECT * FROM seq_1_to_200000 WHERE seq + 1 = 200000)";

fn gate_with(lab: &Lab, settings: &str) -> Result<Gate> {
    lab.gate_with(&GateOptions { settings: settings.into(), ..GateOptions::default() })
}

/// None if it was killed.
fn answer(session: &mut Conversation, sql: &str) -> Result<Option<Vec<String>>> {
    match session.ask(sql) {
        Err(error) if error.to_string() == KILLED => Ok(None),
        other => other.map(Some),
    }
}

/// Blocks the lab's usual user, and gives a session whose reads have been seen to be stopped.
fn block(lab: &Lab, gate: &Gate) -> Result<Conversation> {
    let said = gate.command("throttle")?.args(["--user", "lab", "0"]).run()?;
    assert!(said.contains("warning: "), "{said}");
    let mut session = Conversation::open(&lab.clients, lab.destination())?;
    let read = lab.cpu_query(ms(50));
    wait::until("a read is stopped", || Ok(answer(&mut session, &read)?.is_none()))?;
    Ok(session)
}

#[test]
fn under_overload_only_the_heavy_reads_fail_and_only_once_that_is_allowed() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], Some(Version::Tls13))?;
    lab.ask(TABLE)?;
    let gate = gate_with(&lab, "mode = \"enforce\"")?;
    let pool = Connections::pool(&lab.clients, lab.destination(), 24)?;
    let kinds = [
        RequestKind::query("heavy", lab.cpu_query(ms(20))),
        RequestKind::query("light", "SELECT count(*) FROM entries WHERE entry = 1"),
        RequestKind::query("write", format!("INSERT INTO entries {}", lab.cpu_query(ms(1)))),
    ];
    let requests = Requests::new(Arrivals::steady(450.0, HANG), kinds, ms(2000));
    let load = Requests { prepared: true, ..requests }.start(&pool);
    wait::until("the pool has long been saturated", || Ok(load.so_far().total().offered >= 150))?;
    assert!(load.so_far().total().refused() == 0 && !gate.status()?.statements.probing);

    gate.command("set")?.arg("refuse=statements").run()?;
    gate.wait_until("many are refused", |status| status.statements.refused >= 200)?;
    let report = load.stop()?;
    let [heavy, light, writes] = ["heavy", "light", "write"].map(|kind| report.of(kind).total());
    assert_eq!(report.total().errors, [].into());
    assert_eq!(Vec::from_iter(heavy.refusals.keys()), [KILLED]);
    assert!(heavy.answered > 0 && light.refused() + writes.refused() == 0, "{light:?} {writes:?}");
    gate.wait_until("it stops judging", |status| !status.statements.probing)?;
    let stored = (writes.answered + writes.late).to_string();
    assert_eq!(lab.ask("SELECT count(*) FROM entries")?, [stored]);
    Ok(())
}

/// With the usual weight it waits behind the overload, whose statements then run on and keep it so.
#[test]
fn the_thread_that_kills_goes_first_only_while_the_daemon_needs_it() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    let mut gate = lab.gate()?;
    let wait_for = |expected: &[i8]| {
        wait::until(&format!("the changed nice values are {expected:?}"), || {
            let changed = lab.lowered_tasks()?.into_iter().filter_map(niceness);
            Ok(Vec::from_iter(changed.map(|[own, _]| own)) == expected)
        })
    };
    block(&lab, &gate)?;
    wait_for(&[-20])?;
    assert_eq!(gate.status()?.yielding, 0);
    gate.command("throttle")?.args(["--user", "lab", "off"]).run()?;
    wait_for(&[])?;

    block(&lab, &gate)?;
    wait_for(&[-20])?;
    gate.daemon.signal(Signal::SIGKILL)?;
    wait_for(&[])
}

/// The reads are so short that many end just as their kills come.
#[test]
fn a_kill_never_lands_on_the_next_statement() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    lab.ask(TABLE)?;
    let gate = lab.gate()?;
    let pool = Connections::pool(&lab.clients, lab.destination(), 4)?;
    block(&lab, &gate)?;
    let kinds =
        [100, 300, 1000].map(std::time::Duration::from_micros).map(|cost| lab.cpu_query(cost));
    let write = RequestKind::query("write", format!("INSERT INTO entries {}", kinds[1]));
    let kinds =
        [&kinds.map(|sql| RequestKind::query("read", sql))[..], &[write.weight(3.0)]].concat();
    let load = Requests::patient(Arrivals::Looping { clients: 4, span: HANG }, kinds).start(&pool);
    gate.wait_until("many kills have been sent", |status| status.statements.throttled >= 1500)?;
    let report = load.stop()?;
    let reads = report.of("read").total();
    assert!(reads.answered > 0 && reads.refused() > 0 && reads.errors.is_empty(), "{reads:?}");
    assert_all_answered(&report.of("write").total());
    Ok(())
}

/// MariaDB 10.11 can give these a wrong answer if a kill comes while it plans them. A long list of
/// values makes the planning as long as the run.
#[test]
fn a_read_is_answered_rightly_or_not_at_all_however_long_it_is_planned() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    lab.ask("CREATE TABLE facts (a int, b int, c int, KEY (a), KEY (b))")?;
    lab.ask(&format!("INSERT INTO facts SELECT seq, seq % 5000, seq FROM {}", numbers(20_000)))?;
    let ors =
        |column| Vec::from_iter((1..400).map(|n| format!("{column} = {}", 7 * n))).join(" OR ");
    let reads = [
        format!("SELECT sum(c) FROM facts WHERE {}", ors("a")),
        format!("SELECT count(*) FROM facts WHERE a < 900 OR {}", ors("b")),
        format!("SELECT max(x.c) FROM facts x JOIN facts y ON y.a = x.b WHERE {}", ors("x.a")),
        format!("SELECT c FROM facts WHERE {} ORDER BY c DESC LIMIT 1", ors("b")),
    ];
    let right = reads.iter().map(|sql| lab.ask(sql)).collect::<Result<Vec<_>>>()?;
    let gate = lab.gate()?;
    let (mut session, mut killed) = (block(&lab, &gate)?, 0);
    wait::until("many have been killed", || {
        for (sql, right) in reads.iter().zip(&right).cycle().take(200) {
            let answer = answer(&mut session, sql)?;
            killed += u32::from(answer.is_none());
            assert!(answer.as_ref().is_none_or(|it| it == right), "{answer:?} for {sql:.60}");
        }
        Ok(killed >= 600)
    })
}

#[test]
fn a_block_spares_whatever_may_write_and_never_makes_an_answer_wrong() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    let read = lab.cpu_query(ms(150));
    let insert = "INSERT INTO entries VALUES (1)";
    for sql in [
        format!("{TABLE} ENGINE = MyISAM"),
        format!("CREATE VIEW no_row AS {NO_ROW}"),
        format!("CREATE PROCEDURE p() BEGIN {insert}; {read}; {insert}; END"),
        format!("CREATE FUNCTION f() RETURNS int DETERMINISTIC BEGIN {insert}; RETURN 0; END"),
    ] {
        lab.ask(&sql)?;
    }
    let mut gate = lab.gate()?;
    let mut session = block(&lab, &gate)?;

    // With another delimiter, the client sends several statements as one request.
    let script = format!(
        "CALL p()//SELECT f() + ({read})//{insert}; {read}; {insert}; {read}//{read}; {insert}//\
         INSERT INTO entries {read}//{read} FOR UPDATE//SELECT BENCHMARK(1, ({read}))//SELECT * FROM ({read}) AS derived//"
    );
    let mut client = lab.mariadb_tool("mariadb");
    client.args(["--database=lab", "--delimiter=//", "--execute", &script]).run()?;

    let numbers = "seq_1_to_20000000";
    for sql in [
        format!("SELECT seq FROM {numbers} ORDER BY md5(seq) LIMIT 1"),
        format!("SELECT seq % 999, count(*) FROM {numbers} GROUP BY 1"),
        format!("SELECT count(DISTINCT seq % 999) FROM {numbers} JOIN entries"),
        format!("SELECT sum(seq) OVER (ORDER BY seq) FROM {numbers} ORDER BY 1 DESC LIMIT 1"),
    ] {
        assert_eq!(answer(&mut session, &sql)?, None, "{sql}");
    }

    // Killed, these would now and then have a row.
    for sql in [NO_ROW, "SELECT * FROM no_row", "SELECT * FROM lab.`no_row`"] {
        (0..5).try_for_each(|_| session.ask(sql).map(|rows| assert_eq!(rows, [""; 0], "{sql}")))?;
    }

    let mut local = lab.mariadb_tool("mariadb");
    local.args(["--host=localhost", "--protocol=socket", "--execute", &lab.cpu_query(HANG)]);
    local.arg(format!("--socket={}", lab.dir().join("mariadb/socket").display()));
    assert!(complaint(&mut local)?.contains("ERROR 1317 (70100)"));

    // Without the daemon, nothing is stopped.
    gate.daemon.signal(Signal::SIGKILL)?;
    gate.daemon.wait()?;
    assert_eq!(session.ask(&format!("SELECT count(*) + ({read}) FROM entries"))?, ["7"]);
    Ok(())
}

#[test]
fn a_read_whose_client_has_gone_is_killed_by_the_account_in_the_option_file() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    let mut operator = Conversation::open(&lab.clients, lab.destination())?;
    for sql in [TABLE, "DROP USER root@localhost", "CREATE USER gate@localhost IDENTIFIED BY 'a#b'"]
    {
        operator.ask(sql)?;
    }
    let file = lab.write_file("gate.cnf", "[client]\nuser = gate\npassword = \"a#b\"\n")?;
    let doctor = |more: &[&str]| {
        let mut doctor = lab.server.command(binary()?);
        doctor.args(["doctor", "--port", &PORT.to_string()]).args(more).run()
    };
    let with_file = ["--option-file", &file.to_string_lossy()];
    let said = doctor(&[])?;
    assert!(
        said.contains("Access denied for user 'root'") && said.contains("option_file"),
        "{said}"
    );
    let gate = gate_with(&lab, &format!("{SETTING}\noption_file = {file:?}"))?;
    gate.wait_until("the status names the privilege", |status| {
        status.statements.unrefusable.as_ref().is_some_and(|why| why.contains("may not kill"))
    })?;
    let privileges = if is_mysql() { "CONNECTION_ADMIN, SYSTEM_USER" } else { "CONNECTION ADMIN" };
    operator.ask(&format!("GRANT {privileges} ON *.* TO gate@localhost"))?;
    assert!(doctor(&with_file)?.contains("can be refused"));
    gate.wait_until("the daemon has logged in", |status| status.statements.unrefusable.is_none())?;

    let read = lab.cpu_query(10 * HANG);
    let write = format!("INSERT INTO entries {read}");
    let mut running = |sql: &str| {
        let list = format!("SELECT id FROM information_schema.processlist WHERE info = '{sql}'");
        anyhow::Ok(!operator.ask(&list)?.is_empty())
    };
    for sql in [&write, &read] {
        let _pending = Conversation::open(&lab.clients, lab.destination())?.start(sql);
        wait::until("it runs", || running(sql))?;
    }
    wait::until("the read has ended", || Ok(!running(&read)?))?;
    gate.wait_until("it is counted", |status| status.statements.cancelled == 1)?;
    assert!(running(&write)? && !gate.daemon.log().contains("a#b"));
    Ok(())
}
