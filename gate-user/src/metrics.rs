//! A [`Snapshot`] as OpenMetrics text.

use std::fmt;

use gate_common::stats::Histogram;
use procfs::process::Process;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use crate::{
    admission::{Harm, Mode, episodes::Unhelped},
    snapshot::{ClassSnapshot, Depths, Distribution, GateSnapshot, Snapshot},
};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn render(snapshot: Snapshot) -> String {
    let (mut registry, mut output) = (Registry::default(), String::new());
    registry.register_collector(Box::new(snapshot));
    if let Ok(stat) = Process::myself().and_then(|process| process.stat()) {
        let cpu = (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64;
        registry.register(
            "process_cpu_seconds",
            "The daemon's own CPU time",
            ConstCounter::new(cpu),
        );
        let memory = ConstGauge::new((stat.rss * procfs::page_size()) as i64);
        registry.register("process_resident_memory_bytes", "The daemon's own memory", memory);
    }
    text::encode(&mut output, &registry).expect("writing to a string cannot fail");
    output
}

enum Value<'s> {
    Gauge(f64),
    Counter(u64),
    Histogram(&'s Distribution),
    Depths(&'s Depths),
}

/// A value, and its label beside `gate`, if it has one.
type Series<'s> = (Option<(&'static str, &'s str)>, Value<'s>);

struct Metric {
    name: &'static str,
    help: &'static str,
    series: fn(&GateSnapshot) -> Vec<Series<'_>>,
}

fn gauge<'s>(value: impl Into<f64>) -> Vec<Series<'s>> {
    vec![(None, Value::Gauge(value.into()))]
}

fn counter<'s>(value: u64) -> Vec<Series<'s>> {
    vec![(None, Value::Counter(value))]
}

fn histogram(value: &Distribution) -> Vec<Series<'_>> {
    vec![(None, Value::Histogram(value))]
}

fn by_class(gate: &GateSnapshot, value: fn(&ClassSnapshot) -> Value) -> Vec<Series<'_>> {
    gate.classes.iter().map(|class| (Some(("class", class.name.as_str())), value(class))).collect()
}

const fn metric(
    name: &'static str,
    help: &'static str,
    series: fn(&GateSnapshot) -> Vec<Series<'_>>,
) -> Metric {
    Metric { name, help, series }
}

