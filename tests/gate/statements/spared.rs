//! What is never refused, even while its like is.

use anyhow::Result;
use lab::{
    Lab,
    hosts::class,
    wire::postgres::{Request, Target},
};

use super::{
    ENDLESS_WRITE, POOL, QUICK_WRITE, is_refused, jam, refused_session, refusing, running,
};

#[test]
fn only_the_heavy_shape_fails_in_any_form_and_leaves_nothing_behind() -> Result<()> {
    let lab = Lab::start()?;
    let gate = refusing(&lab, "")?;
    let target = lab.local_target();
    let _jam = jam(&lab, &gate, &target, ENDLESS_WRITE)?;
    let mut session = refused_session(&lab, &target)?;

    let bound = "insert into entries /* other words */ select spin($1);";
    for request in [
        Request::Simple(QUICK_WRITE),
        Request::Extended(QUICK_WRITE),
        Request::Prepare { name: "late", sql: bound },
    ] {
        session.send(&[request])?;
        assert!(is_refused(session.reply())?);
    }
    for sql in [
        "SELECT 1",
        "SET work_mem = '8MB'",
        "CREATE TABLE other (entry int)",
        "VACUUM other",
        "INSERT INTO other VALUES (1)",
        "BEGIN; INSERT INTO other SELECT spin(0); COMMIT",
        "SELECT count(*) FROM pg_class",
    ] {
        session.query(sql)?;
    }
    assert_eq!(session.value("SELECT count(*) FROM entries")?, "0");
    assert_eq!(running(&mut session, ENDLESS_WRITE)?, POOL, "a write was cancelled");
    Ok(())
}

#[test]
fn a_class_by_user_application_or_tag_decides_who_is_refused() -> Result<()> {
    let lab = Lab::start()?;
    lab.ask("CREATE ROLE batch LOGIN")?;
    let classes = [
        class("batch", "users = [\"batch\"]\nwait = \"patient\""),
        class("ops", "applications = [\"ops\"]\nwait = \"bypass\""),
        class("paid", "tags = [\"route=/pay\"]\nrefuse = \"connections\""),
    ];
    let gate = refusing(&lab, &classes.concat())?;
    let tagged = |sql: &str| format!("{sql} /*action='x',route='%2Fpay'*/");
    let batch = Target { user: "batch".into(), ..lab.target() };
    // Each of these classes is as greedy as the default one.
    let mut greedy = Vec::new();
    for (target, set_up, sql) in [
        (&batch, "", ENDLESS_WRITE.to_owned()),
        (&lab.target(), "SET application_name = ops", ENDLESS_WRITE.into()),
        (&lab.target(), "", tagged(ENDLESS_WRITE)),
    ] {
        let mut pool = super::sessions(&lab, target, POOL / 2)?;
        pool.iter_mut().try_for_each(|session| session.query(set_up).map(drop))?;
        pool[1..].iter_mut().try_for_each(|session| session.send(&[Request::Simple(&sql)]))?;
        greedy.push(pool);
    }
    let _jam = jam(&lab, &gate, &lab.target(), ENDLESS_WRITE)?;
    let mut session = refused_session(&lab, &lab.target())?;

    greedy[0][0].query(QUICK_WRITE)?;
    session.query(&tagged(QUICK_WRITE))?;
    assert!(is_refused(session.query(QUICK_WRITE))?);
    // A pooler changes the application between one statement and the next.
    session.query("SET application_name = ops")?;
    session.query(QUICK_WRITE)?;
    let status = gate.wait_until("refusals are counted", |status| status.statements.refused > 0)?;
    let refused = ["batch", "ops", "paid", "default"]
        .map(|name| status.class(name).unwrap().statements_refused > 0);
    assert_eq!(refused, [false, false, false, true]);
    Ok(())
}
