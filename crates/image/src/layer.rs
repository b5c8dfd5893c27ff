//! A stored layer: a list of its entries, and each file's content under the entry's number.

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Timespec, Timestamps, futimens};
use serde::{Deserialize, Serialize};
use tar::EntryType;

use crate::Digest;
use crate::compression::{BUFFER_BYTES, decompress};
use crate::digest::Hashing;
use crate::error::{Result, Step, excerpt, refused};
use crate::limits::{self, Budget};

pub(crate) const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const LIST: &str = "entries";
/// What may come between two files, or after the last. The parser holds it in memory.
pub(crate) const HEADER_BYTES: u64 = 1 << 20;
const PATH_BYTES: usize = 4095;

/// This is a stored format, by the order of its fields and variants.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// Plain names with `/` between them. It is empty for the root.
    pub path: Vec<u8>,
    pub modified: u64,
    pub kind: Kind,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Kind {
    Folder {
        mode: u32,
    },
    File {
        size: u64,
    },
    Link(Vec<u8>),
    HardLink(Vec<u8>),
    /// A device or a FIFO. It replaces what was there with nothing.
    Special,
    /// What lower layers have at this path is gone.
    Whiteout,
    /// What lower layers have in this folder is gone.
    Opaque,
}

pub(crate) fn entries(layer: &Path) -> Result<Vec<Entry>> {
    let list = layer.join(LIST);
    let read = || postcard::from_bytes(&fs::read(&list)?).map_err(io::Error::other);
    read().step_on("read", &list)
}

pub(crate) fn content(layer: &Path, number: usize) -> PathBuf {
    layer.join(number.to_string())
}

/// Unpacks an archive, compressed or not, into an empty folder. Returns the plain archive's digest.
pub(crate) fn unpack(source: impl Read, layer: &Path, budget: &Budget) -> Result<Digest> {
    const STEP: &str = "unpack the archive";
    let allowance = Cell::new(HEADER_BYTES);
    let plain = Rationed(decompress(source).step(STEP)?, &allowance);
    let mut archive = tar::Archive::new(Hashing::new(plain));
    let mut entries = Vec::new();
    for member in archive.entries().step(STEP)? {
        let mut member = member.step(STEP)?;
        let name = excerpt(member.path_bytes());
        budget.spend_file(
            member.path_bytes().len() + member.link_name_bytes().map_or(0, |it| it.len()),
        )?;
        budget.spend_bytes(member.size())?;
        allowance.set(member.size().saturating_add(HEADER_BYTES));
        let entry = take(&mut member, &content(layer, entries.len()));
        entries.extend(entry.map_err(|error| error.within(format_args!("`{name}`")))?);
        io::copy(&mut member, &mut io::sink()).step(STEP)?;
        allowance.set(HEADER_BYTES);
    }
    let list = postcard::to_stdvec(&entries).map_err(io::Error::other);
    list.and_then(|list| fs::write(layer.join(LIST), list)).step_on("write to", layer)?;
    archive.into_inner().finish().step(STEP)
}

/// Owners, extended attributes and set-id bits are left behind.
fn take(member: &mut tar::Entry<'_, impl Read>, content: &Path) -> Result<Option<Entry>> {
    let header = member.header();
    let (kind, modified) = (header.entry_type(), header.mtime().unwrap_or_default());
    if kind == EntryType::XGlobalHeader {
        return Ok(None);
    }
    let mode = header.mode().unwrap_or_default();
    let mut path = clean(&member.path_bytes())?;
    let start = path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
    let target = member.link_name_bytes().unwrap_or_default().into_owned();
    let kind = match kind {
        _ if &path[start..] == OPAQUE => {
            path.truncate(start.saturating_sub(1));
            Kind::Opaque
        }
        _ if path[start..].starts_with(WHITEOUT) => {
            path.drain(start..start + WHITEOUT.len());
            if matches!(&path[start..], b"" | b"." | b"..") {
                return Err(refused!("it is a whiteout that names no file"));
            }
            Kind::Whiteout
        }
        // The owner must be able to read the tree, and later to remove it.
        _ if kind.is_dir() || kind.is_file() && member.path_bytes().ends_with(b"/") => {
            Kind::Folder { mode: mode & 0o1777 | 0o700 }
        }
        _ if path.is_empty() => return Err(refused!("the root must be a folder")),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            write(member, content, mode & 0o777 | 0o400, modified)?;
            Kind::File { size: member.size() }
        }
        EntryType::Symlink if (1..=PATH_BYTES).contains(&target.len()) && !target.contains(&0) => {
            Kind::Link(target)
        }
        EntryType::Link => Kind::HardLink(clean(&target)?),
        EntryType::Char | EntryType::Block | EntryType::Fifo => Kind::Special,
        _ => return Err(refused!("it is of an unknown kind, or a link to nothing")),
    };
    Ok(Some(Entry { path, modified, kind }))
}

fn write(
    member: &mut tar::Entry<'_, impl Read>,
    to: &Path,
    mode: u32,
    modified: u64,
) -> Result<()> {
    let mut notes = member.pax_extensions().ok().flatten().into_iter().flatten().flatten();
    if notes.any(|note| note.key_bytes().starts_with(b"GNU.sparse.")) {
        return Err(refused!("it is a PAX sparse file; make the archive without --sparse"));
    }
    let mut store = || {
        let mut file = BufWriter::with_capacity(BUFFER_BYTES, File::create_new(to)?);
        if io::copy(member, &mut file)? != member.size() {
            return Err(io::Error::other("the archive is cut short"));
        }
        let file = file.into_inner()?;
        file.set_permissions(Permissions::from_mode(mode))?;
        Ok(futimens(file, &times(modified))?)
    };
    store().step("unpack a file")
}

/// Python and make go by a file's time, so it is kept.
pub(crate) fn times(modified: u64) -> Timestamps {
    let time = Timespec { tv_sec: modified.try_into().unwrap_or_default(), tv_nsec: 0 };
    Timestamps { last_access: time, last_modification: time }
}

/// The names in a path, other than `.`.
pub(crate) fn parts(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|part| !matches!(*part, b"" | b"."))
}

fn clean(path: &[u8]) -> Result<Vec<u8>> {
    if parts(path).any(|part| part == b"..") {
        return Err(refused!("a path with `..` could lead out of the image"));
    }
    if path.len() > PATH_BYTES || path.contains(&0) || parts(path).count() > limits::DEPTH {
        return Err(refused!("a path is at most {PATH_BYTES} bytes and {} deep", limits::DEPTH));
    }
    Ok(parts(path).collect::<Vec<_>>().join(&b'/'))
}

/// Fails once more is read than has been allowed.
pub(crate) struct Rationed<'a, R>(pub R, pub &'a Cell<u64>);

impl<R: Seek> Seek for Rationed<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("a header or its padding exceeds 1 MiB"))?);
        Ok(count)
    }
}
