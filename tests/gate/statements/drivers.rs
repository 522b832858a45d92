//! What real drivers make of a refused statement. `docs/clients.md` rests on this.

use anyhow::Result;
use lab::{
    Lab,
    client::{Application, Arrivals, Client, Part, RequestKind, Requests},
    drivers::Driver,
    wait,
    wire::tls::Version,
};

use super::{POOL, refusing};
use crate::support::ms;

#[test]
fn each_shows_a_cancel_and_stores_nothing_of_it() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let _gate = refusing(&lab, "")?;
    for driver in [Driver::Psycopg, Driver::Asyncpg, Driver::Jdbc, Driver::NodePostgres] {
        let (number, work) = (driver as u8, lab.cpu_query(ms(20)));
        let write = format!("INSERT INTO entries SELECT {number} FROM ({work}) AS work");
        let kinds = [false, true].map(|it| RequestKind::query("write", &write).in_transaction(it));
        let arrivals = Arrivals::Looping { clients: POOL, span: ms(1500) };
        let part = Part::pooled(POOL, Requests::patient(arrivals, kinds));
        let part = [part.through(Client::Driver(driver))];
        let (application, mut answered) = (Application::default(), 0);
        let clients = wait::until_some("some are refused", || {
            let clients = application.run(&lab, &part)?[0].total();
            answered += clients.answered;
            Ok(Some(clients).filter(|clients| clients.failed() > 0))
        })?;
        eprintln!("{driver:?}: {} answered, {:?}", clients.answered, clients.errors);
        assert!(
            clients.errors.keys().all(|it| it.contains("canceling statement due to user request"))
        );
        let stored = format!("SELECT count(*) FROM entries WHERE entry = {number}");
        assert_eq!(lab.ask(&stored)?, [answered.to_string()]);
    }
    Ok(())
}
