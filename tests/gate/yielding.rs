//! Long statements yield to short ones, and every weight is put back.

use std::{
    fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lab::{
    Lab,
    client::{Arrivals, Load, Pool, Session, Step},
    gate::{Gate, gate_table},
    postgres::PORT,
    process::{Process, Run, Signal},
    services::Kind,
    wait::{self, HANG},
    weights::niceness,
    wire::postgres::{Request, Target},
};

use crate::support::ms;

/// Short statements, which others can yield to.
fn lookups(lab: &Lab) -> Result<Pool> {
    let work = lab.cpu_query(ms(1));
    Pool::start(lab, 1, move |_| vec![Step::Query(work.clone()), Step::Pause(ms(10))])
}

struct Report {
    session: Session,
    pid: u32,
}

impl Report {
    /// It runs until it is cancelled.
    fn start(lab: &Lab, target: Target) -> Result<Self> {
        let mut session = Session::open(&lab.clients, target)?;
        let pid = session.value("SELECT pg_backend_pid()")?.parse()?;
        session.send(&[Request::Simple(&lab.cpu_query(HANG))])?;
        Ok(Self { session, pid })
    }

    fn yields(&self) -> Result<()> {
        wait::until("the report yields", || {
            Ok(niceness(self.pid).is_some_and(|both| both.iter().all(|&nice| nice > 0)))
        })
    }
}

fn reports(lab: &Lab, count: usize) -> Result<Vec<Report>> {
    (0..count).map(|_| Report::start(lab, lab.target())).collect()
}

fn a_report_yields(lab: &Lab) -> Result<(Gate, Pool, Report)> {
    let (gate, lookups, report) = (lab.gate()?, lookups(lab)?, Report::start(lab, lab.target())?);
    report.yields()?;
    Ok((gate, lookups, report))
}

fn all_is_restored_within_a_second(lab: &Lab) -> Result<()> {
    let start = Instant::now();
    wait::until("every weight is back", || Ok(lab.lowered_tasks()?.is_empty()))?;
    assert!(start.elapsed() < Duration::from_secs(1), "{:?}", start.elapsed());
    Ok(())
}

/// The CPU is full, and for a second no weight is lowered.
fn nothing_yields(lab: &Lab, gate: &Gate) -> Result<()> {
    gate.wait_until("the CPU is full", |status| status.stretch > 1.05)?;
    for _ in 0..20 {
        assert_eq!(lab.lowered_tasks()?, [].into());
        thread::sleep(ms(50));
    }
    Ok(())
}

#[test]
fn a_statement_yields_until_it_ends_and_nothing_else_does() -> Result<()> {
    let lab = Lab::start()?;
    let (gate, _lookups, mut report) = a_report_yields(&lab)?;
    let local = Report::start(&lab, lab.local_target())?;
    local.yields()?;
    wait::until("only they yield", || Ok(lab.lowered_tasks()? == [report.pid, local.pid].into()))?;
    gate.wait_until("status tells", |it| it.yielding == 2 && it.summary.contains("yield"))?;
    wait::until("the metrics tell", || Ok(gate.metrics()?.sum("dbweir_yielding")? >= 2.0))?;

    report.session.cancel()?;
    assert!(report.session.reply().is_err());
    wait::until("it has its weight back", || Ok(niceness(report.pid) == Some([0, 0])))
}

/// The first gate has scheduler hooks of its own, and the others share theirs.
#[test]
fn each_of_several_gates_sees_its_own_tasks_and_only_those() -> Result<()> {
    let mut lab = Lab::serving(&[Kind::Tcp, Kind::Http], None)?;
    let servers = std::mem::take(&mut lab.services);
    let ports = [servers[0].kind.port(), servers[1].kind.port(), PORT];
    let config = ports.map(|port| gate_table(&format!("port-{port}"), port, "")).concat();
    let gate = Gate::from_config(&lab, &config)?;
    gate.wait_until_attached()?;
    let only_is_busy = |busy| {
        wait::until("one gate sees the load", || {
            Ok(gate.statuses()?.iter().all(|it| (it.cpu_usage > 0.3) == (it.port == busy)))
        })
    };
    for restart in [false, true] {
        if restart {
            lab.restart_in_new_cgroup()?;
        }
        let (lookups, mut report) = (lookups(&lab)?, Report::start(&lab, lab.target())?);
        report.yields()?;
        only_is_busy(PORT)?;
        report.session.cancel()?;
        assert!(report.session.reply().is_err());
        lookups.stop()?;
    }
    let visit = Load::patient(Arrivals::Burst(1), servers[1].cpu_query(HANG));
    let _visit = visit.start(&lab.clients, servers[1].destination.clone());
    only_is_busy(ports[1])
}

/// Without autogroup only the task's own nice value counts.
#[test]
fn the_cpu_goes_to_the_short_statements_with_and_without_autogroup() -> Result<()> {
    for own_cgroup in [false, true] {
        let lab = Lab::start()?;
        if own_cgroup {
            lab.database_cgroup()?.make_with_cpu_controller()?;
        }
        let _gate = lab.gate()?;
        let reports = reports(&lab, 8)?;
        let cpu_of_reports = || -> Result<Duration> {
            let nanos = reports.iter().map(|report| {
                let stat = fs::read_to_string(format!("/proc/{}/schedstat", report.pid))?;
                Ok(Duration::from_nanos(stat.split(' ').next().unwrap_or_default().parse()?))
            });
            nanos.sum()
        };
        let _flood = Pool::looping(&lab, 1, lab.cpu_query(ms(2)))?;
        // With no gate they would have eight ninths.
        wait::until("the reports have about half of the CPU", || {
            let (start, before) = (Instant::now(), cpu_of_reports()?);
            thread::sleep(ms(500));
            Ok((0.4..0.7).contains(&(cpu_of_reports()? - before).div_duration_f64(start.elapsed())))
        })?;
    }
    Ok(())
}

#[test]
fn parallel_workers_go_with_their_leader_and_vacuum_does_not_yield() -> Result<()> {
    let mut lab = Lab::start()?;
    lab.database.restart_with_settings(
        "max_parallel_workers_per_gather = 2\nparallel_setup_cost = 0\nparallel_tuple_cost = 0
         min_parallel_table_scan_size = 0\nautovacuum = on\nautovacuum_naptime = 1
         autovacuum_vacuum_cost_delay = 0",
    )?;
    let (mut admin, _gate, _lookups) = (lab.connect()?, lab.gate()?, lookups(&lab)?);
    admin.query("CREATE TABLE numbers AS SELECT generate_series(1, 400000) AS n")?;
    let mut leader = lab.connect()?;
    leader.send(&[Request::Simple("SELECT max(md5(repeat(n::text, 20000))) FROM numbers")])?;
    let mut pids = |kinds: &str| -> Result<Vec<u32>> {
        let sql = format!("SELECT pid FROM pg_stat_activity WHERE {kinds}");
        Ok(admin.query(&sql)?.iter().flat_map(|pid| pid.parse()).collect())
    };
    wait::until("the workers yield, and the table has been analysed", || {
        let own = pids("backend_type NOT IN ('client backend', 'parallel worker')")?;
        let (query, lowered) = (pids("query LIKE 'SELECT max(%'")?, lab.lowered_tasks()?);
        assert!(own.iter().all(|pid| !lowered.contains(pid)), "{own:?} and {lowered:?}");
        let analysed =
            pids("EXISTS (SELECT FROM pg_stat_user_tables WHERE autoanalyze_count > 0)")?;
        Ok(query.len() == 3 && query.iter().all(|it| lowered.contains(it)) && !analysed.is_empty())
    })
}

#[test]
fn mariadbs_threads_yield_over_tcp_and_on_its_socket() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    let (mut gate, _lookups) = (lab.gate()?, lookups(&lab)?);
    let mut local = lab.mariadb_tool("mariadb");
    local.args(["--host=localhost", "--protocol=socket", "--user=root"]).env_remove("MYSQL_PWD");
    local.arg(format!("--socket={}", lab.dir().join("mariadb/socket").display()));
    // A thread on the socket is known once it has been seen to wait for its client.
    let script = format!("system sleep 0.5\n{};\n", lab.cpu_query(HANG));
    let mut reports = Vec::new();
    for mut client in [lab.mariadb_tool("mariadb"), local] {
        client.stdin(fs::File::open(lab.write_file("report.sql", &script)?)?);
        reports.push(Process::start(&mut client, lab.dir())?);
        wait::until("one more thread yields", || {
            reports.iter_mut().try_for_each(Process::check_running)?;
            Ok(lab.lowered_tasks()?.len() == reports.len())
        })?;
    }
    gate.daemon.signal(Signal::SIGKILL)?;
    all_is_restored_within_a_second(&lab)
}

