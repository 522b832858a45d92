//! Busy pools on MariaDB, driven by sysbench.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use lab::{
    Lab,
    postgres::PASSWORD,
    process::Run,
    services::mariadb::{DATABASE, PORT, USER},
};

use super::{SECONDS, Speed, speed_rows};
use crate::bench::{Bench, row::Row};

const POINT_SELECT: &str = "oltp_point_select";
const READ_WRITE: &str = "oltp_read_write";
const GET_LOCK: &str = "./get_lock.lua";

/// A name, a script and a number of threads.
pub const WORKLOADS: [(&str, &str, u32); 5] = [
    ("select", POINT_SELECT, 8),
    ("select", POINT_SELECT, 256),
    ("read-write", READ_WRITE, 8),
    ("read-write", READ_WRITE, 256),
    ("get-lock", GET_LOCK, 16),
];

pub fn measure(bench: &mut Bench, script: &str, threads: u32) -> Result<Vec<Row>> {
    prepare(&bench.lab)?;
    let seconds = bench.span(SECONDS).as_secs();
    let pairs = bench.compare(|lab| {
        // A restart has emptied the buffer pool.
        lab.ask("SELECT sum(length(c)) FROM sbtest1")?;
        let report = sysbench(lab, script)
            .args([format!("--threads={threads}"), format!("--time={seconds}")])
            .args(["--rand-type=uniform", "--percentile=99", "run"])
            .run()?;
        let figure = |label| -> Result<f64> {
            let value = report.lines().find_map(|line| line.trim().strip_prefix(label));
            let value = value.with_context(|| format!("no {label} in {report}"))?;
            Ok(value.trim().trim_end_matches('s').parse()?)
        };
        Ok(Speed {
            per_second: figure("total number of events:")? / figure("total time:")?,
            p99_millis: figure("99th percentile:")?,
        })
    })?;
    Ok(speed_rows(&pairs))
}

fn prepare(lab: &Lab) -> Result<()> {
    lab.write_file(GET_LOCK, include_str!("get_lock.lua"))?;
    if let Ok(certificates) = lab.database.certificates() {
        // Under TLS, sysbench insists on these three files.
        fs::copy(&certificates.authority, lab.dir().join("cacert.pem"))?;
        fs::copy(&certificates.server, lab.dir().join("client-cert.pem"))?;
        fs::copy(&certificates.server_key, lab.dir().join("client-key.pem"))?;
    }
    sysbench(lab, READ_WRITE).arg("prepare").run()?;
    Ok(())
}

fn sysbench(lab: &Lab, script: &str) -> Command {
    let mut command = lab.client_program("sysbench");
    command.args([script, "--db-driver=mysql", "--table-size=50000"]).args([
        format!("--mysql-host={}", lab.address.ip()),
        format!("--mysql-port={PORT}"),
        format!("--mysql-user={USER}"),
        format!("--mysql-password={PASSWORD}"),
        format!("--mysql-db={DATABASE}"),
        format!("--mysql-ssl={}", if lab.database.tls().is_some() { "on" } else { "off" }),
    ]);
    command
}
