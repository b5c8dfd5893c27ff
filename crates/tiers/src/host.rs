//! The supervisor's part: finds the monitor, refuses what the tier cannot do, and adds the
//! monitor's root to a jail's layout.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, io, thread};

use bulkhead_jail::layout::{Cover, Grant, Layout, Node};
use bulkhead_jail::monitor::{self, BRIDGE, Confinement, FOLDERS, ROOT};
use bulkhead_plan::text::Printable;
use bulkhead_plan::{Accel, Access, Hypervisor, Limits, Plan, Tier};
use rustix::fs::{Access as Rights, access};
use rustix::process::{Resource, geteuid, getrlimit};

use crate::agent::PRELOAD_LIST;
use crate::bridge::{Brief, Snapshot};
use crate::monitors::{KERNEL, Machine, Monitor};
use crate::protocol::Orders;
use crate::{Step, kernel};

const KVM: &str = "/dev/kvm";
const MIB: u64 = 1 << 20;
/// What a guest's kernel and the agent take, besides the agent's file and a share of the memory.
const GUEST_KERNEL: u64 = 96 * MIB;
/// What the jail may use on top of the guest's memory: for runsc, and for QEMU and its translations.
const GVISOR_ALLOWANCE: u64 = 48 * MIB;
const MACHINE_ALLOWANCE: u64 = 320 * MIB;
/// The monitor's threads. gVisor also needs some on the host for each process inside.
const MONITOR_TASKS: u32 = 512;
const SYSTEM: [&str; 5] = ["/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache"];

/// What a guest is started for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// To run commands. It starts from a warm snapshot where there is one.
    #[default]
    Commands,
    /// The same, and its memory can be saved.
    Saving,
    /// To go on from the memory that was saved in this file. It can be saved again.
    Resuming(PathBuf),
    /// Only to be saved at [`Guest::warm_path`], with no sandbox in it.
    WarmingUp,
}

/// How a plan's guest is run on this host.
#[derive(Debug)]
pub struct Guest {
    monitor: Monitor,
    /// The copy of Bulkhead that is the bridge and the agent.
    bulkhead: PathBuf,
    kernel: Option<PathBuf>,
    warm: Option<PathBuf>,
    snapshot: Option<PathBuf>,
    warming_up: bool,
}

/// Whether this user's sandboxes can use KVM, or why not. It does not open the device.
pub fn has_kvm() -> Result<(), &'static str> {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    if !cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm") {
        return Err("this host's processor offers no hardware virtualisation");
    }
    let Ok(device) = fs::metadata(KVM) else {
        return Err("there is no /dev/kvm (as root, run `modprobe kvm_intel` or `kvm_amd`)");
    };
    match geteuid().is_root() {
        true if device.mode() & 0o006 != 0o006 => {
            Err("root's sandboxes run as a user who may not open /dev/kvm (run Bulkhead as an \
             ordinary user in the group kvm)")
        }
        _ => access(KVM, Rights::READ_OK | Rights::WRITE_OK)
            .map_err(|_| "this user may not open /dev/kvm (join the group kvm)"),
    }
}

