//! Redis's connections are gated when they are new, and after that only its slow commands.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load, Pool, Step},
    network::Family,
    process::{Process, Run, Signal},
    services::Kind,
    terminal::Terminal,
    wait,
};
use serde_json::Value;

use crate::support::{assert_all_answered, gate_with_one_slot, ms};

#[test]
fn an_idle_server_refuses_no_silent_connection() -> Result<()> {
    const CLIENTS: usize = 5000;
    const THREADS: usize = 100;
    let lab = Lab::serving(&[Kind::Redis], None)?;
    let gate = lab.gate()?;
    let server = (lab.address.ip(), Kind::Redis.port());
    let open = || (0..CLIENTS / THREADS).map(|_| TcpStream::connect(server)).collect::<Vec<_>>();
    let sockets = lab.network.client.within(|| {
        thread::scope(|scope| {
            let threads = [(); THREADS].map(|()| scope.spawn(open));
            Ok(threads
                .into_iter()
                .flat_map(|it| it.join().unwrap())
                .collect::<Result<Vec<_>, _>>()?)
        })
    })?;
    let status = gate.wait_until_idle()?;
    assert_eq!(status.shed, 0);
    assert!(status.offered >= CLIENTS, "{status:?}");

    for mut socket in sockets {
        let mut answer = [0; 7];
        socket.set_read_timeout(Some(wait::HANG))?;
        socket.write_all(b"PING\r\n")?;
        socket.read_exact(&mut answer)?;
        assert_eq!(&answer, b"+PONG\r\n");
    }
    Ok(())
}

#[test]
fn a_snapshot_is_not_taken_for_the_servers_own_work() -> Result<()> {
    let lab = Lab::serving(&[Kind::Redis], None)?;
    let redis = |words: &[&str]| lab.redis_tool("redis-cli").args(words).run();
    redis(&["EVAL", "for n = 1, 400000 do redis.call('SET', n, n) end", "0"])?;
    let dir = lab.dir().join("redis");
    let gate = lab.gate()?;
    let mut saver = lab.redis_tool("redis-cli");
    let _saver = Process::start(saver.args(["-r", "-1", "-i", "0.002", "BGSAVE"]), lab.dir())?;
    wait::until("snapshots are written", || Ok(dir.join("dump.rdb").exists()))?;
    let load = Load::patient(Arrivals::steady(400.0, ms(2000)), "PING".into());
    assert_all_answered(&load.start(&lab.clients, lab.destination()).finish()?.total());
    gate.wait_until("the thread is seen to be idle", |it| it.cpu_usage < 0.3 && it.shed == 0)?;
    Ok(())
}

#[test]
fn a_fixed_limit_parks_no_command() -> Result<()> {
    let lab = Lab::serving(&[Kind::Redis], None)?;
    // With this limit and this load, PostgreSQL's and MySQL's requests are parked.
    let gate = gate_with_one_slot(&lab)?;
    let pool = Pool::looping(&lab, 16, lab.cpu_query(ms(5)))?;
    thread::sleep(ms(1500));
    assert!(pool.stop()?.count() > 0);
    let status = gate.wait_until_idle()?;
    assert_eq!((status.offered, status.parked_requests, status.fail_open), (16, 0, 0));
    Ok(())
}

const KEYS: &str = "KEYS *secret*";
const GET: &str = "GET secret";

#[test]
fn slow_commands_take_turns_only_beside_others_and_are_named_without_their_keys() -> Result<()> {
    let mut lab = Lab::serving(&[Kind::Redis], None)?;
    lab.fill_redis(200_000)?;
    let (mut guest, gate) = (lab.guest()?, lab.gate()?);
    let slow = lab.as_guest(&mut guest, |lab| Pool::looping(lab, 4, KEYS.into()))?;
    let alone = gate.wait_until("they have long been alone", |status| status.requests >= 40)?;
    assert_eq!(alone.parked_requests, 0);

    let quick = Pool::looping(&lab, 1, GET.into())?;
    gate.wait_until("they take turns", |status| status.parked_requests >= 8)?;
    let cause = wait::until_some("an episode has a cause", || {
        let why: Value = serde_json::from_str(&gate.command("why")?.arg("--json").run()?)?;
        Ok(why["episodes"][0]["suspects"].as_array().filter(|it| it.len() >= 2).cloned())
    })?;
    let address = guest.address(Family::V4).to_string();
    assert!(cause.iter().any(|it| it["statement"] == "KEYS"), "{cause:#?}");
    assert!(cause.iter().any(|it| it["name"] == *address), "{cause:#?}");
    assert!(!gate.command("why")?.run()?.contains("secret"));

    // With no gate, there is one quick command for every four slow ones.
    wait::until("there are many quick commands for each slow one", || {
        let before = gate.status()?;
        let after = gate.wait_until("ten more have waited", |it| {
            it.parked_requests >= before.parked_requests + 10
        })?;
        Ok(after.requests - before.requests > 10 * (after.parked_requests - before.parked_requests))
    })?;
    quick.stop().and(slow.stop())?;
    let status = gate.wait_until_idle()?;
    assert_eq!((status.fail_open, status.breaker), (0, None));
    Ok(())
}

#[test]
fn nothing_is_parked_in_a_pipeline_or_a_transaction() -> Result<()> {
    let lab = Lab::serving(&[Kind::Redis], None)?;
    lab.fill_redis(100_000)?;
    let gate = lab.gate()?;
    let mut benchmark = lab.redis_tool("redis-benchmark");
    benchmark.args(["-c", "1", "-P", "2", "-n", "1000000"]).args(KEYS.split(' '));
    let _pipeline = Process::start(&mut benchmark, lab.dir())?;
    let steps =
        ["WATCH secret", KEYS, KEYS, "MULTI", KEYS, "EXEC"].map(|it| Step::Query(it.into()));
    let transactions = Pool::start(&lab, 1, move |_| steps.to_vec())?;
    let _quick = Pool::looping(&lab, 1, GET.into())?;

    let mut top = Terminal::open(&lab, &gate.command("top")?)?;
    top.wait_until("each is named", |screen| {
        ["(a pipeline)", "KEYS", "EXEC"].iter().all(|name| screen.contains(name))
    })?;
    // A watch may begin just after a WATCH, so only what follows the next one is judged.
    let before = gate.wait_until("they have long run", |status| status.requests >= 60)?;
    let after = gate.wait_until("they go on", |status| status.requests >= before.requests + 40)?;
    assert_eq!(after.parked_requests, before.parked_requests);
    assert!(!top.screen().contents().contains("secret"));
    transactions.abandon()
}

/// To Redis, a second SIGINT means to end at once.
#[test]
fn a_sigint_while_slow_commands_wait_leaves_redis_its_final_save() -> Result<()> {
    let mut lab = Lab::serving(&[Kind::Redis], None)?;
    lab.fill_redis(600_000)?;
    lab.ask("CONFIG SET save '3600 100000000'")?;
    let gate = lab.gate()?;
    let _pools = (Pool::looping(&lab, 4, KEYS.into())?, Pool::looping(&lab, 1, GET.into())?);
    gate.wait_until("they take turns", |it| it.parked_requests >= 8 && it.waiters >= 2)?;
    lab.services[0].process.signal(Signal::SIGINT)?;
    lab.services[0].process.finish()?;
    assert!(lab.dir().join("redis/dump.rdb").exists());
    Ok(())
}