#[test]
fn a_less_important_class_yields_from_the_moment_of_a_reload() -> Result<()> {
    let mut lab = Lab::start()?;
    let mut batch = lab.guest()?;
    let gate = lab.gate_with_settings("mode = \"enforce\"")?;
    let _batch = lab.as_guest(&mut batch, |lab| Pool::looping(lab, 4, lab.cpu_query(ms(1))))?;
    let _lookups = lookups(&lab)?;
    gate.wait_until("the CPU is full", |status| status.stretch > 2.0 && status.yielding == 0)?;
    let class = batch.class("batch", "priority = 100");
    lab.configure(&gate_table("main", PORT, &class))?;
    gate.command("reload")?.run()?;
    wait::until("the open connections yield", || Ok(lab.lowered_tasks()?.len() == 4))
}

#[test]
fn a_statement_whose_client_has_gone_yields_even_to_long_ones() -> Result<()> {
    let lab = Lab::start()?;
    let _gate = lab.gate()?;
    let wanted = Report::start(&lab, lab.target())?;
    let abandoned = Vec::from_iter(reports(&lab, 4)?.into_iter().map(|report| report.pid));
    wait::until("they are nicer than the one that is wanted", || {
        Ok(abandoned.iter().all(|&pid| niceness(pid) > niceness(wanted.pid)))
    })
}

