//! Children that share our memory, which makes them cheap: no page table is copied.
//!
//! Each runs a few system calls on a stack of its own, and allocates nothing.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::check;
use crate::signal;

const STACK_WORDS: usize = 4096;
type Stack = [MaybeUninit<u128>];

/// # Safety
/// `stack` and `argument` outlive the child's use of them, and `main` takes no lock.
unsafe fn clone_sharing_memory(
    main: extern "C" fn(*mut c_void) -> c_int,
    stack: &mut Stack,
    flags: c_int,
    argument: *mut c_void,
) -> Result<Pid> {
    let top = stack.as_mut_ptr_range().end.cast();
    // The child keeps this mask, so none of our handlers can run on its stack.
    let pid = signal::with_all_blocked(|| {
        // SAFETY: the stack is aligned and unused; the caller vouches for the rest.
        check(unsafe { libc::clone(main, top, flags | libc::CLONE_VM, argument) })
    });
    Pid::from_raw(pid? as i32).ok_or(Errno::SRCH)
}

/// A program to start in a process group of its own, with no signal blocked.
#[derive(Debug)]
pub struct Exec<'a> {
    /// The file to execute.
    pub path: &'a CStr,
    /// Its arguments, from the zeroth.
    pub argv: &'a [CString],
    /// Its whole environment, as `NAME=VALUE`.
    pub envp: &'a [CString],
    /// Its standard input, output and error. None of them is 0, 1 or 2 here.
    pub stdio: [BorrowedFd<'a>; 3],
    /// The terminal whose foreground it takes.
    pub foreground: Option<BorrowedFd<'a>>,
}

struct Launch<'a> {
    exec: &'a Exec<'a>,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    failure: Result<i64>,
}

impl Exec<'_> {
    /// Starts it. An error means that no process is left.
    pub fn spawn(&self) -> Result<Pid> {
        let list = |strings: &[CString]| {
            strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
        };
        let mut launch =
            Launch { exec: self, argv: list(self.argv), envp: list(self.envp), failure: Ok(0) };
        let mut stack = Box::new_uninit_slice(STACK_WORDS);
        let flags = libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: `CLONE_VFORK` suspends us until the child has executed or exited.
        let pid =
            unsafe { clone_sharing_memory(exec, &mut stack, flags, (&raw mut launch).cast())? };
        launch.failure.map(|_| pid).inspect_err(|_| _ = waitpid(Some(pid), WaitOptions::empty()))
    }
}

extern "C" fn exec(launch: *mut c_void) -> c_int {
    // SAFETY: `Exec::spawn` passes its `Launch`, and is suspended while we use it.
    let launch = unsafe { &mut *launch.cast::<Launch<'_>>() };
    launch.failure = launch.replace_process();
    127
}

impl Launch<'_> {
    /// Only for the child.
    fn replace_process(&self) -> Result<i64> {
        // SAFETY: the descriptors replaced or closed are this child's copies, and both pointer
        // lists end in null and point into live strings.
        unsafe {
            check(libc::setpgid(0, 0))?;
            if let Some(terminal) = self.exec.foreground {
                check(libc::tcsetpgrp(terminal.as_raw_fd(), libc::getpid()))?;
            }
            for (number, fd) in (0..).zip(self.exec.stdio) {
                check(libc::dup2(fd.as_raw_fd(), number))?;
            }
            check(libc::syscall(libc::SYS_close_range, 3, c_int::MAX, 0))?;
            signal::unblock_all();
            check(libc::execve(self.exec.path.as_ptr(), self.argv.as_ptr(), self.envp.as_ptr()))
        }
    }
}

/// A process that is alone in a new user namespace, and exits at once. Until this is dropped, its
/// entry in `/proc` takes an id map and gives the namespace, so nobody need wait for it to run.
#[derive(Debug)]
pub struct Holder {
    pid: Pid,
    _stack: Box<Stack>,
}

impl Holder {
    /// Starts one.
    pub fn new() -> Result<Self> {
        extern "C" fn nothing(_: *mut c_void) -> c_int {
            0
        }
        let mut stack = Box::new_uninit_slice(STACK_WORDS);
        // With no exit signal, an ignored `SIGCHLD` cannot reap it early.
        let flags = libc::CLONE_FILES | libc::CLONE_NEWUSER;
        // SAFETY: the stack is freed only once the child has been reaped.
        let pid = unsafe { clone_sharing_memory(nothing, &mut stack, flags, ptr::null_mut())? };
        Ok(Self { pid, _stack: stack })
    }

    /// Its number.
    pub fn pid(&self) -> Pid {
        self.pid
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
        _ = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), any_kind));
    }
}

struct Errand {
    pidfd: RawFd,
    folders: Vec<CString>,
}

/// Leaves a child behind that removes `folders` once the process behind `pidfd` has ended. It
/// holds none of our other descriptors, so a caller who reads our output does not wait for it.
/// For a process that is about to exit: the child's memory is never freed.
pub fn remove_folders_after(pidfd: BorrowedFd<'_>, folders: Vec<CString>) -> Result<()> {
    let errand = Box::into_raw(Box::new(Errand { pidfd: pidfd.as_raw_fd(), folders }));
    let stack = Box::leak(Box::new_uninit_slice(STACK_WORDS));
    // SAFETY: both allocations are leaked, and we never touch them again.
    unsafe { clone_sharing_memory(run_errand, stack, libc::SIGCHLD, errand.cast()) }.map(drop)
}

extern "C" fn run_errand(errand: *mut c_void) -> c_int {
    // SAFETY: the errand is leaked, so it lives as long as the memory that we share. The
    // descriptors are this child's copies. Neither call fails, so our parent's `errno` is safe.
    let (errand, pidfd) = unsafe {
        let errand = &*errand.cast::<Errand>();
        libc::syscall(libc::SYS_dup3, errand.pidfd, 0, 0);
        libc::syscall(libc::SYS_close_range, 1, c_int::MAX, 0);
        (errand, BorrowedFd::borrow_raw(0))
    };
    let patience = Timespec { tv_sec: 10, tv_nsec: 0 };
    _ = poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&patience));
    for folder in &errand.folders {
        _ = rustix::fs::rmdir(folder.as_c_str());
    }
    0
}