impl Guest {
    /// For a plan of the `gvisor` or the `microvm` tier. `state` is the folder that `bulkhead
    /// setup microvm` fills. An error's text names what is missing, and the fix.
    pub fn find(
        plan: &Plan,
        purpose: Purpose,
        bulkhead: &Path,
        state: Option<&Path>,
    ) -> io::Result<Self> {
        let agent = File::open(bulkhead)
            .and_then(|file| Ok((kernel::loaded_length(&file)?, file.metadata()?)));
        let (agent_bytes, agent) =
            agent.step(format_args!("use {} in a guest", shown(bulkhead)))?;
        let guest = |monitor| {
            let (kernel, warm, snapshot, warming_up) = Default::default();
            Self { monitor, bulkhead: bulkhead.into(), kernel, warm, snapshot, warming_up }
        };
        let no_kvm = |why, fix| refusal(format!("KVM cannot be used: {why}; {fix}"));
        if plan.tier == Tier::Gvisor {
            let kvm = plan.accel == Some(Accel::Kvm);
            kvm.then(has_kvm).transpose().map_err(|why| no_kvm(why, "leave out --accel"))?;
            let program = find_program("runsc", "install the package runsc")?;
            return Ok(guest(Monitor::Gvisor { program, kvm }));
        }
        if !cfg!(target_arch = "x86_64") {
            return Err(refusal("the microvm tier runs only on x86-64; use --tier gvisor".into()));
        }
        let (kvm, qemu) = (plan.accel != Some(Accel::Tcg), plan.monitor == Hypervisor::Qemu);
        let program = match qemu {
            true => find_program("qemu-system-x86_64", "install the package qemu-system-x86")?,
            false => find_program("firecracker", "install a release of Firecracker")?,
        };
        let fix = "use --tier gvisor, or --accel tcg, which emulates slowly and is not a security boundary";
        kvm.then(has_kvm).transpose().map_err(|why| no_kvm(why, fix))?;
        let state = state.unwrap_or("/nonexistent".as_ref());
        let folder =
            fs::canonicalize(state.join("kernel")).and_then(|it| kernel::release(&it).map(|_| it));
        let folder = folder.map_err(|error| {
            let why = if error.kind() == io::ErrorKind::NotFound {
                String::new()
            } else {
                format!(" ({error})")
            };
            refusal(format!(
                "the microvm tier has no kernel yet{why}; run `bulkhead setup microvm`"
            ))
        })?;

        let (memory_mib, cpus) = size(&plan.limits, kvm, agent_bytes);
        let parts = [Ok(agent), fs::metadata(&program), fs::metadata(folder.join(kernel::IMAGE))];
        let builds = parts.into_iter().collect::<io::Result<Vec<_>>>()?;
        let accel = if kvm { "kvm" } else { "tcg" };
        let warm = state.join(format!("warm/{:016x}-{accel}-{cpus}-{memory_mib}", stamp(&builds)));
        let snapshot = match &purpose {
            Purpose::Resuming(path) => Some(path.clone()),
            Purpose::WarmingUp => None,
            _ => Some(warm.clone()).filter(|_| qemu && warm.exists()),
        };
        let snapshot =
            snapshot.map(fs::canonicalize).transpose().step("find the snapshot of memory")?;
        let resumes = snapshot.is_some();
        let virtiofs = qemu && !resumes && purpose == Purpose::Commands;
        let machine = Machine { program, kvm, memory_mib, cpus, virtiofs, resumes };
        let monitor = if qemu { Monitor::Qemu(machine) } else { Monitor::Firecracker(machine) };
        let (kernel, warming_up) = (Some(folder), purpose == Purpose::WarmingUp);
        Ok(Self { kernel, warm: qemu.then_some(warm), snapshot, warming_up, ..guest(monitor) })
    }

    /// The monitor's file.
    pub fn program(&self) -> &Path {
        self.monitor.program()
    }

    /// That file, and the folders beside it that hold the rest of its code. Since July 2026
    /// gVisor's kernel is a program of its own in one.
    pub fn parts(&self) -> Vec<PathBuf> {
        let program = self.program();
        let beside: &[_] = match self.monitor {
            Monitor::Qemu(_) => &["../lib", "../share/qemu"],
            _ => &["gvisor-bin"],
        };
        let real = |part: &&str| fs::canonicalize(program.with_file_name(part)).ok();
        [program.into()].into_iter().chain(beside.iter().filter_map(real)).collect()
    }

    /// Where a warm snapshot for this very machine, kernel and build of Bulkhead belongs.
    pub fn warm_path(&self) -> Option<&Path> {
        self.warm.as_deref()
    }

