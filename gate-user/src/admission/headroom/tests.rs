//! A server with 60 connections, and hosts that use them in the ways that real ones do.

use std::time::Duration;

use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::*;

const LIMIT: u32 = 60;
const FOR_EVER: u64 = u64::MAX / 2;
const HOG: u8 = 1;
const VISITOR: u8 = 2;
const POOL: u8 = 3;
const IMPORTANT: u8 = 4;

/// Its time passes in milliseconds.
struct Server {
    gate: Headroom,
    start: Instant,
    millis: u64,
    /// Each one's cookie, its host, and when it ends.
    connections: Vec<(u64, u8, u64)>,
    cookies: u64,
    on_unix_socket: u32,
    rng: SmallRng,
}

fn address(host: u8) -> IpAddr {
    [192, 0, 2, host].into()
}

impl Server {
    fn new(seed: u64) -> Self {
        let mut server = Self {
            gate: Headroom::default(),
            start: Instant::now(),
            millis: 0,
            connections: Vec::new(),
            cookies: 0,
            on_unix_socket: 0,
            rng: SmallRng::seed_from_u64(seed),
        };
        server.survey();
        server
    }

    fn now(&self) -> Instant {
        self.start + Duration::from_millis(self.millis)
    }

    fn sessions(&self) -> u32 {
        self.connections.len() as u32 + self.on_unix_socket
    }

    fn held_by(&self, host: u8) -> u32 {
        self.connections.iter().filter(|it| it.1 == host).count() as u32
    }

    fn survey(&mut self) {
        let list = || self.connections.iter().map(|it| (it.0, address(it.1))).collect();
        let connections = self.gate.wants_connections().then(list);
        let survey =
            Survey { limit: Some(LIMIT), sessions: self.sessions(), exempt: 0, connections };
        self.gate.survey(survey, self.now());
    }

    /// True if it gets in.
    fn connect(&mut self, host: u8, lasts: u64) -> bool {
        let priority = Priority::try_from(if host == IMPORTANT { 0 } else { 50 }).unwrap();
        let now = self.now();
        if self.gate.room(now) <= Some(0) && self.gate.refuses(address(host), priority, now) {
            return false;
        }
        self.cookies += 1;
        self.gate.dialled(address(host), now);
        self.gate.opened(self.cookies, address(host), priority, now);
        if self.sessions() >= LIMIT {
            self.gate.closed(self.cookies, now);
            return false;
        }
        self.connections.push((self.cookies, host, self.millis + lasts));
        true
    }

    /// How many of them get in.
    fn open(&mut self, host: u8, count: usize) -> usize {
        (0..count).filter(|_| self.connect(host, FOR_EVER)).count()
    }

    fn close_one(&mut self, host: u8) {
        self.connections.iter_mut().find(|it| it.1 == host).unwrap().2 = 0;
        self.run(1, &[]);
    }

    /// Each flow is a host, its connections per second and their mean length. Gives the share of
    /// the last flow's that got in.
    fn run(&mut self, millis: u64, flows: &[(u8, f64, u64)]) -> f64 {
        let (mut offered, mut admitted) = (0.0, 0.0);
        for _ in 0..millis {
            self.millis += 1;
            let (millis, now) = (self.millis, self.now());
            for (cookie, ..) in self.connections.extract_if(.., |it| it.2 <= millis) {
                self.gate.closed(cookie, now);
            }
            if millis % 100 == 0 {
                self.gate.tick(now);
            }
            if millis % 1000 == 0 {
                self.survey();
            }
            for (&(host, per_second, lasts), left) in flows.iter().zip((0..flows.len()).rev()) {
                if self.rng.random_bool(per_second / 1000.0) {
                    let lasts = self.rng.random_range(lasts / 2..lasts + lasts / 2);
                    let got_in = self.connect(host, lasts);
                    offered += f64::from(left == 0);
                    admitted += f64::from(left == 0 && got_in);
                }
            }
        }
        admitted / offered
    }
}

const LEAK: (u8, f64, u64) = (HOG, 40.0, FOR_EVER);
const VISITS: (u8, f64, u64) = (VISITOR, 5.0, 10);

#[test]
fn visitors_get_in_beside_a_leak_which_gets_the_rest() {
    for seed in 0..10 {
        let mut server = Server::new(seed);
        assert!(server.run(120_000, &[LEAK, VISITS]) >= 0.99, "seed {seed}");
        assert!(server.held_by(HOG) >= LIMIT - 2, "seed {seed}");
    }
}

