//! What `cargo xtask package` makes.
