//! The disk as a signal: whether statements queue for it, and how many it takes to keep it busy.
//!
//! By Little's law, that depth is the reads that it completes in the time that one takes when none
//! queue. A disk of depth 4 is then to the other laws what four CPUs would be.
//!
//! A commit is no queue: one backend waits for the `fsync`, and the rest of its group for a lock.

use std::time::Duration;

use super::Load;

/// A read may take this many times what it takes alone, before it counts as having queued.
const SLACK: f64 = 2.0;
/// In seconds, the bounds of that. No disk is called full while it answers within the first, and
/// the second, two seeks of a spinning one, stands in until reads have been seen alone.
const MIN_LATENCY: f64 = 0.002;
const MAX_LATENCY: f64 = 0.020;
/// Reads count as alone while fewer tasks than this wait for the disk. It takes so many of them to
/// know their time, and as many as the last are remembered.
const SHALLOW: f64 = 1.5;
const MIN_READS: f64 = 20.0;
const MAX_READS: f64 = 2000.0;
/// So that one long scan or one `fsync` after another never fills it.
const MIN_DEPTH: f64 = 2.0;
/// With a queue of this many times its depth, the disk does all that it can.
const DEEP: f64 = 4.0;
/// The weight of one tick in the rate, and what a tick leaves of its peak.
const SMOOTHING: f64 = 0.3;
const PEAK_FADE: f64 = 0.995;
/// A disk that is kept at its depth and does less than this part of its peak is deeper than it
/// seemed. The estimate then grows by this factor a tick, and otherwise shrinks back.
const NEAR_PEAK: f64 = 0.8;
const WIDENING: f64 = 1.1;
const NARROWING: f64 = 0.995;
/// The depth follows its estimate only in steps of this factor, since each restarts the limit's law.
const MIN_STEP: f64 = 1.3;
/// A full disk stays the bottleneck through this many ticks in which it is not full.
const LINGER_TICKS: u32 = 5;
/// New connections are held up by the disk if this part of those at work wait for it. The rest may
/// be logging in.
const HELD_UP: f64 = 0.25;

/// Waits for the disk during one tick.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskWaits {
    /// Those that ended, of any of the database's tasks, and their time in all.
    pub count: u64,
    pub time: Duration,
    /// The mean number of clients' statements that waited.
    pub queue: f64,
}

#[derive(Debug)]
pub struct Disk {
    /// Reads that were alone, and their seconds.
    alone: (f64, f64),
    /// Per second.
    rate: f64,
    peak: f64,
    widening: f64,
    depth: f64,
    ticks_left: u32,
    /// New connections that lately waited for it, and all that were at work.
    newcomers: (f64, f64),
}

impl Default for Disk {
    fn default() -> Self {
        let (alone, rate, peak, ticks_left, newcomers) = Default::default();
        Self { alone, rate, peak, widening: 1.0, depth: MIN_DEPTH, ticks_left, newcomers }
    }
}

impl Disk {
    pub fn depth(&self) -> f64 {
        self.depth
    }

    /// The load on the disk, if that is full, and fuller than the CPUs.
    pub fn review(&mut self, waits: DiskWaits, cpus: &Load) -> Option<Load> {
        self.estimate(waits, cpus.elapsed);
        let load = Load {
            cpus: self.depth,
            ran: cpus.elapsed.mul_f64(waits.queue.min(self.depth)),
            waited: cpus.elapsed.mul_f64((waits.queue - self.depth).max(0.0)),
            unaccepted: Duration::ZERO,
            single_threaded: false,
            ..*cpus
        };
        let cpus_are_fuller =
            cpus.is_full() && cpus.runnable() / cpus.cpus > waits.queue / self.depth;
        self.ticks_left = if load.is_full() && !cpus_are_fuller {
            LINGER_TICKS
        } else {
            self.ticks_left.saturating_sub(1)
        };
        if self.ticks_left == 0 {
            self.newcomers = (0.0, 0.0);
        }
        (self.ticks_left > 0).then_some(load)
    }

    /// A batch job that fills the disk is no reason to limit clients whose data is cached. `seen` is
    /// how many new connections wait for the disk and how many are at work, if anybody waits for it.
    pub fn holds_up_newcomers(&mut self, seen: Option<(u32, u32)>) -> bool {
        let (reading, all) = &mut self.newcomers;
        if let Some(seen) = seen {
            *reading += SMOOTHING * (f64::from(seen.0) - *reading);
            *all += SMOOTHING * (f64::from(seen.1) - *all);
        }
        *reading >= HELD_UP * all.max(1.0)
    }

