//! Finds out whether a system call gets past the filter, without making it do anything.

use rustix::io::{Errno, Result};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::check;

/// A call with arguments that the kernel rejects, with an error that no filter is likely to give.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each is the call of that name")]
pub enum Call {
    Ptrace,
    Keyctl,
    AddKey,
    Unshare,
    Mount,
    PivotRoot,
    Chroot,
    /// With `CLONE_NEWUSER`.
    Clone,
    Clone3,
}

impl Call {
    /// Its number and first argument. The other arguments are zero.
    fn request(self) -> (libc::c_long, libc::c_long) {
        match self {
            // No process has the id 0.
            Self::Ptrace => (libc::SYS_ptrace, libc::PTRACE_PEEKUSER as _),
            // There is no such operation.
            Self::Keyctl => (libc::SYS_keyctl, 0xffff),
            // The lowest bit is no flag.
            Self::Unshare => (libc::SYS_unshare, (libc::CLONE_NEWUSER | 1).into()),
            // The two flags exclude each other.
            Self::Clone => (libc::SYS_clone, (libc::CLONE_NEWUSER | libc::CLONE_FS).into()),
            // The rest get null pointers.
            Self::AddKey => (libc::SYS_add_key, 0),
            Self::Mount => (libc::SYS_mount, 0),
            Self::PivotRoot => (libc::SYS_pivot_root, 0),
            Self::Chroot => (libc::SYS_chroot, 0),
            Self::Clone3 => (libc::SYS_clone3, 0),
        }
    }

    /// Whether the kernel got as far as looking at the arguments. It is made in a child process,
    /// because a filter may kill whoever makes it.
    pub fn is_reachable(self) -> Result<bool> {
        let (number, first) = self.request();
        // SAFETY: the child makes only system calls, and none of them is given memory of ours.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::prctl(libc::PR_SET_DUMPABLE, 0_usize);
                let outcome =
                    check(libc::syscall(number, first, 0_usize, 0_usize, 0_usize, 0_usize));
                libc::_exit(outcome.map_or_else(Errno::raw_os_error, |_| 0));
            }
            check(child)?
        };
        let ending =
            waitpid(Pid::from_raw(child as i32), WaitOptions::empty())?.ok_or(Errno::CHILD)?.1;
        match (ending.exit_status(), ending.terminating_signal()) {
            (Some(errno), _) => Ok(![0, libc::EPERM, libc::EACCES, libc::ENOSYS].contains(&errno)),
            (_, Some(libc::SIGSYS)) => Ok(false),
            _ => Err(Errno::INTR),
        }
    }
}