    /// What two sandboxes must have in common for one to go on from the other's memory: the machine,
    /// and all of the plan that the guest holds. `None` if its memory cannot be saved.
    pub fn likeness(&self, plan: &Plan) -> Option<Vec<u8>> {
        let Orders { confinement, mut network, memory, pids, scratch_bytes, revealed, .. } =
            self.orders(plan, geteuid().is_root(), &Layout::default());
        network.publish.clear();
        let machine = self.warm.as_ref()?.file_name()?;
        let files = (&plan.workspace, &plan.mounts, &plan.hide, &plan.image);
        serde_json::to_vec(&(
            machine,
            confinement,
            network,
            memory,
            pids,
            scratch_bytes,
            revealed,
            files,
        ))
        .ok()
    }

    /// Whether the monitor builds a sandbox of its own, so that the jail has no Landlock.
    pub fn nests(&self) -> bool {
        matches!(self.monitor, Monitor::Gvisor { .. })
    }

    /// The limits of the jail, which also holds the monitor. The guest enforces the exact ones.
    pub fn outer_limits(&self, limits: &Limits) -> Limits {
        let mut outer = limits.clone();
        outer.reveal = false;
        outer.tmpfs = Some(limits.tmpfs_bytes());
        match &self.monitor {
            Monitor::Gvisor { .. } => {
                outer.memory = limits.memory.map(|bytes| bytes.saturating_add(GVISOR_ALLOWANCE));
                outer.pids = limits.pids.map(|pids| pids.saturating_mul(8));
            }
            Monitor::Qemu(machine) | Monitor::Firecracker(machine) => {
                let all = machine.memory_mib * MIB + MACHINE_ALLOWANCE;
                outer.memory = limits.memory.map(|_| all.saturating_add(limits.tmpfs_bytes()));
                outer.pids = limits.pids.map(|_| 0);
            }
        }
        outer.pids = outer.pids.map(|pids| pids.saturating_add(MONITOR_TASKS).min(1 << 21));
        outer
    }

    /// Adds the monitor to a finished layout. `root_caller` is as the jail has it.
    pub fn furnish(&self, plan: &Plan, root_caller: bool, layout: &mut Layout) -> io::Result<()> {
        let orders = (!self.warming_up).then(|| self.orders(plan, root_caller, layout));
        let brief = postcard::to_stdvec(&Brief { monitor: self.monitor.clone(), orders });
        layout.monitor =
            Some(monitor::Monitor::new(self.nests(), brief.map_err(io::Error::other)?));
        if self.nests() {
            layout.add(PRELOAD_LIST, Node::File(Vec::new()));
        }
        if self.monitor.uses_kvm() {
            layout.add(KVM, Node::Device(KVM.into()));
        }

        let inside = |path: &Path| Path::new(ROOT).join(path.strip_prefix("/").unwrap_or(path));
        for folder in ["/", "/etc"].into_iter().chain(FOLDERS) {
            layout.add(inside(folder.as_ref()), Node::Folder);
        }
        for path in SYSTEM.map(Path::new) {
            let node = match fs::symlink_metadata(path) {
                Ok(found) if found.is_symlink() => Node::Link(fs::read_link(path)?),
                Ok(found) if found.is_dir() => Node::HostFolder(path.into()),
                Ok(_) => Node::HostFile(path.into()),
                Err(_) => continue,
            };
            layout.add(inside(path), node);
        }
        for folder in ["/run", "/tmp"] {
            layout.cover(inside(folder.as_ref()), Cover::Scratch(0o755));
        }
        let mut grants = vec![(self.bulkhead.clone(), PathBuf::from(BRIDGE))];
        grants.extend(self.kernel.clone().map(|folder| (folder, KERNEL.into())));
        grants.extend(self.snapshot.clone().map(|file| (file, Snapshot::PATH.into())));
        if !SYSTEM.iter().any(|folder| self.program().starts_with(folder)) {
            grants.extend(self.parts().into_iter().map(|path| (path.clone(), path)));
        }
        for (source, at) in grants {
            layout.cover(inside(&at), Cover::Grant(Grant::new(source, Access::ReadOnly)));
        }
        Ok(())
    }

