//! Finds out what is happening, for `admission` and for people.

pub mod census;
pub mod counters;
pub mod crowd;
pub mod disk;
pub mod labels;
pub mod sampler;
pub mod site;
pub mod snapshot;
pub mod survey;
