//! `mount_setattr`, which changes a whole tree of mounts in one call.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Result;
use rustix::mount::MountAttrFlags;

use crate::check;

/// A change to mounts. Flags that are not named stay as they are.
#[derive(Clone, Copy, Debug)]
pub struct Change<'a> {
    /// Flags to set.
    pub set: MountAttrFlags,
    /// Flags to clear.
    pub clear: MountAttrFlags,
    /// Whether the mounts beneath change too.
    pub recursive: bool,
    /// The user namespace whose id maps the mount's owners go through.
    pub idmap: Option<BorrowedFd<'a>>,
}

impl Change<'_> {
    /// Applies the change to the mount whose root is `mount`, and cuts it off from its peers so
    /// that no later mount of the host's appears in it.
    pub fn apply(self, mount: BorrowedFd<'_>) -> Result<()> {
        let idmap = if self.idmap.is_some() { libc::MOUNT_ATTR_IDMAP } else { 0 };
        let attributes = libc::mount_attr {
            attr_set: u64::from(self.set.bits()) | idmap,
            attr_clr: self.clear.bits().into(),
            propagation: libc::MS_PRIVATE,
            userns_fd: self.idmap.map_or(0, |namespace| namespace.as_raw_fd() as u64),
        };
        let flags = libc::AT_EMPTY_PATH | if self.recursive { libc::AT_RECURSIVE } else { 0 };
        // SAFETY: the kernel reads the empty path and `attributes`, at the size given.
        check(unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                mount.as_raw_fd(),
                c"".as_ptr(),
                flags,
                &raw const attributes,
                size_of_val(&attributes),
            )
        })
        .map(drop)
    }
}
