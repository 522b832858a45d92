//! Priorities, and the four ways to wait.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load, Pool, Summary},
    gate::GateOptions,
};

use super::{FEW, assert_some_refused, class_metric, few_clients};
use crate::support::{
    assert_all_answered, burst, busy_pool, keeps_parking, ms, one_slot_and, pacing, storm,
};

#[test]
fn in_a_storm_the_bounded_are_shed_the_patient_wait_and_bypass_passes() -> Result<()> {
    let mut lab = Lab::start()?;
    let ways = ["bounded", "patient", "bypass"];
    let mut guests = [lab.guest()?, lab.guest()?, lab.guest()?];
    // Less important than the storm, so that only their way of waiting can save them.
    let classes = (guests.iter().zip(ways))
        .map(|(guest, way)| guest.class(way, &format!("priority = 100\nwait = \"{way}\"")));
    let gate = lab.gate_with_settings(&String::from_iter(classes))?;
    let storm = storm(&lab, &gate)?;
    let [bounded, patient, bypass] = guests.each_mut().map(|guest| few_clients(&mut lab, guest));
    gate.wait_until("some are shed", |it| it.class("bounded").is_ok_and(|it| it.shed > 0))?;
    assert_all_answered(&bypass.finish()?.total());
    storm.stop()?;
    assert_some_refused(&bounded.finish()?.total());
    assert_all_answered(&patient.finish()?.total());

    let status = gate.status()?;
    assert!(status.class("patient")?.parked >= FEW);
    let bypass = status.class("bypass")?;
    assert_eq!((bypass.offered, bypass.parked), (FEW, 0));
    Ok(())
}

#[test]
fn the_requests_of_a_bypass_class_are_never_parked() -> Result<()> {
    let mut lab = Lab::start()?;
    let mut ops = lab.guest()?;
    let gate = lab
        .gate_with(&GateOptions { settings: ops.class("ops", "wait = \"bypass\""), ..pacing() })?;
    let own = lab.as_guest(&mut ops, |lab| Pool::looping(lab, 2, lab.cpu_query(ms(5))))?;
    let _others = busy_pool(&lab, &gate)?;
    // Long enough that its connections are no longer newcomers.
    for _ in 0..3 {
        keeps_parking(&gate)?;
    }
    assert!(own.stop()?.count() > 2);
    assert_eq!(gate.status()?.class("ops")?.parked, 0);
    Ok(())
}

#[test]
fn nowait_is_shed_where_others_only_wait() -> Result<()> {
    let mut lab = Lab::start()?;
    let mut hasty = lab.guest()?;
    let gate = lab.gate_with(&one_slot_and(hasty.class("hasty", "wait = \"nowait\"")))?;
    lab.as_guest(&mut hasty, Lab::connect)?.query("SELECT 1")?;

    let _holders = busy_pool(&lab, &gate)?;
    let others = burst(&lab, 2 * FEW, lab.cpu_query(ms(20)));
    gate.wait_until("new connections wait", |status| status.waiting_connections > 0)?;
    let clients = few_clients(&mut lab, &mut hasty).finish()?.total();
    assert_some_refused(&clients);
    assert_all_answered(&others.finish()?.total());
    assert_eq!(gate.status()?.class("hasty")?.shed, clients.refused());
    Ok(())
}

#[test]
fn the_least_important_is_shed_most_and_the_most_important_never() -> Result<()> {
    const SPAN: Duration = Duration::from_secs(4);
    let mut lab = Lab::start()?;
    // The middle class is the heaviest, so that valves alone would pick it.
    let plan = [("top", 0, 8.0), ("middle", 40, 130.0), ("bottom", 90, 80.0)];
    let mut guests = [lab.guest()?, lab.guest()?, lab.guest()?];
    let classes = (guests.iter().zip(plan))
        .map(|(guest, (name, priority, _))| guest.class(name, &format!("priority = {priority}")));
    let gate = lab.gate_with_settings(&String::from_iter(classes))?;
    let loads = Vec::from_iter(guests.iter_mut().zip(plan).map(|(guest, (_, _, per_second))| {
        let load = Load::patient(Arrivals::steady(per_second, SPAN), lab.cpu_query(ms(20)));
        // The most important never has reason to give up.
        let load = Load { patience: (per_second > 10.0).then_some(ms(500)), ..load };
        lab.as_guest(guest, |lab| load.start(&lab.clients, lab.target()))
    }));
    let reports = loads.into_iter().map(|load| load.finish()).collect::<Result<Vec<_>>>()?;

    let status = gate.wait_until_idle()?;
    for (report, (name, ..)) in reports.iter().zip(plan) {
        let (clients, class) = (report.total(), status.class(name)?);
        assert_eq!(class.offered, clients.offered, "{name}");
        // One that gave up may have been refused just then.
        assert!((clients.refused()..=clients.unanswered()).contains(&class.shed), "{name}");
        assert_eq!(class_metric(&gate, "dbweir_shed_total", name)?, class.shed);
    }
    assert!(class_metric(&gate, "dbweir_sojourn_seconds_count", "middle")? > 0);
    assert!(gate.metrics()?.sum("dbweir_valve_depth_count")? > 0.0);
    for gauge in ["dbweir_drop_count", "dbweir_drop_interval_seconds"] {
        assert!(gate.metrics()?.sum(gauge)? > 0.0, "{gauge}");
    }

    assert_all_answered(&reports[0].total());
    // Those who come first or last find room, whatever their class.
    let [middle, bottom] = [1, 2].map(|index| reports[index].summary(SPAN / 4..SPAN * 3 / 4));
    let share = |clients: &Summary| clients.refused() as f64 / clients.offered as f64;
    assert!(share(&bottom) > share(&middle), "{} and {}", share(&bottom), share(&middle));
    Ok(())
}
