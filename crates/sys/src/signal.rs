//! Signals as events on a descriptor. Bulkhead installs no handlers.

use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;

use rustix::io::Result;
use rustix::process::Signal;

use crate::check_fd;

/// A set of signals.
#[derive(Clone, Copy)]
pub struct Signals(libc::sigset_t);

impl Signals {
    /// These signals.
    pub fn of(signals: impl IntoIterator<Item = Signal>) -> Self {
        // SAFETY: all zeroes is the empty set, and `sigaddset` only sets a bit in it.
        unsafe {
            let mut set = zeroed();
            for signal in signals {
                libc::sigaddset(&mut set, signal.as_raw());
            }
            Self(set)
        }
    }

    /// Every signal.
    pub fn all() -> Self {
        let mut set = Self::of([]);
        // SAFETY: it only writes to the set.
        unsafe { libc::sigfillset(&mut set.0) };
        set
    }

    /// Blocks these on this thread, and returns the mask from before.
    pub fn block(&self) -> Self {
        self.change_mask(libc::SIG_BLOCK)
    }

    /// Makes these exactly the signals that are blocked on this thread.
    pub fn restore(&self) {
        self.change_mask(libc::SIG_SETMASK);
    }

    fn change_mask(&self, how: libc::c_int) -> Self {
        let mut before = Self::of([]);
        // SAFETY: both sets are initialised, and `how` is one of the three valid values.
        unsafe { libc::pthread_sigmask(how, &self.0, &mut before.0) };
        before
    }

    /// A descriptor that gives these signals while they are blocked.
    pub fn listen(&self) -> Result<Listener> {
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        // SAFETY: given -1, `signalfd` opens a new descriptor.
        unsafe { check_fd(libc::signalfd(-1, &self.0, flags)) }.map(Listener)
    }
}

/// The receiving end of some blocked signals.
#[derive(Debug)]
pub struct Listener(OwnedFd);

/// One signal that arrived.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    /// Which.
    pub signal: Signal,
    /// Whether a terminal sent it, to a whole process group.
    pub from_terminal: bool,
}

impl Listener {
    /// The next pending signal, without waiting.
    pub fn next(&self) -> Option<Received> {
        // SAFETY: the record is plain integers, and `read` fills at most its size.
        let (info, read) = unsafe {
            let mut info: libc::signalfd_siginfo = zeroed();
            let read = libc::read(self.0.as_raw_fd(), (&raw mut info).cast(), size_of_val(&info));
            (info, read)
        };
        let signal = Signal::from_named_raw(info.ssi_signo as i32).filter(|_| read > 0)?;
        Some(Received { signal, from_terminal: info.ssi_code == libc::SI_KERNEL })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Calls `start` with every signal blocked, so that a thread or child that it starts takes none.
pub fn with_all_blocked<T>(start: impl FnOnce() -> T) -> T {
    let before = Signals::all().block();
    let started = start();
    before.restore();
    started
}

/// Whether `signal` is ignored, as `nohup` arranges for `SIGHUP`.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: with no new action, `sigaction` only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal.as_raw(), ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Gives the default action to each signal that shells, `nohup` and language runtimes ignore. It
/// would stay ignored across `exec`.
pub fn reset_actions() {
    use Signal as S;
    let job_control = [S::HUP, S::INT, S::QUIT, S::TSTP, S::TTIN, S::TTOU, S::CHILD];
    for signal in job_control.into_iter().chain([S::PIPE, S::XFSZ, S::TERM, S::USR1, S::USR2]) {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal.as_raw(), libc::SIG_DFL) };
    }
}

/// Raises `signal`, and lets it act as [`let_through`] does.
pub fn deliver(signal: Signal) {
    // SAFETY: raising a signal has no memory effect of its own.
    unsafe { libc::raise(signal.as_raw()) };
    let_through(signal);
}

/// Lets a pending `signal` take its action now, though it is blocked. For a stop signal, this
/// returns once the process is continued.
pub fn let_through(signal: Signal) {
    Signals::of([signal]).change_mask(libc::SIG_UNBLOCK).restore();
}

pub(crate) fn unblock_all() {
    Signals::of([]).restore();
}

/// Makes a write to a closed pipe an error, as Rust programs expect.
pub fn ignore_broken_pipes() {
    // SAFETY: ignoring a signal runs none of our code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}

/// Runs `act` in a process with one thread, and interrupts any call in which it waits for longer
/// than `patience`.
pub fn with_alarm<T>(patience: std::time::Duration, act: impl FnOnce() -> T) -> T {
    extern "C" fn ring(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and the records are plain integers.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ring as extern "C" fn(libc::c_int) as usize;
        libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut());
        let (mut alarm, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigaddset(&mut alarm, libc::SIGALRM);
        libc::sigprocmask(libc::SIG_UNBLOCK, &alarm, &mut before);
        libc::alarm(patience.as_secs().max(1) as u32);
        let outcome = act();
        libc::alarm(0);
        libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        outcome
    }
}
