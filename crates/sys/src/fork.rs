//! Forking into new namespaces.

use std::ffi::{c_char, c_int};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{env, ptr};

use rustix::io::{Errno, Result};
use rustix::process::Pid;
use rustix::thread::UnshareFlags;

use crate::check;

const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// The status of a child that panicked or could not start.
const BROKEN: c_int = 125;

unsafe extern "C" {
    /// glibc clears this before it starts a second thread.
    static __libc_single_threaded: c_char;
    /// The first of the argument strings, which the kernel lays out end to end.
    static program_invocation_name: *mut c_char;
    static environ: *const *mut c_char;
}

/// A child process, held by a descriptor so that its number cannot be reused under us.
#[derive(Debug)]
pub struct Child {
    /// Its number.
    pub pid: Pid,
    /// Readable once it has ended.
    pub pidfd: OwnedFd,
}

/// How to fork.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fork<'a> {
    /// Make the child pid 1 of new user, PID and mount namespaces.
    pub namespaces: bool,
    /// Make it a child of our parent.
    pub sibling: bool,
    /// The cgroup v2 folder that it is born in.
    pub cgroup: Option<BorrowedFd<'a>>,
}

/// Whether this process has never started a thread, and so may fork.
pub fn single_threaded() -> bool {
    // SAFETY: glibc writes the flag only from the sole thread, before it creates another.
    unsafe { __libc_single_threaded != 0 }
}

impl Fork<'_> {
    /// Runs `main` in a child that holds `channel` and no other descriptor of ours, and in which
    /// our arguments and environment are erased. Fails with `EDEADLK` in a threaded process.
    pub fn run(self, channel: OwnedFd, main: fn(OwnedFd) -> u8) -> Result<Child> {
        if !single_threaded() {
            return Err(Errno::DEADLK);
        }
        let mut flags = libc::CLONE_PIDFD as u64;
        if self.namespaces {
            flags |= (libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNS) as u64;
        }
        if self.sibling {
            flags |= libc::CLONE_PARENT as u64;
        }
        // A sibling inherits our exit signal, and `clone3` refuses to be given one.
        let exit_signal = if self.sibling { 0 } else { libc::SIGCHLD as u64 };
        let mut pidfd: c_int = -1;
        let slot = &raw mut pidfd;
        // SAFETY: no memory is shared and no other thread can hold a lock, so the child is a
        // sound copy. The kernel writes one `c_int` to `slot`.
        let pid = check(unsafe {
            match self.cgroup {
                // Container runtimes refuse `clone3`, so it is used only where it is needed.
                None => libc::syscall(libc::SYS_clone, flags | exit_signal, 0, slot, 0, 0),
                Some(cgroup) => {
                    let mut args: libc::clone_args = std::mem::zeroed();
                    args.flags = flags | CLONE_INTO_CGROUP;
                    args.pidfd = slot as u64;
                    args.exit_signal = exit_signal;
                    args.cgroup = cgroup.as_raw_fd() as u64;
                    libc::syscall(libc::SYS_clone3, &raw mut args, size_of_val(&args))
                }
            }
        })?;
        match Pid::from_raw(pid as i32) {
            // SAFETY: the kernel just opened this descriptor for us.
            Some(pid) => Ok(Child { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } }),
            None => become_child(channel, main),
        }
    }
}

/// [`Fork::run`] with no options and no descriptor for the child, which gVisor cannot give.
pub fn plain(channel: OwnedFd, main: fn(OwnedFd) -> u8) -> Result<Pid> {
    if !single_threaded() {
        return Err(Errno::DEADLK);
    }
    // SAFETY: no memory is shared and no other thread can hold a lock.
    let pid = check(unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) })?;
    Ok(Pid::from_raw(pid as i32).unwrap_or_else(|| become_child(channel, main)))
}

fn become_child(channel: OwnedFd, main: fn(OwnedFd) -> u8) -> ! {
    // SAFETY: the descriptors closed here belong to stack frames that this process never returns
    // to, and `main` captures nothing. Descriptor 3 has no other owner once the rest are closed.
    unsafe {
        let kept = (channel.as_raw_fd() == 3 || libc::dup2(channel.as_raw_fd(), 3) == 3)
            && libc::fcntl(3, libc::F_SETFD, libc::FD_CLOEXEC) == 0
            && libc::syscall(libc::SYS_close_range, 4, c_int::MAX, 0) == 0;
        // An inert descriptor fills the standard three, so that nothing opened later lands there.
        let filler = libc::eventfd(0, libc::EFD_NONBLOCK);
        if !kept || !(0..3).all(|fd| libc::dup2(filler, fd) == fd) || libc::close(filler) != 0 {
            libc::_exit(BROKEN);
        }
        erase_arguments_and_environment();
        let channel = OwnedFd::from_raw_fd(3);
        libc::_exit(catch_unwind(AssertUnwindSafe(|| main(channel))).map_or(BROKEN, c_int::from))
    }
}

/// Anyone can read a process's arguments in `/proc`, and ours hold the policy.
///
/// # Safety
/// There is no other thread.
unsafe fn erase_arguments_and_environment() {
    let length: usize = env::args_os().map(|argument| argument.len() + 1).sum();
    // SAFETY: the argument strings are writable and `length` bytes long in all. `environ` is a
    // null-ended list of writable strings. Nothing borrows either.
    unsafe {
        ptr::write_bytes(program_invocation_name, 0, length);
        let title = c"init";
        if length > title.count_bytes() {
            ptr::copy_nonoverlapping(title.as_ptr(), program_invocation_name, title.count_bytes());
        }
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            ptr::write_bytes(*entry, 0, libc::strlen(*entry));
            entry = entry.add(1);
        }
    }
}

/// Goes on as an orphan in a session of its own, with only the three standard descriptors. The
/// calling process exits. For the first steps of a program, when nothing owns a descriptor.
pub fn detach() -> Result<()> {
    if !single_threaded() {
        return Err(Errno::DEADLK);
    }
    // SAFETY: there is no other thread, and what is closed was inherited, so nothing here owns it.
    unsafe {
        check(libc::syscall(libc::SYS_close_range, 3, c_int::MAX, 0))?;
        if check(libc::fork())? != 0 {
            libc::_exit(0);
        }
    }
    rustix::process::setsid().map(drop)
}

/// Moves into new network, UTS and IPC namespaces.
pub fn unshare_network_uts_ipc() -> Result<()> {
    let flags = UnshareFlags::NEWNET | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC;
    // SAFETY: only unsharing the descriptor table can break an invariant of Rust's.
    unsafe { rustix::thread::unshare_unsafe(flags) }
}

/// Moves into a new cgroup namespace, rooted at our present cgroups.
pub fn unshare_cgroup() -> Result<()> {
    // SAFETY: only unsharing the descriptor table can break an invariant of Rust's.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }
}
