//! Seconds of made-up traffic, sampled as noisily as the real thing is.

use std::{net::IpAddr, sync::Arc, time::Duration};

use gate_common::shape::ShapeId;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::*;
use crate::activity::{Activity, Client, Sample, Shape, State};

const TICKS: u32 = 10;
const SEEDS: u64 = 40;

/// One application's use of one shape.
#[derive(Clone, Copy)]
struct Flow {
    application: &'static str,
    host: u8,
    shape: u32,
    /// The CPUs that it asks for.
    demand: f64,
    connections: f64,
}

const fn flow(application: &'static str, host: u8, shape: u32, demand: f64) -> Flow {
    Flow { application, host, shape, demand, connections: 0.0 }
}

/// Half of the one CPU. Shape 3 is nearly free, until its plan flips.
const USUAL: [Flow; 4] = [
    flow("web", 1, 1, 0.3),
    flow("web", 1, 2, 0.1),
    flow("web", 1, 3, 0.005),
    flow("jobs", 2, 2, 0.1),
];

fn address(host: u8) -> IpAddr {
    [192, 0, 2, host].into()
}

struct World {
    episodes: Episodes,
    levers: Levers,
    rng: SmallRng,
    ended: Vec<Episode>,
}

impl World {
    fn new(seed: u64) -> Self {
        let levers = Levers { can_refuse_statements: true, ..Levers::default() };
        Self {
            episodes: Episodes::default(),
            levers,
            rng: SmallRng::seed_from_u64(seed),
            ended: vec![],
        }
    }

    fn calm(seed: u64) -> Self {
        let mut world = Self::new(seed);
        world.run(60, &[]);
        world
    }

    /// The CPU is shared by demand, and each tick sees a few of the statements.
    fn run(&mut self, seconds: u32, more: &[Flow]) {
        let flows = [&USUAL, more].concat();
        let demand: f64 = flows.iter().map(|flow| flow.demand).sum();
        let (cpu_usage, stretch) = if demand > 1.0 { (1.0, 48.0) } else { (demand, 1.5) };
        for _ in 0..seconds {
            let mut sightings = Sightings::default();
            for _ in 0..TICKS {
                let seen = stretch as u32;
                let cpu = Duration::from_secs_f64(cpu_usage) / (TICKS * seen);
                let samples = (0..seen).map(|_| sample(self.draw(&flows, demand), cpu)).collect();
                sightings.record(&Activity { samples, ..Activity::default() });
            }
            let mut tally = sightings.tally(1.0, None);
            for &Flow { host, connections, .. } in &flows {
                tally.add_address(address(host), Usage { connections, ..Usage::default() });
            }
            let (levers, storm) = (self.levers, tally.total_rate().connections > 100.0);
            let moment = Moment {
                cpus: 1.0,
                cpu_usage,
                stretch,
                levers,
                storm,
                tally,
                ..Default::default()
            };
            self.ended.extend(self.episodes.record(&moment));
        }
    }

    fn draw(&mut self, flows: &[Flow], demand: f64) -> Flow {
        let mut left = self.rng.random_range(0.0..demand);
        let drawn = flows.iter().find(|flow| {
            left -= flow.demand;
            left < 0.0
        });
        *drawn.unwrap_or(&flows[0])
    }

    fn cause(&self) -> (String, Measure) {
        let first = self.episodes.present().unwrap().suspects.remove(0);
        (first.who.name(), first.measure)
    }
}

fn sample(flow: Flow, cpu: Duration) -> Sample {
    let client = Client {
        user: "app".into(),
        database: "shop".into(),
        application: flow.application.into(),
        address: Some(address(flow.host)),
    };
    let shape = Shape { id: ShapeId(flow.shape), text: "select ?".into() };
    Sample { pid: 1, client: Arc::new(client), shape, class: 0, state: State::Running, cpu }
}

#[track_caller]
fn assert_blames(more: &[Flow], name: &str, measure: Measure) {
    for seed in 0..SEEDS {
        let mut world = World::calm(seed);
        world.run(3, more);
        assert_eq!(world.cause(), (name.into(), measure), "seed {seed}");
    }
}

#[test]
fn a_plan_flip_is_blamed_on_its_shape() {
    assert_blames(&[flow("web", 1, 3, 5.0)], "00000003", Measure::CpuShare);
}

#[test]
fn a_flood_is_blamed_on_its_application() {
    for flood in [
        &[flow("crawler", 1, 1, 5.0)][..],
        &[flow("crawler", 3, 9, 5.0)],
        &[flow("crawler", 1, 1, 2.0), flow("crawler", 1, 2, 2.0), flow("crawler", 2, 9, 2.0)],
    ] {
        assert_blames(flood, "crawler", Measure::CpuShare);
    }
    assert_blames(&[flow("jobs", 1, 1, 3.0), flow("jobs", 2, 2, 3.0)], "jobs", Measure::CpuShare);
}

#[test]
fn a_storm_is_blamed_on_its_address() {
    let storm = Flow { connections: 300.0, ..flow("web", 7, 1, 3.0) };
    assert_blames(&[storm], "192.0.2.7", Measure::ConnectionsPerSecond);
}

