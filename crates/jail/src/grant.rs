//! Turns a grant into a detached tree of mounts.
//!
//! Init does this for an ordinary caller. For root the supervisor does, because init is by then a
//! stranger who may not reach the source, and only the host's root can remap its owners.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use bulkhead_plan::Access;
use bulkhead_plan::text::Printable;
use bulkhead_sys::mount::Change;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, fstat, openat2};
use rustix::mount::{MountAttrFlags as Attr, OpenTreeFlags, open_tree};

use crate::error::{Error, Result, Step};
use crate::identity::Lender;
use crate::layout::{Grant, Layout};

/// The change that gives a tree its access, and takes devices and set-id bits from it.
pub(crate) fn restrict(access: Access) -> Change<'static> {
    let mut set = Attr::MOUNT_ATTR_NOSUID | Attr::MOUNT_ATTR_NODEV;
    set.set(Attr::MOUNT_ATTR_RDONLY, access == Access::ReadOnly);
    Change { set, clear: Attr::empty(), recursive: true, idmap: None }
}

/// A detached copy of the mounts at and beneath `source`.
pub(crate) fn copy_tree(source: impl AsFd) -> rustix::io::Result<OwnedFd> {
    use OpenTreeFlags as F;
    open_tree(
        source,
        "",
        F::OPEN_TREE_CLONE | F::OPEN_TREE_CLOEXEC | F::AT_RECURSIVE | F::AT_EMPTY_PATH,
    )
}

/// One tree for each of the layout's grants, in order. A root caller has a `lender`.
pub(crate) fn open_all(layout: &Layout, mut lender: Option<&mut Lender>) -> Result<Vec<OwnedFd>> {
    let open_one = |grant: &Grant| {
        let tree = open(grant).step(format_args!("open {}", grant.source.display()))?;
        let Some(lender) = lender.as_mut().filter(|_| grant.as_owner) else { return Ok(tree) };
        match lend(lender, &tree) {
            // Without the owner's rights a read-only grant only shows less.
            Err(error) if grant.access == Access::ReadWrite => Err(Error::Unenforceable(format!(
                "cannot make {} writable for a sandbox that root starts: that needs an idmapped \
                 mount, which failed ({error}); run Bulkhead as an ordinary user, or use a folder \
                 on ext4, XFS or Btrfs",
                Printable(&grant.source.to_string_lossy())
            ))),
            _ => Ok(tree),
        }
    };
    layout.grants().map(open_one).collect()
}

fn open(grant: &Grant) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let tree =
        copy_tree(openat2(CWD, &grant.source, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)?;
    restrict(grant.access).apply(tree.as_fd())?;
    Ok(tree)
}

fn lend(lender: &mut Lender, tree: &OwnedFd) -> io::Result<()> {
    let stat = fstat(tree)?;
    let idmap = Some(lender.namespace((stat.st_uid, stat.st_gid))?);
    let remap = |recursive| {
        Change { set: Attr::empty(), clear: Attr::empty(), recursive, idmap }.apply(tree.as_fd())
    };
    // A mount beneath may be of a kind that cannot be remapped. It then stays a stranger's.
    Ok(remap(true).or_else(|_| remap(false))?)
}
