//! Starts init: by a plain fork where that is sound, else through a fresh, single-threaded copy
//! of the program.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io};

use bulkhead_sys::fork::{Child, Fork, single_threaded};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{DumpableBehavior, Pid, dumpable_behavior};

use crate::channel::Channel;
use crate::error::{Error, Result, Step};
use crate::{broker, init, userns};

/// The zeroth argument that turns a program into the launcher.
const NAME: &str = "bulkhead-launcher";

static WE_CAN_LAUNCH: AtomicBool = AtomicBool::new(false);

/// The program that init is a copy of.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Launcher {
    /// This one. If it has threads, its `main` must begin with [`launch_if_asked`].
    #[default]
    ThisProgram,
    /// The `bulkhead` binary at this path, of the same version as this library.
    Binary(PathBuf),
}

/// Call this first in `main`. In the copy of the program that was started to launch a sandbox, it
/// does that and never returns.
pub fn launch_if_asked() {
    if env::args_os().next().is_some_and(|name| name == NAME) {
        process::exit(i32::from(serve().is_err()));
    }
    WE_CAN_LAUNCH.store(true, Ordering::Relaxed);
}

fn serve() -> io::Result<()> {
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    let ((version, bare), mut fds) = channel.receive::<(String, bool)>()?;
    let Some(for_init) = fds.pop().filter(|_| version == env!("CARGO_PKG_VERSION")) else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let fork = Fork { namespaces: !bare, sibling: true, cgroup: fds.first().map(AsFd::as_fd) };
    match fork.run(for_init, first(bare)) {
        Ok(init) => channel.send(&Ok::<_, i32>(init.pid.as_raw_pid()), &[init.pidfd.as_fd()]),
        Err(errno) => channel.send(&Err::<i32, _>(errno.raw_os_error()), &[]),
    }
}

impl Launcher {
    /// Starts init as our child. With `sealed` it runs from an unchangeable copy of the program,
    /// so that `/proc/self/exe` cannot lead a command to the real file.
    pub(crate) fn launch(
        &self,
        for_init: OwnedFd,
        cgroup: Option<BorrowedFd<'_>>,
        sealed: bool,
        bare: bool,
    ) -> Result<Child> {
        let program = match self {
            Self::Binary(path) => path,
            // An undumpable process may hold secrets, which a fork would carry into the sandbox.
            Self::ThisProgram
                if single_threaded()
                    && !sealed
                    && dumpable_behavior() == Ok(DumpableBehavior::Dumpable) =>
            {
                let fork = Fork { namespaces: !bare, sibling: false, cgroup };
                return fork.run(for_init, first(bare)).map_err(|e| userns::explain(&e.into()));
            }
            Self::ThisProgram if WE_CAN_LAUNCH.load(Ordering::Relaxed) => {
                Path::new("/proc/self/exe")
            }
            Self::ThisProgram => {
                return Err(Error::Unenforceable(
                    "this program cannot start a sandbox: call `launch_if_asked()` first in its \
                     `main`, or name the `bulkhead` binary as the launcher"
                        .into(),
                ));
            }
        };
        let copy =
            sealed.then(|| sealed_copy(program)).transpose().step("copy Bulkhead to memory")?;
        let copy_path = copy.as_ref().map(|copy| format!("/proc/self/fd/{}", copy.as_raw_fd()));
        let fds: Vec<_> = cgroup.into_iter().chain([for_init.as_fd()]).collect();
        ask(copy_path.as_ref().map_or(program, Path::new), bare, &fds)
            .step(format_args!("start the launcher, {}", program.display()))?
            .map_err(|errno| userns::explain(&io::Error::from_raw_os_error(errno)))
    }
}

/// What the child runs. Without namespaces, init has a broker above it.
fn first(bare: bool) -> fn(OwnedFd) -> u8 {
    if bare { broker::main } else { init::main }
}

fn ask(program: &Path, bare: bool, fds: &[BorrowedFd<'_>]) -> io::Result<Result<Child, i32>> {
    let (channel, theirs) = Channel::pair()?;
    channel.send(&(env!("CARGO_PKG_VERSION"), bare), fds)?;
    let mut launcher =
        Command::new(program).arg0(NAME).env_clear().stdin(theirs).stdout(Stdio::null()).spawn()?;
    let answer = channel.receive::<Result<i32, i32>>();
    _ = launcher.wait();
    let not_ours = || io::Error::other("it is not this version of Bulkhead");
    let (answer, mut fds) = answer.map_err(|_| not_ours())?;
    match answer.map(|pid| Pid::from_raw(pid).zip(fds.pop())) {
        Ok(Some((pid, pidfd))) => Ok(Ok(Child { pid, pidfd })),
        Ok(None) => Err(not_ours()),
        Err(errno) => Ok(Err(errno)),
    }
}

fn sealed_copy(program: &Path) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Kernels before 6.3 do not know the flag, and need none.
    let copy =
        memfd_create(NAME, flags | MemfdFlags::EXEC).or_else(|_| memfd_create(NAME, flags))?;
    let mut copy = File::from(copy);
    io::copy(&mut File::open(program)?, &mut copy)?;
    fcntl_add_seals(
        &copy,
        SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE,
    )?;
    Ok(copy)
}
