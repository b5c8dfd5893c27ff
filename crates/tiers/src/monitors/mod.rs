//! The programs that run a guest. Each is started in the jail, and gives a wire to the agent.

mod firecracker;
mod gvisor;
mod qemu;

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd, ioctl_fionbio};
use serde::{Deserialize, Serialize};

pub use self::gvisor::{STARTER, become_runsc};
pub use self::qemu::Running;
use crate::bridge::{Snapshot, Wire};
use crate::waits::Waits;

/// Where the monitor's root has the guest's kernel and its modules.
pub const KERNEL: &str = "/kernel";
const LOG_BYTES: usize = 8192;
/// The kernel's start-up work for tracing and BPF, which the filter keeps from a command, and a
/// self-test. Each of the first six would parse all the kernel's type records.
const SKIPPED: &str = "cubictcp_register,bpf_tcp_ca_kfunc_init,bpf_prog_test_run_init,kfunc_init,\
    bpf_key_sig_kfuncs_init,bpf_rstat_kfunc_init,trace_eval_init,tracer_init_tracefs,\
    init_blk_tracer,init_kprobe_trace,crypto_kdf108_init";

/// Pressure figures, a watchdog and the security modules that act only on a loaded policy, of which
/// a guest has none, would cost each switch of tasks and each `open`.
const UNUSED: &str = "psi=0 nowatchdog lsm=landlock,lockdown,yama,integrity";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Monitor {
    Gvisor { program: PathBuf, kvm: bool },
    Qemu(Machine),
    Firecracker(Machine),
}

/// What a monitor gives once it runs.
pub struct Started {
    pub wire: Wire,
    /// For the files of a machine without virtiofs.
    pub files: Option<Wire>,
    /// For a machine that can be saved.
    pub machine: Option<Running>,
    /// For a machine whose memory is a file of ours.
    pub memory: Option<File>,
}

/// A virtual machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub program: PathBuf,
    pub kvm: bool,
    pub memory_mib: u64,
    pub cpus: u32,
    pub virtiofs: bool,
    /// Whether it goes on from [`Snapshot::PATH`], and does not boot.
    pub resumes: bool,
}

impl Monitor {
    pub fn program(&self) -> &Path {
        match self {
            Self::Gvisor { program, .. } => program,
            Self::Qemu(machine) | Self::Firecracker(machine) => &machine.program,
        }
    }

    pub fn uses_kvm(&self) -> bool {
        match self {
            Self::Gvisor { kvm, .. } => *kvm,
            Self::Qemu(machine) | Self::Firecracker(machine) => machine.kvm,
        }
    }

    pub fn resumes(&self) -> bool {
        matches!(self, Self::Qemu(Machine { resumes: true, .. }))
    }

    pub fn start(
        &self,
        output: PipeWriter,
        snapshot: Option<&mut Snapshot>,
    ) -> io::Result<Started> {
        let command = |program: &Path| {
            let mut command = Command::new(program);
            command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
            Ok(command)
        };
        match self {
            Self::Gvisor { program, kvm } => {
                let wire = gvisor::start(command, program, *kvm)?;
                Ok(Started { wire, files: None, machine: None, memory: None })
            }
            Self::Qemu(machine) => qemu::start(command(&machine.program)?, machine, snapshot),
            Self::Firecracker(machine) => firecracker::start(command(&machine.program)?, machine),
        }
    }
}

/// The kernel's arguments. Those after `--` are the agent's: the modules for its wire and files.
fn boot_arguments(own: &str, wire: &str, virtiofs: bool) -> String {
    let files = if virtiofs { "virtiofs" } else { "fuse" };
    let agent = crate::agent::IN_MACHINE;
    format!(
        "console=ttyS0 quiet loglevel=3 panic=-1 pci=off cryptomgr.notests swiotlb=noforce \
         i8042.noaux i8042.nomux i8042.dumbkbd initcall_blacklist={SKIPPED} {UNUSED} {own} \
         rdinit={agent} -- {wire} {files}"
    )
}

/// Opens a high descriptor. Once a process has threads, each widening of its table waits for an RCU
/// grace period, which takes 10 ms or more.
pub fn widen_descriptor_table() -> Option<OwnedFd> {
    fcntl_dupfd_cloexec(File::open("/dev/null").ok()?, 1023).ok()
}

/// Leaves `fd` open in the monitor, under the number that this returns.
fn hand_down(fd: impl AsFd) -> io::Result<i32> {
    fcntl_setfd(&fd, FdFlags::empty())?;
    Ok(fd.as_fd().as_raw_fd())
}

/// The same, as a path.
fn path_of(file: &File) -> io::Result<String> {
    hand_down(file).map(|number| format!("/proc/self/fd/{number}"))
}

/// The end of what the monitor and the guest's console have printed.
pub struct Log {
    source: Option<PipeReader>,
    tail: Vec<u8>,
}

impl Log {
    pub fn new() -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        ioctl_fionbio(&reader, true)?;
        Ok((Self { source: Some(reader), tail: Vec::new() }, writer))
    }

    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.source.as_ref().map(AsFd::as_fd)
    }

    pub fn read(&mut self) {
        let mut bytes = [0; 64 << 10];
        match self.source.as_mut().map(|source| source.read(&mut bytes)) {
            Some(Ok(0)) => self.source = None,
            Some(Ok(count)) => self.tail.extend(&bytes[..count]),
            _ => {}
        }
        self.tail.drain(..self.tail.len().saturating_sub(LOG_BYTES));
    }

    /// A clause for the end of an error's text, or nothing.
    pub fn last_words(mut self) -> String {
        // A monitor that is failing may not have said why yet.
        for _ in 0..8 {
            let mut waits = Waits::default();
            self.source().into_iter().for_each(|source| waits.input((), source));
            if self.source.is_some() && waits.wait(Some(Duration::from_millis(25))).is_ok() {
                self.read();
            }
        }
        let text = String::from_utf8_lossy(&self.tail);
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        // A crash names its cause first, and a long trace follows.
        let crash = lines.iter().position(|it| it.contains("panic") || it.starts_with("fatal"));
        let start = crash.map_or(lines.len().saturating_sub(3), |at| at.saturating_sub(1));
        match lines[start..].iter().take(3).copied().collect::<Vec<_>>().join(" / ") {
            words if words.is_empty() => words,
            words => format!("; its last words: {}", words.chars().take(600).collect::<String>()),
        }
    }
}
