//! Everything that talks to the kernel, and all of the daemon's unsafe code.

pub mod ancestors;
mod btf;
pub mod callers;
pub mod cgroup;
pub mod classes;
pub mod clock;
mod conntrack;
mod cpu_controller;
pub mod discover;
pub mod hooks;
pub mod libssl;
pub mod memory;
mod netlink;
pub mod netns;
mod packet;
pub mod privileges;
pub mod quota;
pub mod replay;
pub mod sched;
mod sock_diag;
pub mod symbols;
pub mod table;
pub mod task;
pub mod time_wait;
pub mod trial;
pub mod wake;
pub mod weight;
