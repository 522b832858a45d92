//! The daemon and its interfaces, on small inputs and on large ones.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::Instant,
};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, RequestKind, Requests, Step},
    drivers::PYTHON,
    footprint::{MAX_MEMORY, megabytes},
    gate::{Gate, GateOptions, gate_table},
    process::{Process, Run},
};

use super::{
    Bench, Case, MAX_SPAN, WARM_UP,
    row::{Row, Target},
};
use crate::{bad_query::SETTING, table::millis};

const BUSY: usize = 10;
const FIRST_PORT: u16 = 7100;
const LISTEN: &str = "import socket, sys, time
server = socket.create_server(('', int(sys.argv[1])))
print('listening', flush=True)
time.sleep(600)";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("scale-10-backends", |bench| backends(bench, 10, 10)),
        Case::new("scale-10000-backends", |bench| backends(bench, 10_000, 100_000)),
        Case::new("scale-1-gate", |bench| gates(bench, 1)),
        Case::new("scale-64-gates", |bench| gates(bench, 64)),
    ]
}

/// A few of the backends are busy, with each of the shapes in turn.
fn backends(bench: &mut Bench, count: usize, shapes: u32) -> Result<Vec<Row>> {
    bench.lab.database.restart_with_settings(&format!("max_connections = {}", count + 100))?;
    let lab = &bench.lab;
    let gate = lab.gate_with(&GateOptions { settings: SETTING.into(), ..bench.gate_options() })?;
    let pool = Connections::pool(&lab.clients, lab.target(), count)?;
    let turn = AtomicU32::new(0);
    let kind = RequestKind::new("shapes", move |_| {
        let shape = turn.fetch_add(1, Ordering::Relaxed) % shapes;
        vec![Step::Query(format!("SELECT shape_{shape} FROM generate_series(1, 9) shape_{shape}"))]
    });
    let load =
        Requests::patient(Arrivals::Looping { clients: BUSY, span: MAX_SPAN }, [kind]).start(&pool);
    while gate.status()?.requests < shapes as usize {
        thread::sleep(WARM_UP);
    }
    let rows = costs(bench, &gate, count, Target::AtMost(megabytes(MAX_MEMORY)))?;
    load.stop().map(|_| rows)
}

/// Each has an idle server in a cgroup of its own.
fn gates(bench: &mut Bench, count: u16) -> Result<Vec<Row>> {
    let (lab, ports) = (&bench.lab, FIRST_PORT..FIRST_PORT + count);
    let listen = |port: u16| {
        let place = lab.cgroup().child(&port.to_string()).make()?.place(&lab.server);
        let mut command = place.command(PYTHON);
        let mut server =
            Process::start(command.args(["-c", LISTEN, &port.to_string()]), lab.dir())?;
        server.wait_for_log("listening").map(|()| server)
    };
    let _servers = ports.clone().map(listen).collect::<Result<Vec<_>>>()?;
    let table = |port| gate_table(&format!("port-{port}"), port, "protocol = \"tcp\"");
    let (without, start) = (switches(lab)?, Instant::now());
    let mut gate = Gate::from_config(lab, &String::from_iter(ports.map(table)))?;
    gate.quiet = true;
    gate.wait_until_attached()?;
    let attached = millis(start.elapsed());
    let added = switches(lab)?.into_iter().zip(without).map(|(with, without)| with - without);
    let mut rows = costs(bench, &gate, 0, Target::None)?;
    rows.push(Row::absolute("until all are attached, ms", [attached], Target::None));
    rows.push(Row::absolute("added to another cgroup's task switch, ns", added, Target::None));
    Ok(rows)
}

fn switches(lab: &Lab) -> Result<Vec<f64>> {
    let mut stopwatch = lab.server.command(std::env::current_exe()?);
    stopwatch.args(["stopwatch", "switches"]);
    (0..5).map(|_| Ok(stopwatch.run()?.trim().parse()?)).collect()
}

fn costs(bench: &Bench, gate: &Gate, connections: usize, memory: Target) -> Result<Vec<Row>> {
    thread::sleep(WARM_UP);
    let percent = gate.percent_of_a_core(bench.span(2))?;
    let time = |what, ask: &dyn Fn() -> Result<()>| {
        let once = |_| {
            let start = Instant::now();
            ask().map(|()| millis(start.elapsed()))
        };
        anyhow::Ok(Row::absolute(what, (0..5).map(once).collect::<Result<Vec<_>>>()?, Target::None))
    };
    Ok(vec![
        Row::absolute("the daemon, % of a core", [percent], Target::None),
        time("status, ms", &|| gate.command("status")?.run().map(drop))?,
        time("why, ms", &|| gate.command("why")?.run().map(drop))?,
        time("/metrics, ms", &|| gate.metrics().map(drop))?,
        Row::absolute(
            "memory with maps, MB",
            [megabytes(gate.footprint()?.memory(connections))],
            memory,
        ),
    ])
}
