//! Which class a client is counted under.

use anyhow::Result;
use lab::{
    Lab,
    gate::Gate,
    hosts::{Guest, class},
    network::Family,
    wait,
};

use super::{class_metric, psql};

/// Connects once, and checks that the status and the metrics count it under `expected` alone.
fn is_in_class(lab: &mut Lab, gate: &Gate, guest: &mut Guest, expected: &str) -> Result<()> {
    let before = gate.status()?;
    lab.as_guest(guest, psql)?;
    let after = gate.wait_until("the client is counted", |it| it.offered > before.offered)?;
    let pairs = after.classes.iter().zip(&before.classes);
    let growth = pairs.map(|(now, then)| (&*now.name, now.offered - then.offered));
    let counted = growth.filter(|&(_, offered)| offered > 0);
    assert_eq!(Vec::from_iter(counted), [(expected, 1)]);
    let offered = class_metric(gate, "dbweir_offered_total", expected)?;
    assert_eq!(offered, after.class(expected)?.offered);
    Ok(())
}

#[test]
fn the_status_lists_the_classes_and_then_the_default() -> Result<()> {
    let mut lab = Lab::start()?;
    let ops = lab.guest()?.class("ops", "priority = 0\nwait = \"bypass\"");
    let status = lab.gate_with_settings(&ops)?.status()?;
    let classes = status.classes.iter().map(|it| (&*it.name, it.priority, &*it.wait, it.elastic));
    let expected = [("ops", 0, "bypass", false), ("default", 50, "bounded", false)];
    assert_eq!(Vec::from_iter(classes), expected);
    assert_eq!(status.elastic_share, None);
    Ok(())
}

#[test]
fn the_first_class_with_the_address_wins() -> Result<()> {
    let mut lab = Lab::start()?;
    // Their addresses end in 3 to 6, and the networks below run from 4 to 5.
    let mut guests = [lab.guest()?, lab.guest()?, lab.guest()?, lab.guest()?];
    let only = |family| format!("from = [\"{}\"]", guests[1].address(family));
    let classes = [
        class("four", &only(Family::V4)),
        class("six", &only(Family::V6)),
        class("network", r#"from = ["192.0.2.4/31", "2001:db8::4/127"]"#),
        guests[2].class("longer-but-later", ""),
    ];
    let gate = lab.gate_with_settings(&classes.concat())?;
    for (family, exact) in [(Family::V4, "four"), (Family::V6, "six")] {
        lab.use_family(family);
        for (guest, expected) in guests.iter_mut().zip(["default", exact, "network", "default"]) {
            is_in_class(&mut lab, &gate, guest, expected)?;
        }
    }
    Ok(())
}

/// Each client is made by `guest`, and differs from the others in its cgroup.
fn told_apart_by_cgroup(guest: fn(&mut Lab) -> Result<Guest>) -> Result<()> {
    let mut lab = Lab::start()?;
    let [web, reports, late] = ["web", "reports", "late"].map(|name| lab.cgroup().child(name));
    let (web, reports) = (web.make()?, reports.make()?);
    let classes = [web.class("web", ""), reports.class("reports", ""), late.class("late", "")];
    let gate = lab.gate_with_settings(&classes.concat())?;

    let descendant = reports.child("nightly/worker").make()?;
    let stranger = lab.cgroup().child("web-too").make()?;
    let members =
        [(&web, "web"), (&reports, "reports"), (&descendant, "reports"), (&stranger, "default")];
    for (cgroup, expected) in members {
        let mut guest = guest(&mut lab)?.in_cgroup(cgroup);
        for family in [Family::V4, Family::V6] {
            lab.use_family(family);
            is_in_class(&mut lab, &gate, &mut guest, expected)?;
        }
    }

    // The daemon takes a moment to notice a new cgroup.
    let mut latecomer = guest(&mut lab)?.in_cgroup(&late.make()?);
    wait::until("the new cgroup's client is in its class", || {
        lab.as_guest(&mut latecomer, psql)?;
        Ok(gate.status()?.class("late")?.offered > 0)
    })?;
    gate.wait_until_idle()?;
    is_in_class(&mut lab, &gate, &mut latecomer, "late")
}

#[test]
fn local_clients_with_one_address_are_told_apart_by_cgroup() -> Result<()> {
    told_apart_by_cgroup(|lab| lab.local_guest())
}

#[test]
fn clients_in_other_namespaces_are_told_apart_by_cgroup() -> Result<()> {
    told_apart_by_cgroup(Lab::guest)
}

#[test]
fn the_first_class_wins_whether_by_address_or_by_cgroup() -> Result<()> {
    let mut lab = Lab::start()?;
    let outer = lab.cgroup().child("outer");
    let inner = outer.child("inner").make()?;
    let (mut early, mut late) = (lab.guest()?.in_cgroup(&inner), lab.guest()?.in_cgroup(&inner));
    let classes = [
        early.class("early", ""),
        outer.class("outer", ""),
        inner.class("inner", ""),
        late.class("late", ""),
    ];
    let gate = lab.gate_with_settings(&classes.concat())?;
    is_in_class(&mut lab, &gate, &mut early, "early")?;
    is_in_class(&mut lab, &gate, &mut late, "outer")
}
