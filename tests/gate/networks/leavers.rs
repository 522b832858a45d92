//! Clients that leave while their request is parked, or holds a slot.

use std::io::{self, Write};

use anyhow::Result;
use lab::{
    Lab,
    client::{Session, dialling::Dialling},
    gate::Gate,
    network::Hook,
    wait,
    wire::postgres::Request,
};

use super::doomed_login;
use crate::{
    line::Line,
    support::{gate_with_one_slot, ms},
};

const INSERT: &str = "INSERT INTO marks DEFAULT VALUES";

#[derive(Clone, Copy)]
enum Exit {
    Reset,
    HalfClose,
    /// Nothing more comes from the client, not even an acknowledgement.
    Vanish,
}

/// What is known of a session, for when it can no longer be asked.
struct Leaver {
    port: String,
    backend: String,
}

impl Leaver {
    fn of(session: &mut Session) -> Result<Self> {
        session.query("CREATE TABLE IF NOT EXISTS marks (); TRUNCATE marks")?;
        let port = session.value("SELECT inet_client_port()")?;
        Ok(Self { port, backend: session.value("SELECT pg_backend_pid()")? })
    }

    fn leave(&self, lab: &Lab, mut session: Session, exit: Exit) -> Result<()> {
        match exit {
            Exit::Reset => session.reset(),
            Exit::HalfClose => {
                session.stop_sending()?;
                session.reply().map(drop)
            }
            Exit::Vanish => {
                let rule = format!("iifname eth0 tcp sport {} drop", self.port);
                lab.network.server.add_rule(Hook::Arrival, &rule)
            }
        }
    }

    /// How often the insert ran, once the backend has gone or is done with it.
    fn runs(&self, lab: &Lab) -> Result<String> {
        let mut observer = lab.connect()?;
        let busy = format!(
            "SELECT 1 FROM pg_stat_activity
             WHERE pid = {} AND NOT (state = 'idle' AND query LIKE 'INSERT%')",
            self.backend
        );
        wait::until("the backend is done", || Ok(observer.query(&busy)?.is_empty()))?;
        observer.value("SELECT count(*) FROM marks")
    }
}

fn runs_of_a_parked_request(exit: Exit) -> Result<String> {
    let lab = Lab::start()?;
    let (mut line, mut session) = Line::new(&lab)?;
    let leaver = Leaver::of(&mut session)?;
    line.park(&mut session, &[Request::Simple(INSERT)])?;
    leaver.leave(&lab, session, exit)?;
    line.finish()?;
    leaver.runs(&lab)
}

#[test]
fn a_reset_discards_the_parked_request() -> Result<()> {
    assert_eq!(runs_of_a_parked_request(Exit::Reset)?, "0");
    Ok(())
}

#[test]
fn a_fin_lets_the_parked_request_run_once() -> Result<()> {
    assert_eq!(runs_of_a_parked_request(Exit::HalfClose)?, "1");
    Ok(())
}

#[test]
fn the_parked_request_of_a_client_that_vanishes_runs_once() -> Result<()> {
    assert_eq!(runs_of_a_parked_request(Exit::Vanish)?, "1");
    Ok(())
}

fn ended_holds(gate: &Gate) -> Result<f64> {
    gate.wait_until_idle()?;
    gate.metrics()?.sum("dbweir_hold_seconds_count")
}

#[test]
fn a_holder_gives_its_slot_back_however_it_leaves() -> Result<()> {
    let lab = Lab::start()?;
    let gate = gate_with_one_slot(&lab)?;
    for exit in [Exit::Reset, Exit::HalfClose, Exit::Vanish] {
        let mut session = lab.connect()?;
        let leaver = Leaver::of(&mut session)?;
        for _ in 0..3 {
            session.query(&lab.cpu_query(ms(10)))?;
        }
        let before = ended_holds(&gate)?;
        session.send(&[Request::Simple(&format!("{INSERT}; {}", lab.cpu_query(ms(100))))])?;
        leaver.leave(&lab, session, exit)?;
        wait::until("its hold has ended", || Ok(ended_holds(&gate)? > before))?;
        assert_eq!(leaver.runs(&lab)?, "1");
    }
    assert_eq!(gate.wait_until_idle()?.fail_open, 0);
    Ok(())
}

/// A parked request is not acknowledged, so the wait counts against `tcp_user_timeout`.
#[test]
fn a_user_timeout_shorter_than_the_wait_ends_the_connection() -> Result<()> {
    let lab = Lab::start()?;
    lab.clients.dial(Dialling::UserTimeout(ms(100)))?;
    let mut session = lab.connect()?;
    lab.clients.dial(Dialling::Plain)?;
    let (mut line, _) = Line::new(&lab)?;
    line.park(&mut session, &[Request::Simple("SELECT 1")])?;
    let error = session.reply().expect_err("the client waited").downcast::<io::Error>()?;
    assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    line.finish()
}

/// Such as the goodbye of TLS after a failed login. No close would follow, to free their slot.
#[test]
fn bytes_after_the_servers_close_take_no_slot() -> Result<()> {
    let lab = Lab::start()?;
    let (server, gate) = (&lab.network.server, gate_with_one_slot(&lab)?);
    // Until its FIN is acknowledged, the server keeps the whole socket.
    lab.network.client.add_rule(Hook::Input, "tcp flags fin drop")?;
    let mut stream = doomed_login(&lab)?;
    wait::until("the server has closed", || {
        Ok(!server.run("ss --tcp --numeric --no-header state fin-wait-1")?.is_empty())
    })?;
    let before = ended_holds(&gate)?;
    stream.write_all(b"goodbye")?;
    wait::until("the bytes arrive", || Ok(server.counter("TcpExtTCPAbortOnData")? > 0))?;
    assert_eq!(ended_holds(&gate)?, before);
    Ok(())
}