#[test]
fn weights_are_back_within_a_second_of_a_kill_a_freeze_or_a_stop() -> Result<()> {
    let lab = Lab::start()?;
    let (mut gate, _lookups, report) = a_report_yields(&lab)?;
    gate.daemon.signal(Signal::SIGSTOP)?;
    all_is_restored_within_a_second(&lab)?;
    gate.daemon.signal(Signal::SIGCONT)?;
    let thawed = Instant::now();
    report.yields()?;
    assert!(thawed.elapsed() < Duration::from_secs(5), "it took the weight to be lowered still");
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        report.yields()?;
        gate.daemon.signal(signal)?;
        all_is_restored_within_a_second(&lab)?;
        gate.daemon.wait()?;
        gate = lab.gate()?;
    }
    report.yields()?;
    gate.set("mode=observe")?;
    all_is_restored_within_a_second(&lab)?;
    nothing_yields(&lab, &gate)
}

/// As under `systemctl kill`, after which the unit runs `restore`.
#[test]
fn restore_puts_back_an_operators_own_niceness_if_the_guardian_died_too() -> Result<()> {
    let lab = Lab::start()?;
    let (lookups, report) = (lookups(&lab)?, Report::start(&lab, lab.target())?);
    Command::new("renice").args(["-n", "3", "-p", &report.pid.to_string()]).run()?;
    let mut gate = lab.gate()?;
    report.yields()?;
    let cgroup = lab.server.cgroup();
    fs::write(cgroup.join("cgroup.kill"), "1").context("cannot kill the daemon's cgroup")?;
    gate.daemon.wait()?;
    report.yields()?;
    gate.command("restore")?.run()?;
    assert_eq!(niceness(report.pid), Some([3, 0]));
    lookups.stop().map(drop)
}

#[test]
fn a_child_does_not_keep_its_yielding_parents_niceness() -> Result<()> {
    let lab = Lab::start()?;
    let (_gate, _lookups, _report) = a_report_yields(&lab)?;
    let mut session = lab.connect()?;
    let work = lab.cpu_query(ms(50));
    let copy = "COPY seen FROM PROGRAM 'sleep 0.2; nice'";
    session.query(&format!("CREATE TABLE seen (nice int); {work}; {copy}"))?;
    assert_eq!(session.value("SELECT nice FROM seen")?, "0");
    Ok(())
}

#[test]
fn nothing_is_given_away_to_a_neighbour() -> Result<()> {
    let lab = Lab::start()?;
    let _hog = lab.hog(&lab.cgroup().child("hog").make()?)?;
    let _reports = reports(&lab, 4)?;
    let (_lookups, gate) = (lookups(&lab)?, lab.gate()?);
    // The gate weighs its neighbours over some two seconds.
    thread::sleep(ms(2000));
    nothing_yields(&lab, &gate)
}
