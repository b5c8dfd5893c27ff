//! What an init needs to know about, and do to, all its descendants.

use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, waitid};

/// Totals over the children that were waited for, and theirs.
#[derive(Clone, Copy, Debug)]
pub struct ChildUsage {
    /// User and system time.
    pub cpu: Duration,
    /// The largest resident size of any one of them.
    pub peak_bytes: u64,
    /// Whether any of them dirtied a page of a file on a disk.
    pub wrote_to_disk: bool,
}

/// Reads the totals so far.
pub fn child_usage() -> ChildUsage {
    // SAFETY: the record is plain integers, and `getrusage` only fills it in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let time = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    };
    ChildUsage {
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        peak_bytes: usage.ru_maxrss as u64 * 1024,
        wrote_to_disk: usage.ru_oublock > 0,
    }
}

/// The units of `/proc/PID/stat`. Before Linux 6.4 `rustix` reads these from `/proc/self/auxv`,
/// which init has closed to itself, and panics.
pub fn tick_rate_and_page_size() -> (u64, u64) {
    // SAFETY: the calls only read what the kernel gave the process at its start.
    unsafe { (libc::getauxval(libc::AT_CLKTCK), libc::getauxval(libc::AT_PAGESZ)) }
}

/// Leads a new session. Early gVisor returns 0 from this call, which `rustix` takes for a pid.
pub fn start_session() -> rustix::io::Result<Pid> {
    // SAFETY: the call takes no argument.
    crate::check(unsafe { libc::setsid() }).map(|_| getpid())
}

/// Whether we have any child, dead or alive.
pub fn has_children() -> bool {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let any_kind = WaitIdOptions::from_bits_retain(libc::__WALL as u32);
    !matches!(waitid(WaitId::All, peek | any_kind), Err(Errno::CHILD))
}

/// Kills every other process in our PID namespace. Does nothing unless we are its init.
pub fn kill_namespace() {
    signal_namespace(Signal::KILL);
}

/// Signals every other process in our PID namespace. Does nothing unless we are its init.
pub fn signal_namespace(signal: Signal) {
    // All of them descend from init, and the call walks every process on the machine.
    if has_children() && getpid().is_init() {
        // SAFETY: sending a signal has no effect on our memory.
        unsafe { libc::kill(-1, signal.as_raw()) };
    }
}

/// Runs `act` while this thread, which is root's, has the file rights of user and group `id`.
pub fn with_file_rights_of<T>(id: u32, act: impl FnOnce() -> T) -> rustix::io::Result<T> {
    struct Restore(i32, i32);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: these calls change only the thread's credentials.
            unsafe { (libc::setfsuid(self.0 as u32), libc::setfsgid(self.1 as u32)) };
        }
    }
    // SAFETY: as above. Neither reports a failure, but each returns the id that it found.
    let (_restore, found) = unsafe {
        (Restore(libc::setfsuid(id), libc::setfsgid(id)), [libc::setfsuid(id), libc::setfsgid(id)])
    };
    if found == [id as i32; 2] { Ok(act()) } else { Err(Errno::PERM) }
}
