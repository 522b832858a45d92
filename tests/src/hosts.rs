//! More clients: on other hosts, and in cgroups of their own.