const METRICS: &[Metric] = &[
    metric("attached", "Whether the gate is attached to its database", |gate| gauge(gate.attached)),
    metric("observing", "Whether the gate only observes", |gate| gauge(gate.mode == Mode::Observe)),
    metric("limit", "How many may hold a slot in each lane", |gate| gauge(gate.limit)),
    metric("holders", "Connections that hold a slot", |gate| gauge(gate.holders)),
    metric("waiters", "New connections and requests that wait for a slot", |gate| {
        gauge(gate.waiters)
    }),
    metric("overloaded", "Whether the gate is shedding new connections", |gate| {
        gauge(gate.overloaded)
    }),
    metric("parking_requests", "Whether requests wait for a slot", |gate| {
        gauge(gate.parking_requests)
    }),
    metric("yielding", "Tasks whose CPU weights are lowered", |gate| gauge(gate.yielding as f64)),
    metric("shedding_statements", "Whether statements are refused for overload", |gate| {
        gauge(gate.statements.shedding)
    }),
    metric("statement_probe", "Whether the probe on statements is attached", |gate| {
        gauge(gate.statements.probing)
    }),
    metric("statements_refused", "Statements that were refused for overload", |gate| {
        by_class(gate, |class| Value::Counter(class.statements_refused))
    }),
    metric("statements_throttled", "Statements that a throttle refused", |gate| {
        counter(gate.statements.throttled)
    }),
    metric("statements_cancelled", "Statements that the gate cancelled while they ran", |gate| {
        let reasons = ["overload", "throttle", "client_gone"].into_iter();
        let counts = reasons.zip(gate.statements.cancelled_by_reason);
        counts.map(|(reason, count)| (Some(("reason", reason)), Value::Counter(count))).collect()
    }),
    metric("breaker_open", "Whether parking has stopped because it did harm", |gate| {
        let open = |harm| Value::Gauge((gate.detail.breaker == Some(harm)).into());
        Harm::ALL.into_iter().map(|harm| (Some(("reason", harm.label())), open(harm))).collect()
    }),
    metric("saturated", "Whether the database is overloaded", |gate| gauge(gate.health.saturated)),
    metric("unhelped", "Whether the database is saturated and the gate is not helping", |gate| {
        let holds = |reason| Value::Gauge((gate.health.unhelped == Some(reason)).into());
        Unhelped::ALL.into_iter().map(|it| (Some(("reason", it.label())), holds(it))).collect()
    }),
    metric("episodes", "Spells of overload", |gate| counter(gate.health.episodes)),
    metric("cpu_usage", "The share of its CPUs that the database used", |gate| {
        gauge(gate.health.cpu_usage)
    }),
    metric(
        "heaviest_cpu_share",
        "The greatest share of the CPUs that one shape or client had",
        |gate| {
            let shares = gate.health.heaviest.iter();
            shares
                .map(|(kind, &share)| (Some(("kind", kind.label())), Value::Gauge(share)))
                .collect()
        },
    ),
    metric("throttles", "The operator's throttles that stand", |gate| {
        gauge(gate.throttles.len() as u32)
    }),
    metric("offered", "New connections", |gate| {
        by_class(gate, |class| Value::Counter(class.offered))
    }),
    metric("shed", "New connections that were refused", |gate| {
        by_class(gate, |class| Value::Counter(class.shed))
    }),
    metric(
        "would_wait",
        "New connections and requests that found no slot while observing",
        |gate| by_class(gate, |class| Value::Counter(class.would_wait)),
    ),
    metric("at_risk", "New connections that might have been refused while observing", |gate| {
        by_class(gate, |class| Value::Counter(class.at_risk))
    }),
    metric("connection_limit", "The connections that the server allows ordinary users", |gate| {
        gate.connections.limit.map(gauge).unwrap_or_default()
    }),
    metric("connections", "Those of them that are in use", |gate| {
        gate.connections.in_use.map(gauge).unwrap_or_default()
    }),
    metric(
        "shed_for_headroom",
        "Refusals that kept the last connections for other clients",
        |gate| counter(gate.connections.refused),
    ),
    metric("shed_by_reset", "Refusals that were a reset, with no message", |gate| {
        counter(gate.shed_by_reset)
    }),
    metric("requests", "Requests on open connections", |gate| counter(gate.requests)),
    metric(
        "unreadable_requests",
        "Requests on connections whose replies the gate cannot read",
        |gate| counter(gate.unreadable_requests),
    ),
    metric("parked", "New connections and requests that had to wait", |gate| {
        let kinds = [("connection", gate.parked_connections), ("request", gate.parked_requests)];
        kinds
            .into_iter()
            .map(|(kind, count)| (Some(("kind", kind)), Value::Counter(count)))
            .collect()
    }),
    metric("cancels_forwarded", "Cancel requests that were shed, and passed on", |gate| {
        counter(gate.cancels_forwarded)
    }),
    metric("lapses", "Holders that stopped counting before they were done", |gate| {
        counter(gate.lapses)
    }),
    metric("fail_open", "Times that the gate let in what should have waited", |gate| {
        let reasons = gate.fail_open_by_reason.iter();
        reasons
            .map(|(reason, count)| (Some(("reason", reason.as_str())), Value::Counter(*count)))
            .collect()
    }),
    metric("cpus", "The CPUs that the database may use", |gate| gauge(gate.cpus)),
    metric("stretch", "How many times longer work takes for waiting on the CPUs", |gate| {
        gauge(gate.stretch)
    }),
    metric("disk_queue", "Statements that wait for the disk", |gate| gauge(gate.health.disk.queue)),
    metric("disk_depth", "How many of them keep the disk busy", |gate| {
        gauge(gate.health.disk.depth)
    }),
    metric("drop_count", "CoDel's count", |gate| gauge(gate.detail.drop_count)),
    metric("drop_interval_seconds", "CoDel's time between drops", |gate| {
        gauge(gate.detail.drop_interval.as_secs_f64())
    }),
    metric("sojourn_seconds", "How long waiters waited to be let in", |gate| {
        by_class(gate, |class| Value::Histogram(&class.sojourn))
    }),
    metric("valve_depth", "How many were already waiting in a new waiter's valve", |gate| {
        vec![(None, Value::Depths(&gate.detail.valve_depth))]
    }),
    metric("valve_overflows", "Waiters that shared a valve, because there were too many", |gate| {
        counter(gate.valve_overflows)
    }),
    metric("elastic_share", "The share of the CPUs that elastic work may have", |gate| {
        gate.elastic_share.map(gauge).unwrap_or_default()
    }),
    metric("hold_seconds", "How long holders held their slots", |gate| {
        histogram(&gate.detail.hold)
    }),
    metric("sched_latency_seconds", "How long the database's tasks waited for a CPU", |gate| {
        histogram(&gate.detail.sched_latency)
    }),
    metric(
        "accept_sojourn_seconds",
        "How long established connections waited to be accepted",
        |gate| histogram(&gate.detail.accept_sojourn),
    ),
];

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for metric in METRICS {
            let series = self.gates.iter().flat_map(|gate| {
                (metric.series)(gate).into_iter().map(move |series| (gate, series))
            });
            let mut series = series.peekable();
            let Some((_, (_, first))) = series.peek() else { continue };
            let name = format!("dbweir_{}", metric.name);
            let mut family =
                encoder.encode_descriptor(&name, metric.help, None, first.metric_type())?;
            for (gate, (label, value)) in series {
                let labels = [("gate", gate.name.as_str())].into_iter().chain(label);
                let labels: Vec<_> = labels.map(|(key, value)| (key, escape(value))).collect();
                value.encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}

/// The encoder writes label values as they are.
fn escape(value: &str) -> String {
    value.replace('\\', "\\\\").replace('"', "\\\"")
}

impl Value<'_> {
    fn metric_type(&self) -> MetricType {
        match self {
            Self::Gauge(_) => MetricType::Gauge,
            Self::Counter(_) => MetricType::Counter,
            Self::Histogram(_) | Self::Depths(_) => MetricType::Histogram,
        }
    }

    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        match self {
            Self::Gauge(value) if value.fract() == 0.0 => encoder.encode_gauge(&(*value as i64)),
            Self::Gauge(value) => encoder.encode_gauge(value),
            Self::Counter(value) => encoder.encode_counter::<NoLabelSet, _, u64>(value, None),
            Self::Histogram(Distribution { counts, sum }) => {
                encode_histogram(encoder, counts, sum.as_secs_f64(), |at| {
                    Histogram::bound(at).duration().as_secs_f64()
                })
            }
            Self::Depths(Depths { counts, sum }) => {
                encode_histogram(encoder, counts, *sum as f64, |at| f64::from((1 << at) - 1))
            }
        }
    }
}

fn encode_histogram(
    mut encoder: MetricEncoder,
    counts: &[u64],
    sum: f64,
    bound: fn(usize) -> f64,
) -> fmt::Result {
    // The encoder writes `f64::MAX` as `+Inf`.
    let bounds = (0..counts.len() - 1).map(bound).chain([f64::MAX]);
    let buckets: Vec<_> = bounds.zip(counts.iter().copied()).collect();
    encoder.encode_histogram::<NoLabelSet>(sum, counts.iter().sum(), &buckets, None)
}
