//! How many connections MySQL or MariaDB has, and may have. `SET GLOBAL` can change the limit.

use anyhow::{Context, Result, ensure};

use crate::{
    admission::headroom::Survey,
    kernel::{discover::Server, memory, symbols::Symbols},
    servers::Gauge,
};

const MAX_CONNECTIONS: &str = "max_connections";
/// MySQL's `Connection_handler_manager::connection_count`.
const CONNECTION_COUNT: &str = "_ZN26Connection_handler_manager16connection_countE";
/// MariaDB does not export its count. This points to a structure whose second and third words point
/// to the count and to the limit.
const SCHEDULER: &str = "thread_scheduler";

/// The addresses of the two.
struct Variables {
    pid: u32,
    limit: u64,
    count: u64,
}

pub fn open(server: &Server) -> Result<Box<dyn Gauge>> {
    let pid = server.pid as u32;
    let symbols = Symbols::read(pid, &[MAX_CONNECTIONS, CONNECTION_COUNT, SCHEDULER])?;
    let limit = symbols.get(MAX_CONNECTIONS)?.address;
    let count = symbols.get(CONNECTION_COUNT).map(|symbol| symbol.address).or_else(|_| {
        let scheduler = memory::words(pid, [symbols.get(SCHEDULER)?.address]);
        let [count, its_limit] = scheduler
            .and_then(|[at]| memory::words(pid, [at.wrapping_add(8), at.wrapping_add(16)]))
            .context("the server's memory cannot be read")?;
        ensure!(
            its_limit == limit,
            "the server keeps its count of connections in an unknown place"
        );
        Ok(count)
    })?;
    Ok(Box::new(Variables { pid, limit, count }))
}

impl Gauge for Variables {
    fn read(&mut self) -> Option<Survey> {
        let [limit, sessions] =
            memory::words(self.pid, [self.limit, self.count])?.map(|it| it as u32);
        Some(Survey { limit: Some(limit), sessions, ..Survey::default() })
    }
}