#[test]
fn the_heaviest_is_not_blamed_for_being_as_heavy_as_ever() {
    let mut world = World::new(1);
    let steady = Flow { connections: 50.0, ..flow("batch", 4, 8, 0.45) };
    world.run(60, &[steady]);
    world.run(5, &[steady, flow("web", 1, 3, 0.4)]);
    assert_eq!(world.cause().0, "00000003");
    let suspects = world.episodes.present().unwrap().suspects;
    assert!(suspects.iter().all(|it| it.who.name() != "batch"), "{suspects:?}");
}

#[test]
fn with_no_past_the_narrowest_of_the_heaviest_is_blamed() {
    let mut world = World::new(1);
    world.run(3, &[flow("web", 1, 3, 5.0)]);
    assert_eq!(world.cause().0, "00000003");
    assert_eq!(world.episodes.present().unwrap().suspects[0].rise.before, None);
}

#[test]
fn a_burst_is_no_episode_and_waves_are_one() {
    let (mut world, flip) = (World::calm(1), [flow("web", 1, 3, 5.0)]);
    for (overload, calm) in [(1, 1), (1, 10), (4, 3), (2, 4)] {
        assert_eq!(world.ended, []);
        world.run(overload, &flip);
        world.run(calm, &[]);
    }
    assert!(world.episodes.present().is_some() && !world.episodes.is_saturated());
    world.run(1, &[]);
    assert!(matches!(world.ended[..], [Episode { seconds: 9.0, ongoing: false, .. }]));
    assert_eq!(world.episodes.present(), None);
}

#[test]
fn a_long_overload_does_not_become_the_past() {
    let (mut world, flip) = (World::calm(1), [flow("web", 1, 3, 5.0)]);
    world.run(300, &flip);
    world.run(10, &[]);
    world.run(3, &flip);
    assert!(world.episodes.present().unwrap().suspects[0].rise.before.unwrap() < 0.02);
}

#[test]
fn endless_shapes_are_forgotten_and_the_heavy_one_is_not() {
    let mut all = Tally::default();
    for second in 0..20 {
        let light = (1..=1000)
            .map(|at| sample(flow("web", 1, 1000 * second + at, 0.0), Duration::from_micros(10)));
        let samples =
            light.chain([sample(flow("web", 1, 0, 0.0), Duration::from_millis(50))]).collect();
        let mut sightings = Sightings::default();
        sightings.record(&Activity { samples, ..Activity::default() });
        all.add(&sightings.tally(1.0, None));
    }
    let shapes = all.ranked(Kind::Shape);
    assert!(shapes.len() <= 4096 && shapes[0].0 == &Target::Shape(ShapeId(0)));
    assert!((all.rate(&Target::User("app".into())).cpu - 0.06).abs() < 1e-9);
}

#[test]
fn a_gate_that_is_not_helping_says_why() {
    use Unhelped::*;
    let usual = Levers { can_refuse_statements: true, ..Levers::default() };
    for (resource, queue, levers, expected) in [
        (Resource::Cpus, 47.0, usual, Some(MayNotRefuseStatements)),
        (Resource::Cpus, 47.0, Levers { shedding: true, ..usual }, Some(MayNotRefuseStatements)),
        (Resource::Cpus, 3.0, Levers { shedding: true, ..usual }, None),
        (Resource::Cpus, 2.0, Levers { throttling: true, ..usual }, None),
        (Resource::Cpus, 9.0, Levers { throttling: true, ..usual }, Some(MayNotRefuseStatements)),
        (Resource::Cpus, 3.0, Levers { observing: true, ..usual }, Some(Observing)),
        (Resource::Cpus, 3.0, Levers { breaker_open: true, ..usual }, Some(BreakerOpen)),
        (
            Resource::Cpus,
            3.0,
            Levers { may_refuse_statements: true, ..usual },
            Some(ExemptStatements),
        ),
        (Resource::Cpus, 3.0, Levers::default(), Some(CannotRefuseStatements)),
        (Resource::SharedCpus, 3.0, usual, Some(OtherPrograms)),
    ] {
        assert_eq!(Unhelped::judge(resource, queue, levers), expected, "{levers:?}");
    }
}

#[test]
fn the_forecast_is_the_same_from_run_to_run() {
    for seed in 0..SEEDS {
        let mut world = World::calm(seed);
        assert!(world.episodes.forecast().is_none());
        world.levers.observing = true;
        let quiet = Flow { connections: 5.0, ..flow("web", 1, 1, 0.0) };
        world.run(6, &[quiet, Flow { connections: 300.0, ..flow("crawler", 7, 1, 3.0) }]);
        let clients = world.episodes.forecast().unwrap().clients;
        let of = |name: &str| clients.iter().find(|it| it.who.name() == name).unwrap();
        assert!(of("crawler").statements_at_risk && !of("web").statements_at_risk);
        assert!(of("192.0.2.7").connections_at_risk && !of("192.0.2.1").connections_at_risk);
        assert_eq!(of("192.0.2.7").connections, 1800);
    }
}

#[test]
fn a_long_statement_keeps_both_ends() {
    assert_eq!(shorten("select é, b, c from t", 11), "selec…rom t");
    assert_eq!(shorten("select é", 8), "select é");
}
