//! Whether a daemon grows as it ages.

use anyhow::{Result, ensure};

use crate::footprint::{Footprint, MEGABYTE};

/// Room for the allocator's whims, and for a refusal or a probe that is under way.
const SPARE_MEMORY: u64 = 2 * MEGABYTE;
const SPARE_DESCRIPTORS: u64 = 8;

/// A storm leaves its mark, so the most of a life's first third is held against the least of its
/// last. A leak raises even that.
#[derive(Clone, Copy, Debug, Default)]
pub struct Growth {
    pub early: u64,
    pub late: u64,
}

impl Growth {
    fn of(samples: &[Footprint], figure: fn(&Footprint) -> u64) -> Self {
        let (figures, third) = (samples.iter().map(figure), samples.len().div_ceil(3));
        Self {
            early: figures.clone().take(third).max().unwrap_or_default(),
            late: figures.rev().take(third).min().unwrap_or_default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Aging {
    /// In bytes, with the maps.
    pub memory: Growth,
    pub descriptors: Growth,
}

impl Aging {
    /// From one daemon's footprints at quiet points.
    pub(super) fn of(samples: &[Footprint]) -> Self {
        Self {
            memory: Growth::of(samples, |it| it.memory(0)),
            descriptors: Growth::of(samples, |it| it.descriptors as u64),
        }
    }

    pub(super) fn check(self) -> Result<()> {
        let Self { memory, descriptors } = self;
        ensure!(memory.late <= memory.early + SPARE_MEMORY, "the daemon's memory grew: {memory:?}");
        ensure!(
            descriptors.late <= descriptors.early + SPARE_DESCRIPTORS,
            "the daemon's descriptors grew: {descriptors:?}"
        );
        Ok(())
    }
}
