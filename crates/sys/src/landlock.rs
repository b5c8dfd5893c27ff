//! Landlock rulesets. A ruleset refuses every kind of file access that this kernel can refuse.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;

use rustix::io::Result;

use crate::{check, check_fd};

const EXECUTE: u64 = 1 << 0;
const WRITE_FILE: u64 = 1 << 1;
const READ_FILE: u64 = 1 << 2;
const READ_DIR: u64 = 1 << 3;
const MAKE_CHAR: u64 = 1 << 6;
const MAKE_BLOCK: u64 = 1 << 11;
const TRUNCATE: u64 = 1 << 14;
const IOCTL_DEV: u64 = 1 << 15;
const RESOLVE_UNIX: u64 = 1 << 16;
/// Abstract Unix sockets and signals.
const SCOPES: u64 = 0b11;

/// A version of the kernel's Landlock interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abi(u32);

impl Abi {
    /// This kernel's version. Version 1 counts as none: it refuses every rename between folders.
    pub fn probe() -> Option<Self> {
        // SAFETY: the version query reads no memory.
        let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, 1) };
        u32::try_from(version).ok().filter(|version| *version >= 2).map(Self)
    }

    /// The version number.
    pub fn version(self) -> u32 {
        self.0
    }

    /// Whether it can refuse a connection to a Unix socket that was made outside.
    pub fn guards_sockets(self) -> bool {
        self.rights() & RESOLVE_UNIX != 0
    }

    /// Whether it keeps signals and abstract sockets within a sandbox.
    pub fn scopes_signals(self) -> bool {
        self.0 >= 6
    }

    fn rights(self) -> u64 {
        let count = match self.0 {
            ..=2 => 14,
            3..=4 => 15,
            5..=8 => 16,
            9.. => 17,
        };
        (1 << count) - 1
    }
}

/// What is allowed at a path and beneath it.
#[derive(Clone, Copy, Debug)]
pub enum Allow {
    /// Read, list and execute.
    Read,
    /// Write to files that exist.
    Write,
    /// Write to and control devices that exist.
    Devices,
    /// Create, change, move and remove anything but device nodes.
    Change,
    /// Connect to a Unix socket.
    Connect,
    /// Read and execute, for a rule on one file.
    ReadFile,
    /// List folders.
    List,
}

/// Rules that are not yet in force.
#[derive(Debug)]
pub struct Ruleset {
    fd: OwnedFd,
    abi: Abi,
}

impl Ruleset {
    /// A ruleset that allows nothing.
    pub fn new(abi: Abi) -> Result<Self> {
        // Files, network and scopes. A kernel accepts fields that it does not know if they are 0.
        let handled: [u64; 3] = [abi.rights(), 0, if abi.scopes_signals() { SCOPES } else { 0 }];
        // SAFETY: the kernel reads `handled`, at the size given, and opens a new descriptor.
        let fd = unsafe {
            let size = size_of_val(&handled);
            check_fd(libc::syscall(libc::SYS_landlock_create_ruleset, &raw const handled, size, 0))?
        };
        Ok(Self { fd, abi })
    }

    /// Adds a rule.
    pub fn allow(&self, allow: Allow, path: BorrowedFd<'_>) -> Result<()> {
        #[repr(C, packed)]
        struct PathBeneath(u64, i32);

        let rights = self.abi.rights()
            & match allow {
                Allow::Read => EXECUTE | READ_FILE | READ_DIR,
                Allow::Write => WRITE_FILE | TRUNCATE,
                Allow::Devices => WRITE_FILE | TRUNCATE | IOCTL_DEV,
                Allow::Change => !(MAKE_CHAR | MAKE_BLOCK | IOCTL_DEV | RESOLVE_UNIX),
                Allow::Connect => RESOLVE_UNIX,
                Allow::ReadFile => EXECUTE | READ_FILE,
                Allow::List => READ_DIR,
            };
        if rights == 0 {
            return Ok(());
        }
        let rule = PathBeneath(rights, path.as_raw_fd());
        // SAFETY: rule type 1 makes the kernel read one `PathBeneath`.
        check(unsafe {
            libc::syscall(
                libc::SYS_landlock_add_rule,
                self.fd.as_raw_fd(),
                1,
                ptr::from_ref(&rule),
                0,
            )
        })
        .map(drop)
    }

    /// Binds this thread and its future children, for good.
    pub fn enforce(self) -> Result<()> {
        // SAFETY: it takes two integers.
        check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, self.fd.as_raw_fd(), 0) })
            .map(drop)
    }
}
