//! Refuses and cancels statements: for overload, for a throttle, or because their client has gone.

mod keys;

use std::{collections::HashMap, time::Duration};

use gate_common::{
    origin::ClassId,
    shape::Kind,
    statements::{Claims, StatementTable, Ticket},
};

use self::keys::Keys;
use crate::{
    activity::{Cause, Refusals, Target},
    admission::{
        Load,
        share::{self, Observation, Plan, Sharer, Statement},
    },
    daemon::sense::sampler::{Observed, Scene},
    kernel::{table::Mark, task},
    servers::Layout,
};

/// Clients that hang up come in numbers, so the probe stays for this long after the last.
const STAY_FOR_ABANDONED: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Enforcer {
    sharer: Sharer,
    keys: Keys,
    /// Each throttle's count of refusals, by its number.
    throttled: HashMap<u8, Mark>,
    /// Cancels that have been ordered, by PID. Each counts once its backend has taken it.
    orders: HashMap<u32, Refusals>,
    stay: Duration,
    pub wants_probe: bool,
    pub is_shedding: bool,
}

impl Enforcer {
    /// Gives what has been refused and cancelled since the last tick.
    pub fn tick(
        &mut self,
        observed: &[Observed],
        load: &Load,
        layout: &Layout,
        scene: Scene,
    ) -> Vec<Refusals> {
        let (table, classes) = (scene.table, &scene.roster.classes);
        let mut refusals = self.settle_orders(scene);
        let mut usage = Vec::new();
        if scene.is_probing {
            table.beat(scene.now);
            self.keys.list(observed, classes, table);
            usage = self.keys.count(classes, table, &mut refusals);
        }
        refusals.extend(self.count_throttled(scene));

        let mut statements = Vec::from_iter(observed.iter().map(|it| describe(it, table)));
        let plan = if classes.may_refuse_statements() {
            let (runnable, long) = scene.disk.load.map_or_else(
                || scene.roster.runnable(),
                |disk| {
                    let is_reading = |pid| scene.disk.readers.contains(&pid);
                    (share::charge_disk(&mut statements, &mut usage, &disk, is_reading), 0)
                },
            );
            let load = scene.disk.load.unwrap_or(*load);
            self.sharer.tick(&Observation {
                elapsed: load.elapsed,
                cpus: load.cpus,
                used: load.usage() * load.cpus,
                runnable,
                mean_runnable: load.runnable(),
                long,
                statements: &statements,
                usage: &usage,
            })
        } else {
            self.sharer = Sharer::default();
            Plan::default()
        };
        self.keys.limit(&plan.limits, classes, table);

        let mut causes = throttled_surplus(observed, &statements, scene);
        causes.extend(plan.cancels.iter().map(|&pid| (pid, Cause::Overload)));
        self.stay = self.stay.saturating_sub(load.elapsed);
        for (it, statement) in observed.iter().zip(&statements) {
            let is_refusable = classes.refuses_statements(ClassId(it.sample.class));
            if it.is_abandoned && statement.is_cancellable && is_refusable {
                causes.insert(statement.pid, Cause::Abandoned);
                self.stay = STAY_FOR_ABANDONED;
            }
            let Some(ticket) = it.ticket else { continue };
            let heavy = statement.key.is_some_and(|key| plan.limits.contains_key(&key));
            let claims = Claims { heavy, throttles: it.throttles };
            if let Some(backend) = table.backends.get(statement.pid.into())
                && claims != ticket.claims()
            {
                table.adopt(backend, ticket, claims);
            }
            if let Some(cause) = causes.remove(&statement.pid) {
                self.cancel(it, ticket, cause, layout, scene);
            }
        }
        self.is_shedding = !plan.limits.is_empty();
        self.wants_probe =
            plan.wants_probe || !self.stay.is_zero() || !scene.labels.throttles.is_empty();
        refusals
    }

    /// Call this once the probe is detached, when nothing keeps the counts any more.
    pub fn forget(&mut self, table: &StatementTable) {
        self.keys.forget(|_| true, table);
        table.reap(|_, _| true);
    }

    /// A new server is not overloaded because the last one was.
    pub fn start_afresh(&mut self) {
        *self = Self { throttled: std::mem::take(&mut self.throttled), ..Self::default() };
    }

    fn cancel(
        &mut self,
        it: &Observed,
        ticket: Ticket,
        cause: Cause,
        layout: &Layout,
        scene: Scene,
    ) {
        let pid = it.sample.pid;
        let Some(backend) = scene.table.backends.get(pid.into()) else { return };
        backend.order_cancel(ticket);
        // Other servers' orders are taken by the killer.
        if let Layout::Postgres(layout) = layout {
            task::poke(pid, || layout.glance(pid).is_some_and(|glance| glance.born == it.born));
        }
        // It needs a CPU to find out, so it must not yield meanwhile.
        scene.roster.task(pid).inspect(|task| task.set_cancelled(true));
        let (client, shape) = (Some(it.sample.client.clone()), Some(it.sample.shape.clone()));
        let class = it.sample.class;
        self.orders
            .insert(pid, Refusals { client, shape, class, cause, cancelled: true, count: 1 });
    }

    fn settle_orders(&mut self, scene: Scene) -> Vec<Refusals> {
        let taken = self.orders.drain().filter(|&(pid, _)| {
            scene.roster.task(pid).inspect(|task| task.set_cancelled(false));
            // A backend whose client has gone ends with its statement.
            scene.table.backends.get(pid.into()).is_none_or(|backend| backend.withdraw_order())
        });
        taken.map(|(_, refusals)| refusals).collect()
    }

    fn count_throttled(&mut self, scene: Scene) -> Vec<Refusals> {
        let counts = scene.labels.throttles.iter().filter_map(|(number, throttle)| {
            let total = scene.table.throttle(*number).refused.get();
            let count = self.throttled.entry(*number).or_default().advance(total);
            (count > 0).then(|| Refusals {
                client: None,
                shape: match throttle.target {
                    Target::Shape(id) => self.keys.shape(id),
                    _ => None,
                },
                class: 0,
                cause: Cause::Throttle(throttle.target.clone()),
                cancelled: false,
                count,
            })
        });
        counts.collect()
    }
}

fn describe(it: &Observed, table: &StatementTable) -> Statement {
    Statement {
        pid: it.sample.pid,
        key: Keys::key_of(it, table),
        age: it.age,
        cpu: it.cpu_so_far,
        tasks: it.tasks,
        is_abandoned: it.is_abandoned,
        is_cancellable: matches!(it.request.kind, Kind::Read | Kind::Catalog) && !it.has_written,
    }
}

/// The statements that run beyond a throttle's limit, by PID.
fn throttled_surplus(
    observed: &[Observed],
    statements: &[Statement],
    scene: Scene,
) -> HashMap<u32, Cause> {
    let surplus = scene.labels.throttles.iter().flat_map(|(number, throttle)| {
        let all = observed.iter().zip(statements).filter(|(it, _)| it.throttles.contains(number));
        let surplus = share::beyond_throttle(all.map(|(_, it)| it).collect(), throttle.limit);
        surplus.into_iter().map(|it| (it.pid, Cause::Throttle(throttle.target.clone())))
    });
    surplus.collect()
}
