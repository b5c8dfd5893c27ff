//! Makes `rename` work on a folder from a lower layer, where an unprivileged overlay answers
//! `EXDEV`. While the call waits, the folder is replaced by one that is all in the top layer.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use bulkhead_sys::fork::Fork;
use bulkhead_sys::seccomp::{Call, numbers};
use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, chmodat, chownat,
    fstatfs, mkdirat, openat, renameat, statat, unlinkat, utimensat,
};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, getpid};

use super::root::open_path;
use super::storage::mount_of;
use crate::caller::{Caller, HERE};
use crate::channel::{Channel, borrow_all};
use crate::monitor::CACHE_TIME;

const OVERLAY: u32 = 0x794c_7630;
const MAX_DEPTH: usize = 256;

/// A name in a folder.
type Place = (OwnedFd, CString);

/// Starts a process that prepares for `call`, if that is needed. The call should go on once that
/// has ended. Whatever goes wrong here, the call gets the kernel's own answer.
///
/// A guest takes a name for the folder that it last was, so for one the process lingers until what
/// it has cached is out of date.
pub(super) fn prepare(call: &Call, for_guest: bool) -> Option<Pid> {
    let [from_folder, from, to_folder, to, flags] = match (call.number, call.arguments) {
        (numbers::RENAMEAT2, [a, b, c, d, flags, _]) => [a, b, c, d, flags],
        (numbers::RENAMEAT, [a, b, c, d, ..]) => [a, b, c, d, 0],
        (_, [from, to, ..]) => [HERE, from, HERE, to, 0],
    };
    let flags = RenameFlags::from_bits_retain(flags as u32);
    let caller = Caller::of(call.thread).ok()?;
    let place = |folder, address| locate(&caller, folder, address);

    let from = place(from_folder, from)?;
    if !flags.contains(RenameFlags::EXCHANGE) && !is_stuck(&from) {
        return None;
    }
    let to = place(to_folder, to)?;
    let taken = || statat(&to.0, &to.1, AtFlags::SYMLINK_NOFOLLOW).is_ok();
    if mount_of(&from.0).ok()? != mount_of(&to.0).ok()?
        || flags.contains(RenameFlags::NOREPLACE) && taken()
    {
        return None;
    }
    let moving = [from].into_iter().chain(flags.contains(RenameFlags::EXCHANGE).then_some(to));
    let (folders, names): (Vec<_>, Vec<_>) = moving.filter(is_stuck).unzip();
    names.first()?;
    let (channel, theirs) = Channel::pair().ok()?;
    channel.send(&(names, for_guest), &borrow_all(&folders)).ok()?;
    Fork::default().run(theirs, mover).ok().map(|child| child.pid)
}

/// The place that a path among the call's arguments names.
fn locate(caller: &Caller, folder: u64, address: u64) -> Option<Place> {
    let path = caller.path(address).ok()?;
    let name = CString::new(path.file_name()?.as_bytes()).ok()?;
    Some((open_path(caller.reach(folder, path.parent()?)).ok()?, name))
}

/// Whether it is a folder with a part in a lower layer. Once such a folder also has a part in the
/// top one, which any change gives it, the overlay reports a single link.
fn is_stuck((parent, name): &Place) -> bool {
    let links = || {
        let found = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        FileType::from_raw_mode(found.st_mode).is_dir().then_some(found.st_nlink)
    };
    links().is_some()
        && fstatfs(parent).is_ok_and(|it| it.f_type as u32 == OVERLAY)
        && chownat(parent, name, None, None, AtFlags::SYMLINK_NOFOLLOW).is_ok()
        && links() == Some(1)
}

fn mover(channel: OwnedFd) -> u8 {
    let received = Channel::from(channel).receive::<(Vec<CString>, bool)>();
    let Ok(((names, for_guest), folders)) = received else { return 1 };
    let lifted = folders.iter().zip(&names).try_for_each(|(at, name)| lift(at, name, 0));
    if for_guest {
        // The guest rounds that time up to the ticks of its clock.
        std::thread::sleep(2 * CACHE_TIME);
    }
    u8::from(lifted.is_err())
}

/// Replaces a folder by a new one with the same entries. After a failure it is as it was.
fn lift(parent: &OwnedFd, name: &CStr, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(Errno::LOOP);
    }
    let before = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let spare =
        CString::new(format!(".moving-{}", getpid().as_raw_pid())).map_err(|_| Errno::INVAL)?;
    let open = |name: &CStr| {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        openat(parent, name, flags, Mode::empty())
    };
    mkdirat(parent, &spare, Mode::RWXU)?;
    let lifted = with_owners_rights(parent, name, || {
        let (old, new) = (open(name)?, open(&spare)?);
        move_all(&old, &new, depth)
            .and_then(|()| renameat(parent, &spare, parent, name))
            .inspect_err(|_| _ = move_all(&new, &old, depth))
    });
    if lifted.is_err() {
        _ = unlinkat(parent, &spare, AtFlags::REMOVEDIR);
        return lifted;
    }
    let time = |tv_sec, nanos| Timespec { tv_sec, tv_nsec: nanos as _ };
    let times = Timestamps {
        last_access: time(before.st_atime, before.st_atime_nsec),
        last_modification: time(before.st_mtime, before.st_mtime_nsec),
    };
    chmodat(parent, name, Mode::from_raw_mode(before.st_mode & 0o1777), AtFlags::empty())?;
    utimensat(parent, name, &times, AtFlags::empty())
}

fn move_all(from: &OwnedFd, to: &OwnedFd, depth: usize) -> Result<()> {
    let entries = Dir::read_from(from.as_fd())?.collect::<Result<Vec<_>>>()?;
    for name in entries.iter().map(|it| it.file_name()).filter(|it| ![c".", c".."].contains(it)) {
        let rename = || renameat(from, name, to, name);
        match rename() {
            // A folder must also be writable to get a new parent.
            Err(Errno::XDEV | Errno::ACCESS) => {
                let mode = statat(from, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
                with_owners_rights(from, name, || match rename() {
                    Err(Errno::XDEV) => lift(from, name, depth + 1).and_then(|()| rename()),
                    moved => moved,
                })?;
                chmodat(to, name, Mode::from_raw_mode(mode & 0o1777), AtFlags::empty())?;
            }
            moved => moved?,
        }
    }
    Ok(())
}

/// Opens a folder to its owner for `act`, which replaces or moves it if it succeeds.
fn with_owners_rights(
    parent: &OwnedFd,
    name: &CStr,
    act: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mode = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode & 0o1777;
    if mode & 0o700 == 0o700 {
        return act();
    }
    let set = |mode| chmodat(parent, name, Mode::from_raw_mode(mode), AtFlags::empty());
    set(mode | 0o700)?;
    act().inspect_err(|_| _ = set(mode))
}
