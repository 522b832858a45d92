//! Loads one gate's programs and attaches them. Nothing is pinned: they go when the daemon does.

use std::{
    any::Any,
    fs::File,
    net::TcpListener,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result, bail};
use aya::{
    Btf, Ebpf, EbpfLoader,
    maps::{CgroupArray, Map, MapData, SockMap},
    programs::{
        BtfTracePoint, CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, CgroupSock,
        CgroupSockAddr, Program, ProgramError, SkLookup, SockOps, UProbe,
        uprobe::{UProbeAttachLocation, UProbeScope},
    },
};
use aya_log::EbpfLogger;
use gate_common::abi::{REFUSER_V4, REFUSER_V6, Settings};
use libbpf_rs::libbpf_sys as sys;
use nix::libc;

use super::{
    ancestors, btf,
    callers::Callers,
    cgroup::Cgroup,
    classes::ClassMaps,
    discover::Server,
    dispatch::DISPATCHERS,
    libssl,
    table::{Events, HandshakeMap, PidRing, SharedStatements, SharedTable},
    time_wait::{self, TimeWait},
    turnover::TurnoverRing,
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/gate.bpf.o"));

/// Each of these programs has the name of its tracepoint.
pub(super) const SCHEDULER: [&str; 3] = ["sched_switch", "sched_wakeup", "sched_wakeup_new"];
const SIGNALS: &str = "signal_generate";
/// It fires at each read of a TCP socket, so only a gate for Redis attaches it.
const READS: &str = "tcp_rcv_space_adjust";
/// The programs of a cgroup, and their hooks. Those that take slots come after those that free them.
pub const CGROUP_HOOKS: [(&str, sys::bpf_attach_type); 6] = [
    ("close", sys::BPF_CGROUP_INET_SOCK_RELEASE),
    ("egress", sys::BPF_CGROUP_INET_EGRESS),
    ("accept4", sys::BPF_CGROUP_INET4_GETPEERNAME),
    ("accept6", sys::BPF_CGROUP_INET6_GETPEERNAME),
    ("established", sys::BPF_CGROUP_SOCK_OPS),
    ("ingress", sys::BPF_CGROUP_INET_INGRESS),
];

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Constants(Settings);

// SAFETY: the settings are made of integers only, with no padding.
unsafe impl aya::Pod for Constants {}

/// One gate's programs, in the kernel.
pub struct Hooks {
    ebpf: Ebpf,
    log: EbpfLogger<&'static dyn log::Log>,
    /// The kernel's, while tracepoints' programs are being loaded.
    btf: Option<Btf>,
}

/// Programs stay attached for as long as this is kept.
#[derive(Default)]
pub struct Links(Vec<Box<dyn Any + Send + Sync>>);

impl Links {
    pub(super) fn keeping(it: impl Any + Send + Sync) -> Self {
        Self(vec![Box::new(it)])
    }
}

/// The maps that the daemon's threads work with.
pub struct Maps {
    pub table: SharedTable,
    pub statements: SharedStatements,
    pub events: Events,
    pub reweighs: PidRing,
    pub starts: PidRing,
    pub handshakes: HandshakeMap,
    pub classes: ClassMaps,
    pub callers: Callers,
    pub turnover: TurnoverRing,
    /// None on a kernel that does not need it.
    pub time_wait: Option<TimeWait>,
}

/// Attaches a program of the given type, and keeps its link.
macro_rules! attach {
    ($links:expr, $program:expr, $type:ty $(, $argument:expr)*) => {{
        let program: &mut $type = $program.try_into()?;
        let id = program.attach($($argument),*)?;
        $links.0.push(Box::new(program.take_link(id)?));
    }};
}

impl Hooks {
    /// Loads the programs for a port of the calling thread's network namespace.
    pub fn load(port: u16) -> Result<(Self, Maps)> {
        let settings =
            Settings { netns_cookie: netns_cookie()?, port: port.into(), ..btf::settings()? };
        let spares_time_wait = settings.spares_time_wait != 0;
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("SETTINGS", &Constants(settings), true)
            .map_max_entries("CLOSED", if spares_time_wait { time_wait::MAX_TUPLES } else { 1 })
            .load(OBJECT)
            .context("the kernel refused the gate's maps")?;
        for (name, program) in ebpf.programs_mut() {
            match program {
                Program::CgroupSkb(program) => program.load(),
                Program::CgroupSock(program) => program.load(),
                Program::CgroupSockAddr(program) => program.load(),
                Program::SockOps(program) => program.load(),
                Program::SkLookup(program) => program.load(),
                _ => Ok(()),
            }
            .map_err(|error| refused(name, error))?;
        }
        let mut hooks = Self { log: EbpfLogger::init(&mut ebpf)?, ebpf, btf: None };
        let [Some(Map::Array(table)), Some(Map::Array(statements))] =
            ["TABLE", "STATEMENTS"].map(|name| hooks.ebpf.map(name))
        else {
            bail!("the programs have no table")
        };
        let maps = Maps {
            table: SharedTable::map(table)?,
            statements: SharedStatements::of(statements)?,
            events: Events(hooks.take_map("EVENTS")?.try_into()?),
            reweighs: PidRing(hooks.take_map("REWEIGH")?.try_into()?),
            starts: PidRing(hooks.take_map("STARTS")?.try_into()?),
            classes: ClassMaps::new(
                hooks.take_map("CLASS_NETWORKS")?,
                hooks.take_map("CLASS_CGROUPS")?,
            )?,
            callers: Callers::new(hooks.take_map("CALLERS")?)?,
            turnover: TurnoverRing::new(hooks.take_map("TURNOVER")?)?,
            handshakes: HandshakeMap::new(hooks.take_map("HANDSHAKES")?)?,
            time_wait: spares_time_wait.then_some(TimeWait::new(hooks.take_map("CLOSED")?)?),
        };
        Ok((hooks, maps))
    }

    /// Writes what the programs have logged to the daemon's log.
    pub fn flush_log(&mut self) {
        self.log.flush();
    }

    /// Fails where tracing is not allowed.
    pub fn load_tracing(&mut self) -> Result<()> {
        SCHEDULER.iter().chain([&SIGNALS]).try_for_each(|it| self.tracepoint(it, it).map(drop))
    }

    /// The tracing that only some daemons need.
    pub fn load_other_tracing(&mut self) -> Result<()> {
        let mut all = DISPATCHERS.into_iter().chain([(READS, READS)]);
        all.try_for_each(|(name, point)| self.tracepoint(name, point).map(drop))
    }

    /// Loads the program, unless it is loaded already.
    pub(super) fn tracepoint(&mut self, name: &str, point: &str) -> Result<&mut BtfTracePoint> {
        if self.program(name)?.fd().is_err() {
            let btf = self.btf.take().map_or_else(Btf::from_sys_fs, Ok)?;
            let program: &mut BtfTracePoint = self.program(name)?.try_into()?;
            program.load(point, &btf).map_err(|error| refused(name, error))?;
            self.btf = Some(btf);
        }
        Ok(self.program(name)?.try_into()?)
    }

    /// Loading parses the kernel's BTF, and the allocator would keep those 20 MB for ever.
    pub fn give_memory_back(&mut self) {
        self.btf = None;
        trim_heap();
    }

    /// Loads every uprobe's program, to learn whether the kernel takes them.
    pub fn load_probes(&mut self) -> Result<()> {
        self.ebpf.programs_mut().try_for_each(|(name, program)| match program {
            Program::UProbe(probe) => probe.load().map_err(|error| refused(name, error)),
            _ => Ok(()),
        })
    }

    pub fn trace_signals(&mut self) -> Result<Links> {
        self.attach_tracepoints(&[(SIGNALS, SIGNALS)])
    }

    pub(super) fn trace_scheduler(&mut self) -> Result<Links> {
        self.attach_tracepoints(&SCHEDULER.map(|name| (name, name)))
    }

    /// Starts following which connection's command a server is running.
    pub fn trace_reads(&mut self) -> Result<Links> {
        self.attach_tracepoints(&[(READS, READS)])
    }

    pub(super) fn attach_tracepoints(&mut self, programs: &[(&str, &str)]) -> Result<Links> {
        let mut links = Links::default();
        for (name, point) in programs {
            self.tracepoint(name, point)?;
            attach!(links, self.program(name)?, BtfTracePoint);
        }
        Ok(links)
    }

    /// Starts reading the status of replies that go through this libssl.
    pub fn probe_tls(&mut self, library: &Path, offset: u64) -> Result<Links> {
        let mut links = Links::default();
        let point = UProbeAttachLocation::SymbolOffset(libssl::FUNCTION, offset);
        self.probe("ssl_write", library, point, &mut links)?;
        Ok(links)
    }

    /// Starts judging the statements of a server that runs this file. Each program has its offset.
    pub fn probe_statements(&mut self, file: &Path, programs: &[(&str, u64)]) -> Result<Links> {
        let mut links = Links::default();
        for &(name, offset) in programs {
            self.probe(name, file, UProbeAttachLocation::AbsoluteOffset(offset), &mut links)?;
        }
        Ok(links)
    }

    /// Loads a uprobe's program, unless it is loaded already.
    pub fn load_probe(&mut self, name: &str) -> Result<()> {
        let program: &mut UProbe = self.program(name)?.try_into()?;
        if program.fd().is_err() {
            program.load().map_err(|error| refused(name, error))?;
        }
        Ok(())
    }

    fn probe(
        &mut self,
        name: &str,
        file: &Path,
        point: UProbeAttachLocation,
        links: &mut Links,
    ) -> Result<()> {
        self.load_probe(name)?;
        attach!(links, self.program(name)?, UProbe, point, file, UProbeScope::AllProcesses);
        Ok(())
    }

    /// Starts steering shed connections to these listeners.
    pub fn steer_to(&mut self, refusers: &[TcpListener]) -> Result<Links> {
        let mut map = SockMap::try_from(
            self.ebpf.map_mut("REFUSERS").context("the programs have no refusers")?,
        )?;
        for refuser in refusers {
            map.set(
                if refuser.local_addr()?.is_ipv4() { REFUSER_V4 } else { REFUSER_V6 },
                refuser,
                0,
            )?;
        }
        let mut links = Links::default();
        attach!(links, self.program("lookup")?, SkLookup, File::open("/proc/thread-self/ns/net")?);
        Ok(links)
    }

    pub fn attach(&mut self, server: &Server) -> Result<Links> {
        let mut tasks = CgroupArray::try_from(
            self.ebpf.map_mut("CGROUP").context("the programs have no cgroup")?,
        )?;
        tasks.set(0, server.task_cgroup.open()?, 0)?;
        let mut links = Links::default();
        for cgroup in &server.socket_cgroups {
            for (name, hook) in CGROUP_HOOKS {
                ancestors::ensure_room(cgroup, hook)?;
                self.attach_to(cgroup, name, &mut links).with_context(|| {
                    format!("cannot attach the {name} program to {}", cgroup.dir.display())
                })?;
            }
        }
        Ok(links)
    }

    /// Starts tagging the connections that leave a class's cgroup.
    pub fn tag(&mut self, cgroup: &Cgroup) -> Result<Links> {
        let mut links = Links::default();
        ancestors::ensure_room(cgroup, sys::BPF_CGROUP_INET_EGRESS)?;
        self.attach_to(cgroup, "tag", &mut links)?;
        Ok(links)
    }

    fn attach_to(&mut self, cgroup: &Cgroup, name: &str, links: &mut Links) -> Result<()> {
        // A link shares its hook with other programs by nature, and takes no flags.
        let (cgroup, mode) = (cgroup.open()?, CgroupAttachMode::Single);
        let program = self.program(name)?;
        match name {
            "ingress" => {
                attach!(links, program, CgroupSkb, cgroup, CgroupSkbAttachType::Ingress, mode)
            }
            "egress" | "tag" => {
                attach!(links, program, CgroupSkb, cgroup, CgroupSkbAttachType::Egress, mode)
            }
            "established" => attach!(links, program, SockOps, cgroup, mode),
            "close" => attach!(links, program, CgroupSock, cgroup, mode),
            _ => attach!(links, program, CgroupSockAddr, cgroup, mode),
        }
        Ok(())
    }

    fn program(&mut self, name: &str) -> Result<&mut Program> {
        self.ebpf.program_mut(name).with_context(|| format!("there is no program {name}"))
    }

    /// Another handle on a map, which may outlive these programs.
    pub(super) fn share_map(&self, name: &str) -> Result<Map> {
        let (Some(Map::Array(map)) | Some(Map::CgroupArray(map)) | Some(Map::ProgramArray(map))) =
            self.ebpf.map(name)
        else {
            bail!("there is no array {name}")
        };
        Ok(Map::from_map_data(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)?)
    }

    fn take_map(&mut self, name: &str) -> Result<Map> {
        self.ebpf.take_map(name).with_context(|| format!("there is no map {name}"))
    }
}

/// The verifier's log runs to thousands of lines, and its verdict is at the end.
fn refused(name: &str, error: ProgramError) -> anyhow::Error {
    let reason = match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            let log = verifier_log.to_string();
            tracing::debug!("{log}");
            let verdict = log.lines().rfind(|line| {
                !["processed ", "verification ", "stack depth", "subprog "]
                    .iter()
                    .any(|tail| line.starts_with(tail))
            });
            format!("{io_error} {}", verdict.unwrap_or_default())
        }
        other => format!("{:#}", anyhow::Error::from(other)),
    };
    anyhow::anyhow!("the kernel refused the {name} program: {}", reason.trim())
}

fn netns_cookie() -> Result<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let socket = OwnedFd::from(std::os::unix::net::UnixDatagram::unbound()?);
    let (mut cookie, mut size) = (0u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: the value and its size are valid for writes during the call.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &mut size,
        )
    };
    nix::errno::Errno::result(status).context("cannot identify the network namespace")?;
    Ok(cookie)
}

fn trim_heap() {
    // SAFETY: these only release pages that are free.
    #[cfg(target_env = "gnu")]
    unsafe {
        // Having freed blocks so large, glibc would keep the next, such as a server's program.
        for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
            libc::mallopt(threshold, 1 << 20);
        }
        libc::malloc_trim(0);
    }
}
