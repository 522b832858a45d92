//! Open connections cost the daemon next to nothing.

use anyhow::Result;
use lab::{Lab, crowd::Crowd};

use super::assert_memory_is_bounded;

#[test]
fn under_64_mb_at_ten_thousand_connections() -> Result<()> {
    const CONNECTIONS: usize = 10_000;
    let lab = Lab::start()?;
    let mut crowd = Crowd::start(&lab)?;
    crowd.grow_to(CONNECTIONS)?;
    assert_eq!(crowd.gate.wait_until_idle()?.offered, CONNECTIONS);
    assert!(crowd.gate.footprint()?.per_socket > 0);
    assert_memory_is_bounded(&crowd.gate, CONNECTIONS)
}
