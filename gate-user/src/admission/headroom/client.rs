//! What one address holds of the server's connections, and how many more it will come back for.

use std::time::{Duration, Instant};

use crate::admission::Priority;

/// A connection that ends sooner than this was a visit, and no part of a pool.
const MAX_VISIT: Duration = Duration::from_secs(10);
/// A visitor is expected back for up to this many of its usual gaps, which chance all but never
/// exceeds, and within these bounds.
const MAX_GAPS: u32 = 8;
const MIN_MEMORY: Duration = Duration::from_secs(3);
const MAX_MEMORY: Duration = Duration::from_secs(120);
/// The weight of one visit in the usual gap and the usual length.
const SMOOTHING: f64 = 0.125;
/// Visits that fill this share of the time overlap as often, and so need a connection to spare.
const OVERLAPS_FROM: f64 = 0.005;

#[derive(Debug)]
pub struct Client {
    pub priority: Priority,
    pub open: u32,
    /// SYNs that have been let in, in this tick and the last, and whose handshakes have not ended.
    dialling: [u32; 2],
    /// The most that it has held in this span of its memory and in the last, and when this one began.
    peaks: [u32; 2],
    span_began: Instant,
    last_opened: Instant,
    /// A visit has ended since it last opened a connection.
    has_left: bool,
    /// How often in a row it has come back after a visit.
    returns: u32,
    last_return: Instant,
    /// In seconds: the usual time between its connections, and the usual length of a visit.
    gap: f64,
    visit: f64,
    last_refused: Option<Instant>,
}

impl Client {
    pub fn new(now: Instant) -> Self {
        Self {
            priority: Priority::default(),
            open: 0,
            dialling: [0; 2],
            peaks: [0; 2],
            span_began: now,
            last_opened: now,
            has_left: false,
            returns: 0,
            last_return: now,
            gap: 0.0,
            visit: 0.0,
            last_refused: None,
        }
    }

    pub fn dialling(&self) -> u32 {
        self.dialling.iter().sum()
    }

    pub fn dial(&mut self) {
        self.dialling[0] += 1;
    }

    pub fn opened(&mut self, at: Instant) {
        if let Some(count) = self.dialling.iter_mut().rfind(|count| **count > 0) {
            *count -= 1;
        }
        self.open += 1;
        self.peaks[0] = self.peaks[0].max(self.open);
        let gap = at - std::mem::replace(&mut self.last_opened, at);
        let has_returned = std::mem::take(&mut self.has_left);
        if has_returned {
            self.returns = if self.is_visitor(at) { self.returns.saturating_add(1) } else { 1 };
            self.last_return = at;
        }
        if has_returned || self.is_visitor(at) {
            self.gap += (gap.as_secs_f64() - self.gap) * self.weight();
        }
    }

    /// `opened` is None for a connection that is older than the count.
    pub fn closed(&mut self, opened: Option<Instant>, at: Instant) {
        self.peaks[0] = self.peaks[0].max(self.open);
        self.open = self.open.saturating_sub(1);
        if let Some(visit) = opened.map(|opened| at - opened).filter(|&it| it < MAX_VISIT) {
            self.visit += (visit.as_secs_f64() - self.visit) * self.weight();
            self.has_left = true;
        }
    }

    pub fn refused(&mut self, now: Instant) {
        self.last_refused = Some(now);
    }

    /// False once there is nothing left to remember.
    pub fn tick(&mut self, now: Instant) -> bool {
        self.dialling = [0, self.dialling[0]];
        if now - self.span_began >= self.memory() {
            (self.peaks, self.span_began) = ([self.open, self.peaks[0]], now);
        }
        let may_return = (self.has_left || self.returns > 0) && now - self.last_opened < MAX_MEMORY;
        self.open + self.dialling() + self.given_up() > 0 || may_return
    }

    /// It connects, leaves and connects again. So does a pool that the server turns away.
    pub fn is_visitor(&self, now: Instant) -> bool {
        self.returns > 0 && now - self.last_return < self.memory()
    }

    /// It is a visitor, and its visits go on at their usual pace.
    pub fn is_due(&self, now: Instant) -> bool {
        let silence = (now - self.last_opened).as_secs_f64();
        self.is_visitor(now) && silence < f64::from(MAX_GAPS) * self.gap
    }

    pub fn was_refused(&self, now: Instant) -> bool {
        self.last_refused.is_some_and(|at| now - at < MIN_MEMORY)
    }

    /// How many free connections its next visits need.
    pub fn expected(&self, now: Instant) -> u32 {
        if !self.is_visitor(now) {
            return 0;
        }
        let at_once = self.visit / self.gap.max(f64::EPSILON);
        let spare = u32::from(at_once >= OVERLAPS_FROM);
        // Their number at any one time is Poisson's, and seldom three deviations above its mean.
        let by_chance = ((at_once + 3.0 * at_once.sqrt()).ceil() as u32).max(1);
        by_chance.min(self.given_up()) + spare
    }

    /// How many fewer it holds than it lately did.
    pub fn given_up(&self) -> u32 {
        self.peaks[0].max(self.peaks[1]).saturating_sub(self.open)
    }

    /// Its first visits count in full.
    fn weight(&self) -> f64 {
        f64::from(self.returns.max(1)).recip().max(SMOOTHING)
    }

    /// A few visits prove less than many.
    fn memory(&self) -> Duration {
        let gaps = self.returns.saturating_add(1).min(MAX_GAPS);
        Duration::from_secs_f64(self.gap * f64::from(gaps)).clamp(MIN_MEMORY, MAX_MEMORY)
    }
}
