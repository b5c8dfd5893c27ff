//! Describes files as E2B does, with the metadata that it keeps in extended attributes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use bulkhead_runtime::store::{Kind as Stored, Meta, Root};
use rustix::fs::{OFlags, XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};
use serde_json::{Value, json};

use super::{USER, timestamp};
use crate::manager::{Entry, EntryKind};

const PREFIX: &str = "user.e2b.";
/// For all of one file's names and values.
pub const MAX_METADATA: usize = 4096;

pub type Metadata = BTreeMap<String, String>;

/// Describes the entries of one sandbox.
pub struct Describer<'a> {
    root: &'a Root,
    /// Its user, as we see it.
    own: Option<(u32, u32)>,
}

impl<'a> Describer<'a> {
    pub fn new(root: &'a Root) -> Self {
        let home = root.folder("~".as_ref()).and_then(|home| home.own_meta());
        Self { root, own: home.ok().map(|it| it.owner) }
    }

    pub fn at(&self, path: &Path) -> io::Result<Value> {
        Entry::at(self.root, path).map(|entry| self.describe(&entry))
    }

    /// A link has the type, mode and owner of what it leads to.
    pub fn describe(&self, entry: &Entry) -> Value {
        let file = self.root.open(entry.path.as_ref(), OFlags::PATH, 0).ok();
        let meta = file.as_ref().and_then(|file| Meta::of(file).ok());
        let is_link = entry.kind == EntryKind::Link;
        let kind = match meta.map(|it| it.kind) {
            Some(Stored::Folder) => "FILE_TYPE_DIRECTORY",
            Some(Stored::File) => "FILE_TYPE_FILE",
            _ if is_link => "FILE_TYPE_SYMLINK",
            _ => "FILE_TYPE_UNSPECIFIED",
        };
        let real = file.as_ref().filter(|_| is_link).and_then(|file| self.real(file));
        let target = real.map(|it| it.to_string_lossy().into()).or_else(|| entry.target.clone());
        let is_own = meta.is_none_or(|it| Some(it.owner) == self.own);
        json!({
            "name": entry.name,
            "type": kind,
            "path": entry.path,
            "size": entry.size.to_string(),
            "mode": meta.map_or(0, |it| it.mode & 0o777),
            "permissions": permissions(entry),
            "owner": if is_own { USER } else { "nobody" },
            "group": if is_own { USER } else { "nogroup" },
            "modifiedTime": timestamp(entry.modified_ms),
            "symlinkTarget": target,
            "isSymlink": is_link,
            "metadata": file.as_ref().map(metadata).unwrap_or_default(),
        })
    }

    fn real(&self, file: &File) -> Option<PathBuf> {
        let top = fs::read_link(by_descriptor(self.root)).ok()?;
        Some(Path::new("/").join(fs::read_link(by_descriptor(file)).ok()?.strip_prefix(top).ok()?))
    }
}

fn by_descriptor(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

fn permissions(entry: &Entry) -> String {
    let kind = match entry.kind {
        EntryKind::Folder => 'd',
        EntryKind::Link => 'L',
        EntryKind::File | EntryKind::Other => '-',
    };
    let bits = "rwxrwxrwx".char_indices();
    let bits = bits.map(|(at, letter)| if entry.mode & (0o400 >> at) == 0 { '-' } else { letter });
    [kind].into_iter().chain(bits).collect()
}

fn metadata(file: &File) -> Metadata {
    let (path, mut names, mut value) =
        (by_descriptor(file), [0; 2 * MAX_METADATA], [0; MAX_METADATA]);
    let length = listxattr(&path, &mut names).unwrap_or(0);
    let names = String::from_utf8_lossy(&names[..length]);
    let mut room = MAX_METADATA;
    let pairs = names.split('\0').filter_map(|name| {
        let key = name.strip_prefix(PREFIX)?;
        let length = getxattr(&path, name, &mut value).ok()?;
        room = room.checked_sub(key.len() + length)?;
        Some((key.into(), String::from_utf8_lossy(&value[..length]).into()))
    });
    pairs.collect()
}

/// Replaces all of a file's metadata.
pub fn set_metadata(file: &File, new: &Metadata) -> io::Result<()> {
    for key in metadata(file).keys() {
        fremovexattr(file, format!("{PREFIX}{key}"))?;
    }
    for (key, value) in new {
        fsetxattr(file, format!("{PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}