#[test]
fn a_leak_is_refused_while_a_visitor_has_the_last_connection() {
    let mut server = Server::new(1);
    for _ in 0..5 {
        server.connect(VISITOR, 1);
        server.run(1_000, &[]);
    }
    assert_eq!(server.open(HOG, 100), LIMIT as usize - 1);
    assert!(server.connect(VISITOR, 1));
    assert!(server.gate.refuses(address(HOG), Priority::default(), server.now()));
}

#[test]
fn a_busy_visitor_is_not_squeezed_out_lull_by_lull() {
    let (mut server, busy) = (Server::new(1), (VISITOR, 200.0, 50));
    server.run(2_000, &[busy]);
    assert!(server.run(60_000, &[LEAK, busy]) >= 0.95);
}

#[test]
fn sessions_on_a_unix_socket_count() {
    let mut server = Server::new(1);
    server.on_unix_socket = 20;
    server.run(2_000, &[VISITS]);
    assert!(server.run(60_000, &[LEAK, VISITS]) >= 0.99);
}

#[test]
fn one_client_alone_has_every_connection() {
    let mut server = Server::new(1);
    server.run(2_000, &[(HOG, 50.0, 10)]);
    server.run(5_000, &[LEAK]);
    assert_eq!(server.held_by(HOG), LIMIT);
}

#[test]
fn pools_that_just_fit_are_admitted_and_may_renew_their_connections() {
    let mut server = Server::new(1);
    assert_eq!((server.open(POOL, 10), server.open(HOG, 50)), (10, 50));
    server.run(20_000, &[]);
    for host in [POOL, HOG].into_iter().cycle().take(50) {
        server.close_one(host);
        assert_eq!(server.open(host, 1), 1);
        server.run(1_000, &[]);
    }
}

#[test]
fn a_rolling_deploy_that_fits_is_admitted() {
    let mut server = Server::new(1);
    assert_eq!((server.open(POOL, 10), server.open(10, 50)), (10, 50));
    for old in 10..14 {
        for _ in 0..50 {
            server.close_one(old);
            assert_eq!(server.open(old + 1, 1), 1);
        }
    }
}

#[test]
fn a_burst_that_has_passed_keeps_only_the_last_few_and_not_for_long() {
    let mut server = Server::new(1);
    server.run(1_000, &[(VISITOR, 400.0, 100)]);
    server.run(200, &[]);
    assert_eq!(server.open(POOL, LIMIT as usize), (LIMIT - MIN_FEW) as usize);
    server.run(3_000, &[]);
    assert_eq!(server.open(POOL, MIN_FEW as usize), MIN_FEW as usize);
}

#[test]
fn a_pool_does_not_lose_the_connections_that_it_renews_to_a_leak() {
    let mut server = Server::new(1);
    server.open(POOL, 10);
    server.run(20_000, &[LEAK]);
    for _ in 0..20 {
        server.close_one(POOL);
        for _ in 0..4 {
            server.run(250, &[LEAK]);
            server.open(POOL, 10 - server.held_by(POOL) as usize);
        }
    }
    assert!(server.held_by(POOL) >= 9, "{}", server.held_by(POOL));
}

#[test]
fn the_last_connections_go_to_the_more_important_class() {
    let mut server = Server::new(1);
    server.run(2_000, &[(IMPORTANT, 5.0, 10)]);
    server.run(20, &[]);
    assert_eq!(server.open(HOG, 100), 58);
    assert_eq!((server.open(POOL, 1), server.open(IMPORTANT, 2)), (0, 2));

    let mut server = Server::new(1);
    server.run(2_000, &[VISITS]);
    server.run(20, &[]);
    assert_eq!(server.open(IMPORTANT, 100), 60);
}

#[test]
fn a_count_that_is_wrong_refuses_nobody_until_it_is_right() {
    let mut server = Server::new(1);
    server.run(2_000, &[VISITS]);
    (1..=50).for_each(|it| {
        server.gate.opened(u64::MAX - it, address(HOG), Priority::default(), server.now());
    });
    server.run(2_000, &[VISITS]);
    assert_eq!(server.open(HOG, 40), 40);
    server.run(6_000, &[VISITS]);
    assert!(server.run(10_000, &[LEAK, VISITS]) >= 0.99);
    assert_eq!(server.gate.occupancy().unwrap().in_use, server.sessions());
}

#[test]
fn forged_syns_have_nobody_refused_and_fill_no_memory() {
    let mut server = Server::new(1);
    server.run(2_000, &[VISITS]);
    (0..100_000).for_each(|it: u32| server.gate.dialled(it.to_be_bytes().into(), server.now()));
    assert!(server.gate.clients.len() <= MAX_STRANGERS + 1);
    assert_eq!(server.open(POOL, 50), 50);
}
