//! Looks at the arguments of a call that the filter has handed over. The caller can change them
//! afterwards, so what is decided from them must be done with our copy, or be harmless.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::io::{Errno, Result};

/// `AT_FDCWD`, as an argument.
pub(crate) const HERE: u64 = -100_i64 as u64;

pub(crate) struct Caller {
    thread: u32,
    memory: File,
}

impl Caller {
    pub fn of(thread: u32) -> Result<Self> {
        let memory = File::open(format!("/proc/{thread}/mem")).map_err(|_| Errno::PERM)?;
        Ok(Self { thread, memory })
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.memory.read_exact_at(bytes, address).map_err(|_| Errno::FAULT)
    }

    pub fn path(&self, address: u64) -> Result<PathBuf> {
        let mut bytes = [0; 4096];
        let length = self.memory.read_at(&mut bytes, address).map_err(|_| Errno::FAULT)?;
        let path = CStr::from_bytes_until_nul(&bytes[..length]).map_err(|_| Errno::NAMETOOLONG)?;
        Ok(OsStr::from_bytes(path.to_bytes()).into())
    }

    /// A path by which we reach what `path` means to the caller, from its descriptor `folder`.
    pub fn reach(&self, folder: u64, path: &Path) -> PathBuf {
        match path.strip_prefix("/proc/self") {
            Ok(own) => Path::new(&format!("/proc/{}", self.thread)).join(own),
            Err(_) if path.as_os_str().is_empty() => descriptor(self.thread, folder),
            Err(_) => descriptor(self.thread, folder).join(path),
        }
    }
}

/// A path to one of a thread's descriptors.
pub(crate) fn descriptor(thread: u32, number: u64) -> PathBuf {
    match number as i32 {
        number if number == HERE as i32 => format!("/proc/{thread}/cwd").into(),
        number => format!("/proc/{thread}/fd/{number}").into(),
    }
}
