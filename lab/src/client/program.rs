//! A program on a real driver, which plays one plan of requests after another.
//!
//! They talk in lines, with tabs between fields and all times in seconds:
//!
//! 1. It is sent the pool's size, whether to encrypt, whether to ping, until when clients loop,
//!    and the SQL that warms a connection up.
//! 2. It is sent a line for each client, then an empty one. A client is a time of arrival and its
//!    requests, with a form feed before each. A request is its kind's name, whether it is a
//!    transaction, and its steps: SQL, or a number for a pause.
//! 3. It fills a new pool, says `ready`, and waits for a line.
//! 4. It plays the plan and closes the pool. It says a line for each request, then an empty one:
//!    the kind, when it arrived, when it ended, how long it paused, and any error.

use std::{
    io::{BufRead, BufReader, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Child,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;

use super::{
    Arrivals, Part, Report, RequestKind, Requests, Step,
    report::{Attempt, Outcome},
};
use crate::{Lab, drivers::Driver, wait::HANG};

/// A client that loops goes round so many requests: enough for a rare kind to come up.
const REQUESTS_PER_LOOP: usize = 100;

/// Long enough for a runtime to compile its hot paths.
const WARM_UP: Duration = Duration::from_millis(700);

pub(super) struct Program {
    pub driver: Driver,
    child: Child,
    talk: BufReader<UnixStream>,
}

impl Program {
    pub fn start(lab: &Lab, driver: Driver) -> Result<Self> {
        let mut command = driver.player(lab).with_context(|| format!("{driver:?} has no pool"))?;
        let (ours, theirs) = UnixStream::pair()?;
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
        let child = command.spawn().with_context(|| format!("cannot run {driver:?}"))?;
        // With it goes our copy of their end, so that their exit is seen.
        drop(command);
        let mut program = Self { driver, child, talk: BufReader::new(ours) };
        let kinds = [false, true].map(|it| RequestKind::query("", "SELECT 1").in_transaction(it));
        let requests = Requests::patient(Arrivals::Looping { clients: 4, span: WARM_UP }, kinds);
        let warm_up = Part::pooled(4, requests);
        program.open(lab, &warm_up)?;
        program.go()?;
        program.finish(&warm_up.requests)?;
        Ok(program)
    }

    pub fn open(&mut self, lab: &Lab, part: &Part) -> Result<()> {
        let socket = self.talk.get_mut();
        socket.set_read_timeout(Some(part.requests.arrivals.span() + HANG))?;
        socket.write_all(plan(part, part.encrypts(lab))?.as_bytes())?;
        let said = self.line()?;
        ensure!(said == "ready", "{:?} said: {said}", self.driver);
        Ok(())
    }

    pub fn go(&mut self) -> Result<()> {
        Ok(self.talk.get_mut().write_all(b"\n")?)
    }

    pub fn finish(&mut self, requests: &Requests) -> Result<Report> {
        let mut attempts = Vec::new();
        loop {
            let line = self.line()?;
            if line.is_empty() {
                return Ok(Report { attempts });
            }
            attempts.push(attempt(&line, requests).with_context(|| format!("in: {line}"))?);
        }
    }

    fn line(&mut self) -> Result<String> {
        let line = (&mut self.talk).lines().next();
        let line = line.with_context(|| format!("{:?} has ended", self.driver))?;
        line.with_context(|| format!("{:?} hangs", self.driver))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn plan(part: &Part, tls: bool) -> Result<String> {
    let requests = &part.requests;
    let (until, each) = match requests.arrivals {
        Arrivals::Looping { span, .. } => (span.as_secs_f64(), REQUESTS_PER_LOOP),
        _ => (0.0, 1),
    };
    let mut plan = format!(
        "{}\t{tls}\t{}\t{until}\t{}\n",
        part.connections,
        requests.ping,
        one_line(&part.warm_up)
    );
    let mut rng = Rng::with_seed(requests.seed);
    for arrived in requests.arrivals.schedule() {
        plan += &arrived.as_secs_f64().to_string();
        for _ in 0..each {
            let kind = requests.draw(&mut rng);
            plan += &format!("\x0c{}\t{}", kind.name, kind.transaction);
            for step in (kind.script)(&mut rng) {
                plan += &match step {
                    Step::Query(sql) => format!("\t{}", one_line(&sql)),
                    Step::Pause(span) => format!("\t{}", span.as_secs_f64()),
                    _ => bail!("a driver's steps are plain queries and pauses"),
                };
            }
        }
        plan.push('\n');
    }
    Ok(plan + "\n")
}

fn one_line(sql: &str) -> String {
    sql.replace(char::is_control, " ")
}

fn attempt(line: &str, requests: &Requests) -> Result<Attempt> {
    let [kind, arrived, ended, paused, error] = Vec::from_iter(line.splitn(5, '\t'))[..] else {
        bail!("a field is missing");
    };
    let time = |seconds: &str| anyhow::Ok(Duration::try_from_secs_f64(seconds.parse()?)?);
    let (arrived, paused) = (time(arrived)?, time(paused)?);
    Ok(Attempt {
        kind: requests.kinds.iter().find(|it| it.name == kind).context("no such kind")?.name,
        arrived,
        latency: time(ended)?.saturating_sub(arrived + paused),
        paused,
        outcome: if error.is_empty() { Outcome::Answered } else { Outcome::Failed(error.into()) },
    })
}
