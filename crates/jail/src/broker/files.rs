//! Changes a file's mode, owner, times or length for the sandbox, if it is in a writable folder.
//! Landlock has no say over the first three, nor before its third version over the last.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use bulkhead_sys::seccomp::{Call, numbers as n};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, Uid};
use rustix::io::{Errno, Result};

use super::Answer;
use crate::caller::{Caller, HERE, descriptor};
use crate::layout::Bare;

const SET_ID: u32 = 0o6000;

/// What a call changes, and how it names the file. Its values follow the name.
#[derive(Clone, Copy)]
pub(super) struct Change(What, Name);

#[derive(Clone, Copy)]
enum What {
    Mode,
    Owner,
    Times,
    Length,
}

#[derive(Clone, Copy)]
enum Name {
    Descriptor,
    Path(AtFlags),
    /// A folder and a path, and the argument with the flags if there is one.
    At(Option<usize>),
}

impl Change {
    pub fn all() -> impl Iterator<Item = (u32, Self)> {
        let follow = Name::Path(AtFlags::empty());
        [
            (n::FCHMOD, Self(What::Mode, Name::Descriptor)),
            (n::FCHMODAT, Self(What::Mode, Name::At(None))),
            (n::FCHMODAT2, Self(What::Mode, Name::At(Some(3)))),
            (n::FCHOWN, Self(What::Owner, Name::Descriptor)),
            (n::FCHOWNAT, Self(What::Owner, Name::At(Some(4)))),
            (n::UTIMENSAT, Self(What::Times, Name::At(Some(3)))),
            (n::TRUNCATE, Self(What::Length, follow)),
            #[cfg(target_arch = "x86_64")]
            (n::CHMOD, Self(What::Mode, follow)),
            #[cfg(target_arch = "x86_64")]
            (n::CHOWN, Self(What::Owner, follow)),
            #[cfg(target_arch = "x86_64")]
            (n::LCHOWN, Self(What::Owner, Name::Path(AtFlags::SYMLINK_NOFOLLOW))),
        ]
        .into_iter()
    }
}

pub(super) fn change(call: &Call, Change(what, name): Change, bare: &Bare) -> Result<Answer> {
    let (caller, arguments) = (Caller::of(call.thread)?, &call.arguments);
    let by_path = |folder, address, flags: AtFlags| match caller.path(address)? {
        path if !path.as_os_str().is_empty() => Ok((caller.reach(folder, &path), flags)),
        _ if flags.contains(AtFlags::EMPTY_PATH) => {
            Ok((descriptor(call.thread, folder), AtFlags::empty()))
        }
        _ => Err(Errno::NOENT),
    };
    let ((path, flags), values) = match name {
        Name::Descriptor => {
            ((descriptor(call.thread, arguments[0]), AtFlags::empty()), &arguments[1..])
        }
        Name::At(_) if arguments[1] == 0 => {
            ((descriptor(call.thread, arguments[0]), AtFlags::empty()), &arguments[2..])
        }
        Name::Path(flags) => (by_path(HERE, arguments[0], flags)?, &arguments[1..]),
        Name::At(flags) => {
            let flags = flags
                .map_or(AtFlags::empty(), |at| AtFlags::from_bits_retain(arguments[at] as u32));
            (by_path(arguments[0], arguments[1], flags)?, &arguments[2..])
        }
    };
    let (file, real) = open(&path, flags)?;
    if !bare.is_writable(&real) && !real.to_string_lossy().starts_with("/memfd:") {
        return Err(Errno::ROFS);
    }
    // This leads to the very file that was judged, and no further if that is a link.
    let file = own_path(&file);
    let id = |value: u64| Some(value as u32).filter(|id| *id != u32::MAX);
    match what {
        What::Mode if values[0] as u32 & SET_ID != 0 && rustix::process::geteuid().is_root() => {
            Err(Errno::PERM)
        }
        What::Mode => fs::chmod(file, Mode::from_raw_mode(values[0] as u32)),
        What::Owner => {
            fs::chown(file, id(values[0]).map(Uid::from_raw), id(values[1]).map(Gid::from_raw))
        }
        What::Times => fs::utimensat(fs::CWD, file, &times(&caller, values[0])?, AtFlags::empty()),
        What::Length => fs::ftruncate(
            fs::open(file, OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty())?,
            values[0],
        ),
    }
    .map(|()| Answer::Done)
}

/// A handle on a file, and where that file really is.
pub(super) fn open(path: &Path, flags: AtFlags) -> Result<(OwnedFd, PathBuf)> {
    let follow =
        if flags.contains(AtFlags::SYMLINK_NOFOLLOW) { OFlags::NOFOLLOW } else { OFlags::empty() };
    let file = fs::open(path, OFlags::PATH | OFlags::CLOEXEC | follow, Mode::empty())?;
    let real = std::fs::read_link(own_path(&file)).map_err(|_| Errno::NAMETOOLONG)?;
    Ok((file, real))
}

pub(super) fn own_path(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn times(caller: &Caller, address: u64) -> Result<Timestamps> {
    let mut bytes = [[0; 8], UTIME_NOW.to_ne_bytes(), [0; 8], UTIME_NOW.to_ne_bytes()];
    if address != 0 {
        caller.read(address, bytes.as_flattened_mut())?;
    }
    let [a, b, c, d] = bytes.map(i64::from_ne_bytes);
    Ok(Timestamps {
        last_access: Timespec { tv_sec: a, tv_nsec: b },
        last_modification: Timespec { tv_sec: c, tv_nsec: d },
    })
}