    fn orders(&self, plan: &Plan, root_caller: bool, layout: &Layout) -> Orders {
        let Limits { memory, pids, millicpus, reveal, .. } = plan.limits;
        let mut network = plan.network.clone();
        (network.ca, network.secrets, network.rules, network.logins) = Default::default();
        let is_socket =
            |grant: &Grant| fs::metadata(&grant.source).is_ok_and(|it| it.file_type().is_socket());
        let sockets = layout
            .covers
            .iter()
            .filter(|it| matches!(&it.what, Cover::Grant(grant) if is_socket(grant)));
        let or_max = |limit: Option<u64>| limit.map_or("max".into(), |it| it.to_string());
        let revealed = [
            ("cgroup.controllers", "cpu memory pids".into()),
            ("cpu.max", or_max(millicpus.map(|it| u64::from(it) * 100)) + " 100000"),
            ("memory.max", or_max(memory)),
            ("pids.max", or_max(pids.map(u64::from))),
        ];
        let revealed =
            revealed.into_iter().filter(|_| reveal).map(|(name, text)| (name.into(), text));
        let files = getrlimit(Resource::Nofile);
        Orders {
            confinement: Confinement::new(plan.tracing, root_caller),
            network,
            sockets: sockets.map(|cover| cover.at.clone()).collect(),
            memory,
            pids,
            scratch_bytes: plan.limits.tmpfs_bytes(),
            revealed: revealed.collect(),
            umask: umask(),
            open_files: (files.current, files.maximum),
            virtiofs: matches!(self.monitor, Monitor::Qemu(Machine { virtiofs: true, .. })),
        }
    }
}

/// A machine's memory in MiB, and its processors. Emulating several is slower than one.
fn size(limits: &Limits, kvm: bool, agent_bytes: u64) -> (u64, u32) {
    let host = rustix::system::sysinfo();
    let host = host.totalram as u64 * u64::from(host.mem_unit);
    let memory = limits.memory.unwrap_or(host).min(host);
    // The agent is there twice: in the initrd, and unpacked in a tmpfs, which may fill only half of
    // the memory that the initrd leaves.
    let memory = memory.max(agent_bytes);
    let all = memory + memory / 32 + GUEST_KERNEL + 2 * agent_bytes;
    let cores = thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    let wanted = limits.millicpus.map_or(if kvm { cores } else { 1 }, |it| it.div_ceil(1000));
    (all.div_ceil(64 * MIB) * 64, wanted.clamp(1, cores.min(64)))
}

/// Changes when any of the files is replaced.
fn stamp(files: &[fs::Metadata]) -> u64 {
    let facts = files.iter().flat_map(|it| [it.len(), it.mtime() as u64, it.mtime_nsec() as u64]);
    facts.fold(0, |sum, fact| (sum ^ fact).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
}

/// Reading it by the system call would change it for a moment, under other threads.
fn umask() -> u32 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let text = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    text.and_then(|text| u32::from_str_radix(text.trim(), 8).ok()).unwrap_or(0o022)
}

fn find_program(name: &str, fix: &str) -> io::Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).filter(|it| it.is_absolute()).chain(["/usr/bin".into()]);
    let mut files = folders.filter_map(|folder| fs::canonicalize(folder.join(name)).ok());
    let found = files.find(|file| file.is_file() && access(file, Rights::EXEC_OK).is_ok());
    found.ok_or_else(|| refusal(format!("{name} is not on the PATH; {fix}")))
}

fn refusal(why: String) -> io::Error {
    io::Error::other(why)
}

fn shown(path: &Path) -> String {
    Printable(&path.to_string_lossy()).to_string()
}
