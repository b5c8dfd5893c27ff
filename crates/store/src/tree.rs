//! Measures and removes whole trees.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::fs::{Mode, fchmod, renameat};

use crate::dir::{Dir, Kind};

/// How deeply folders may nest in a tree that is copied, compared or measured.
pub const MAX_DEPTH: usize = 256;
/// What an entry counts for at least, so that a limit on bytes also bounds their number.
const LEAST_BYTES: u64 = 4096;

/// Refuses to go further down.
pub(crate) fn check_depth(path: &Path) -> io::Result<()> {
    match path.components().count() {
        ..=MAX_DEPTH => Ok(()),
        _ => Err(io::Error::other(format!("folders are nested more than {MAX_DEPTH} deep"))),
    }
}

/// The space that a stored folder takes, or `None` if it nests too deeply to tell. It may be in
/// use. `go_on` is asked now and then, and ends the count early by answering no.
pub fn measure(folder: &Path, go_on: &mut dyn FnMut() -> bool) -> Option<u64> {
    let mut count = Count { bytes: 0, entries: 0, linked: HashSet::new(), go_on, stopped: false };
    Dir::stored(folder).map_or(Some(0), |top| count.add(&top, 0).map(|()| count.bytes))
}

struct Count<'a> {
    bytes: u64,
    entries: u64,
    linked: HashSet<u64>,
    go_on: &'a mut dyn FnMut() -> bool,
    stopped: bool,
}

impl Count<'_> {
    fn add(&mut self, folder: &Dir, depth: usize) -> Option<()> {
        (depth <= MAX_DEPTH).then_some(())?;
        for (name, _) in folder.list().unwrap_or_default() {
            self.entries += 1;
            self.stopped |= self.entries.is_multiple_of(1024) && !(self.go_on)();
            if self.stopped {
                break;
            }
            let Ok(Some(found)) = folder.meta(&name) else { continue };
            let is_repeat = found.kind == Kind::File
                && found.links > 1
                && !self.linked.insert(found.identity.1);
            self.bytes += if is_repeat { LEAST_BYTES } else { found.allocated.max(LEAST_BYTES) };
            if found.kind == Kind::Folder
                && let Ok(inner) = folder.folder(&name)
            {
                self.add(&inner, depth + 1)?;
            }
        }
        Some(())
    }
}

/// Removes a stored folder that nothing writes to, however deeply it nests.
pub fn remove(folder: &Path) -> io::Result<()> {
    let top = match Dir::stored(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        top => top?,
    };
    while !empty(&top, &top, 0)? {}
    std::fs::remove_dir(folder)
}

/// What lies too deep is moved up to `top`, for a later pass. Returns whether nothing was.
fn empty(folder: &Dir, top: &Dir, depth: usize) -> io::Result<bool> {
    fchmod(folder, Mode::RWXU)?;
    let mut all = true;
    for (name, kind) in folder.list()? {
        if kind != Kind::Folder {
            folder.remove(&name)?;
        } else if folder.remove_folder(&name).is_err() {
            let inner = folder.folder(&name)?;
            if depth < MAX_DEPTH {
                all &= empty(&inner, top, depth + 1)?;
                folder.remove_folder(&name)?;
            } else {
                fchmod(&inner, Mode::RWXU)?;
                renameat(folder, &name, top, format!("deep-{}", crate::layers::new_id()?))?;
                all = false;
            }
        }
    }
    Ok(all)
}