    fn estimate(&mut self, waits: DiskWaits, elapsed: Duration) {
        if waits.time.div_duration_f64(elapsed).max(waits.queue) < SHALLOW {
            let (reads, seconds) = self.alone;
            let (reads, seconds) = (reads + waits.count as f64, seconds + waits.time.as_secs_f64());
            let kept = (MAX_READS / reads).min(1.0);
            self.alone = (kept * reads, kept * seconds);
        }
        self.rate += SMOOTHING * (waits.count as f64 / elapsed.as_secs_f64() - self.rate);
        let is_deep = waits.queue >= DEEP * self.depth;
        let fade = if is_deep { 1.0 - SMOOTHING } else { PEAK_FADE };
        self.peak = self.rate.max(fade * self.peak);

        let (reads, seconds) = self.alone;
        let latency = if reads >= MIN_READS { SLACK * seconds / reads } else { MAX_LATENCY };
        let latency = latency.clamp(MIN_LATENCY, MAX_LATENCY);
        let is_starved = waits.queue >= self.depth && self.rate < NEAR_PEAK * self.peak;
        let factor = if is_starved { WIDENING } else { NARROWING };
        self.widening = (self.widening * factor).clamp(1.0, MAX_LATENCY / latency);

        let depth = (self.peak * latency * self.widening).max(MIN_DEPTH);
        if depth == MIN_DEPTH || !(1.0 / MIN_STEP..MIN_STEP).contains(&(depth / self.depth)) {
            self.depth = depth.round();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::TICK;

    /// A disk that serves so many at once, each in so many milliseconds.
    #[derive(Clone, Copy)]
    struct Device(f64, f64);

    const THROTTLED: Device = Device(0.12, 0.2);
    const NETWORK: Device = Device(64.0, 1.0);
    const SPINNING: Device = Device(12.0, 8.0);

    /// Gives whether it was the bottleneck at the end.
    fn run(disk: &mut Disk, device: Device, ticks: u32, queue: impl Fn(f64) -> f64) -> bool {
        let mut is_bottleneck = false;
        for _ in 0..ticks {
            let queue = queue(disk.depth());
            let count = (queue.min(device.0) * 100.0 / device.1) as u64;
            let waits = DiskWaits { count, time: TICK.mul_f64(queue), queue };
            is_bottleneck = disk.review(waits, &Load::idle(4.0)).is_some();
        }
        is_bottleneck
    }

    fn after_calm(device: Device) -> Disk {
        let mut disk = Disk::default();
        assert!(!run(&mut disk, device, 50, |_| device.0.min(1.0) / 2.0));
        disk
    }

    #[test]
    fn a_disk_is_full_only_once_more_readers_get_no_more_done() {
        for device in [THROTTLED, NETWORK, SPINNING] {
            let mut disk = after_calm(device);
            assert!(!run(&mut disk, device, 50, |_| device.0.max(1.0)));
            assert!(run(&mut disk, device, 50, |_| 10.0 * device.0.max(1.0)));
            // Held to its depth, it is still kept busy, and by no great crowd.
            assert!(run(&mut disk, device, 300, |depth| depth + 1.0));
            assert!((device.0..3.0 * device.0.max(1.0)).contains(&disk.depth()), "{disk:?}");
            assert!(!run(&mut disk, device, LINGER_TICKS, |_| 0.0));
        }
    }

    #[test]
    fn a_disk_whose_cache_made_it_seem_fast_is_not_starved() {
        let mut disk = after_calm(Device(12.0, 0.2));
        run(&mut disk, SPINNING, 10, |_| 100.0);
        run(&mut disk, SPINNING, 30, |depth| depth + 1.0);
        assert!(disk.depth() + 1.0 >= NEAR_PEAK * SPINNING.0, "{disk:?}");
    }

    #[test]
    fn only_newcomers_that_wait_for_the_disk_are_held_up_by_it() {
        let mut disk = Disk::default();
        assert!(!disk.holds_up_newcomers(Some((0, 0))) && !disk.holds_up_newcomers(Some((2, 60))));
        assert!(disk.holds_up_newcomers(Some((50, 60))) && disk.holds_up_newcomers(None));
    }

    #[test]
    fn fuller_cpus_come_first() {
        let cpus = Load { ran: TICK, waited: 20 * TICK, ..Load::idle(1.0) };
        let waits = DiskWaits { count: 10, time: 8 * TICK, queue: 8.0 };
        assert!(Disk::default().review(waits, &cpus).is_none());
        assert!(Disk::default().review(waits, &Load::idle(1.0)).is_some());
    }
}
