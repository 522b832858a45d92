//! Who is at the gate: the heaviest valves, and the holders.

use std::{cmp::Reverse, collections::HashMap, net::IpAddr};

use gate_common::{
    origin::{ClassId, ClientId, Origin},
    record::State,
    slots::Lane,
};

use crate::{
    admission::Gate,
    daemon::state::{GateState, HeavyValve},
    kernel::{clock::Now, task},
    snapshot::{Crowd, GateSnapshot, HolderRow, ValveRow},
};

const ROWS: usize = 16;

/// The grant thread's note of the clients that have had to wait.
#[derive(Default)]
pub struct Clients(HashMap<ClientId, (IpAddr, ClassId)>);

impl Clients {
    pub fn note(&mut self, origin: Origin, address: IpAddr) {
        self.0.insert(origin.client, (address, origin.class));
    }

    /// Also forgets the clients that the queues have forgotten.
    pub fn heaviest<T>(&mut self, gate: &Gate<T>) -> Vec<HeavyValve> {
        let mut valves = HashMap::new();
        for (valve, per_second, waiters) in
            Lane::ALL.iter().flat_map(|&lane| gate.queue(lane).valves())
        {
            let Some(&(address, class)) = self.0.get(&valve.client) else { continue };
            let new =
                HeavyValve { client: valve.client, address, class, per_second: 0.0, waiters: 0 };
            let total = valves.entry(valve.client).or_insert(new);
            (total.per_second, total.waiters) =
                (total.per_second + per_second, total.waiters + waiters);
        }
        self.0.retain(|client, _| valves.contains_key(client));
        let mut valves: Vec<_> = valves.into_values().collect();
        valves.sort_unstable_by(|a, b| b.per_second.total_cmp(&a.per_second));
        valves.truncate(ROWS);
        valves
    }
}

pub fn of(state: &GateState, snapshot: &GateSnapshot) -> Crowd {
    let (classes, now) = (state.classes(), Now::read());
    let valves = state.report.lock().unwrap().valves.clone();
    let valve = |valve: HeavyValve| ValveRow {
        address: valve.address,
        cgroup_id: valve.client.cgroup(),
        class: classes.get(valve.class).name.into(),
        per_second: valve.per_second,
        waiters: valve.waiters,
    };

    let holders = state
        .table
        .entries()
        .filter(|entry| matches!(entry.state(), State::Holding | State::Lapsed));
    let mut holders: Vec<_> =
        holders.map(|entry| (now.since(entry.record.since()), entry)).collect();
    holders.sort_by_key(|&(held, _)| Reverse(held));
    let holders = holders.into_iter().take(ROWS).map(|(held, entry)| HolderRow {
        pid: entry.record.backend().map(|pid| task::own_pid(pid).unwrap_or(pid)),
        lane: format!("{:?}", entry.lane()).to_lowercase(),
        held,
        lapsed: entry.state() == State::Lapsed,
    });

    Crowd {
        valves: valves.into_iter().map(valve).collect(),
        holders: holders.collect(),
        sojourn: snapshot
            .classes
            .iter()
            .map(|class| class.sojourn.totals())
            .fold(Default::default(), |sum, next| sum + next),
        ..Crowd::default()
    }
}
