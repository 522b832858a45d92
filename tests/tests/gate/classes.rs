//! Who waits: classes, valves and elastic work.
