//! The dashboard and the alert rules, against a real Prometheus.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use lab::{
    Lab,
    gate::METRICS,
    hosts::class,
    process::{Process, Run},
    wait,
};
use serde_json::{Value, json};

use crate::support::storm;

/// On the server's host, whose loopback is the lab's own.
const LISTEN: &str = "127.0.0.1:9090";

/// What Grafana would put in place of the dashboard's variables.
const VARIABLES: [(&str, &str); 3] =
    [("$instance", ".+"), ("$gate", "main"), ("$__rate_interval", "1m")];

fn monitoring(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../monitoring").join(file)
}

struct Prometheus<'l> {
    lab: &'l Lab,
    server: Process,
}

impl<'l> Prometheus<'l> {
    fn start(lab: &'l Lab) -> Result<Self> {
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [monitoring("alerts.yml")],
            "scrape_configs": [
                {"job_name": "dbweir", "static_configs": [{"targets": [METRICS.to_string()]}]},
            ],
        });
        let mut command = lab.server.command("prometheus");
        command.arg("--config.file").arg(lab.write_file("prometheus.yml", &config.to_string())?);
        command.arg("--storage.tsdb.path").arg(lab.dir().join("prometheus"));
        command.args(["--web.listen-address", LISTEN]);
        let mut server = Process::start(&mut command, lab.dir())?;
        server.wait_for_log("ready to receive web requests")?;
        Ok(Self { lab, server })
    }

    /// Waits until the query gives a number. A quantile of nothing gives `NaN`, which is not one.
    fn wait_for(&mut self, query: &str) -> Result<()> {
        wait::until(&format!("`{query}` returns data"), || {
            self.server.check_running()?;
            let mut curl = self.lab.server.command("curl");
            curl.args(["--silent", "--data-urlencode", &format!("query={query}")]);
            let reply = curl.arg(format!("http://{LISTEN}/api/v1/query")).run()?;
            let parsed: Value = serde_json::from_str(&reply)?;
            let series = parsed["data"]["result"].as_array().context(reply)?;
            let mut values = series.iter().filter_map(|it| it["value"][1].as_str()?.parse().ok());
            Ok(values.any(f64::is_finite))
        })
    }
}

fn dashboard_queries() -> Result<Vec<String>> {
    let dashboard: Value = serde_json::from_slice(&fs::read(monitoring("dashboard.json"))?)?;
    let panels = dashboard["panels"].as_array().context("the dashboard has no panels")?;
    let mut queries = Vec::new();
    for panel in panels.iter().filter(|panel| panel["type"] != "row") {
        for target in panel["targets"].as_array().context("a panel has no queries")? {
            let query = target["expr"].as_str().context("a query has no text")?.to_owned();
            queries.push(VARIABLES.iter().fold(query, |it, (name, value)| it.replace(name, value)));
        }
    }
    Ok(queries)
}

#[test]
fn a_storm_fills_the_dashboard_and_starts_the_alert() -> Result<()> {
    let lab = Lab::start()?;
    let mut prometheus = Prometheus::start(&lab)?;
    // Without an elastic class there is no elastic share to show.
    let settings = class("batch", "from = [\"192.0.2.1\"]\nelastic = true");
    let gate = lab.gate_with_settings(&settings)?;
    prometheus.wait_for("dbweir_attached == 1")?;

    let storm = storm(&lab, &gate)?;
    prometheus.wait_for("ALERTS{alertname=\"DbweirShedding\", gate=\"main\"}")?;
    let queries = dashboard_queries()?;
    assert!(!queries.is_empty());
    for query in &queries {
        prometheus.wait_for(query)?;
    }
    assert!(!storm.remaining().is_zero());
    Ok(())
}

#[test]
fn the_alert_rules_pass_their_tests() -> Result<()> {
    let mut promtool = Command::new("promtool");
    promtool.args(["test", "rules"]).arg(monitoring("alerts.test.yml")).run().map(drop)
}
