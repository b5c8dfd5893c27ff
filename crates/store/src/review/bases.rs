//! What each path in the workspace was when the sandbox changed it.
//!
//! A layer's `review` folder holds `bases`, one JSON record a line, and the copies that those name.
//! A later line wins, and so does a higher layer.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::dir::{Kind, Meta};
use crate::error::{Result, Step};
use crate::layers::Store;

pub(crate) const FOLDER: &str = "review";
const LIST: &str = "bases";
const MAX_LIST: u64 = 1 << 30;

/// An entry of the host's, in enough detail to tell whether it has changed since.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct State {
    pub kind: Kind,
    pub mode: u32,
    pub len: u64,
    pub inode: u64,
    pub modified: i64,
    pub changed: i64,
}

impl State {
    /// Sockets and devices count as absent.
    pub fn of(meta: Option<Meta>) -> Option<Self> {
        let Meta { kind, mode, len, identity: (_, inode), modified, changed, .. } = meta?;
        matches!(kind, Kind::File | Kind::Link | Kind::Folder).then_some(Self {
            kind,
            mode,
            len,
            inode,
            modified,
            changed,
        })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Base {
    /// `None` if there was nothing. A folder has a record only once its entries all have one.
    pub state: Option<State>,
    /// Whether the host had changed it since the sandbox started, which the sandbox may not have seen.
    pub late: bool,
    /// The file that holds its contents, or a link's target.
    pub copy: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Line {
    path: Name,
    #[serde(flatten)]
    base: Base,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Name {
    Text(String),
    Bytes(OsString),
}

#[derive(Debug, Default)]
pub(crate) struct Bases {
    known: BTreeMap<PathBuf, Base>,
    /// The top layer's folder, how much of its list has been read, and the lines not yet in it.
    top: PathBuf,
    read: u64,
    unsaved: Vec<u8>,
}

impl Bases {
    pub fn load(store: &Store, stack: &[String]) -> Result<Self> {
        let mut bases = Self::default();
        for id in stack.iter().rev() {
            (bases.top, bases.read) = (store.layer(id).join(FOLDER), 0);
            bases.catch_up().step_on("read", &bases.top)?;
        }
        Ok(bases)
    }

    /// Reads what has been added to the top's list.
    fn catch_up(&mut self) -> io::Result<()> {
        let mut text = Vec::new();
        match File::open(self.top.join(LIST)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            list => {
                let mut list = list?;
                io::Seek::seek(&mut list, io::SeekFrom::Start(self.read))?;
                self.read += list.take(MAX_LIST).read_to_end(&mut text)? as u64;
            }
        }
        // A line that a kill cut short is left out, and its path is looked at again.
        for Line { path, mut base } in
            text.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice)
        {
            base.copy = base.copy.and_then(|copy| Some(self.top.join(copy.file_name()?)));
            let path = match path {
                Name::Text(text) => text.into(),
                Name::Bytes(bytes) => bytes.into(),
            };
            self.known.insert(path, base);
        }
        Ok(())
    }

    /// For records from an archive: each stays in the workspace, and has its own copy or none.
    pub fn check(&self) -> io::Result<()> {
        let mut taken = BTreeSet::from([self.top.join(LIST)]);
        for (path, base) in &self.known {
            let is_own = |copy: &PathBuf| {
                copy.symlink_metadata().is_ok_and(|it| it.is_file()) && taken.insert(copy.clone())
            };
            let is_inside = path.components().all(|it| matches!(it, Component::Normal(_)));
            if !is_inside || !base.copy.as_ref().is_none_or(is_own) {
                return Err(io::Error::other("its review is damaged; export the snapshot again"));
            }
        }
        Ok(())
    }

    /// Keeps other processes from adding to the list, and reads what they have added.
    pub fn lock(&mut self) -> io::Result<File> {
        match fs::create_dir(&self.top) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let lock = File::open(&self.top)?;
        lock.lock().and_then(|()| self.catch_up()).map(|()| lock)
    }

    pub fn get(&self, path: &Path) -> Option<&Base> {
        self.known.get(path)
    }

    /// The paths at which there was something.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.known.iter().filter(|(_, base)| base.state.is_some()).map(|(path, _)| path.clone())
    }

    /// Keeps a copy, for [`Base::copy`].
    pub fn keep(&self, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<PathBuf> {
        let path = self.top.join(crate::layers::new_id()?);
        fill(&mut File::create_new(&path)?).inspect_err(|_| _ = fs::remove_file(&path))?;
        Ok(path)
    }

    pub fn set(&mut self, path: &Path, base: Base) -> io::Result<()> {
        write_line(&mut self.unsaved, path, &base)?;
        self.known.insert(path.into(), base);
        Ok(())
    }

    /// Call with the lock held.
    pub fn save(&mut self) -> io::Result<()> {
        if !self.unsaved.is_empty() {
            let list = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(self.top.join(LIST))?;
            list.write_all_at(&self.unsaved, self.read)?;
            self.read += std::mem::take(&mut self.unsaved).len() as u64;
        }
        Ok(())
    }

    /// Gives a new layer the records of the paths that are `wanted`.
    pub fn carry_to(&self, layer: &Path, wanted: impl Fn(&Path) -> bool) -> io::Result<()> {
        let (folder, mut text) = (layer.join(FOLDER), Vec::new());
        for (path, base) in self.known.iter().filter(|(path, _)| wanted(path)) {
            if text.is_empty() {
                fs::create_dir(&folder)?;
            }
            if let Some((copy, name)) =
                base.copy.as_ref().and_then(|it| Some((it, it.file_name()?)))
            {
                fs::hard_link(copy, folder.join(name))
                    .or_else(|_| fs::copy(copy, folder.join(name)).map(drop))?;
            }
            write_line(&mut text, path, base)?;
        }
        if text.is_empty() { Ok(()) } else { fs::write(folder.join(LIST), text) }
    }
}

/// The newline comes first, to end any line that was cut short.
fn write_line(out: &mut Vec<u8>, path: &Path, base: &Base) -> io::Result<()> {
    let copy = base.copy.as_ref().and_then(|it| it.file_name()).map(PathBuf::from);
    let path =
        path.to_str().map_or_else(|| Name::Bytes(path.into()), |text| Name::Text(text.into()));
    out.write_all(b"\n")?;
    Ok(serde_json::to_writer(out, &Line { path, base: Base { copy, ..base.clone() } })?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_must_stay_in_the_workspace_and_have_a_copy_of_its_own() {
        let top = tempfile::tempdir().unwrap();
        for name in ["one", "two", LIST] {
            fs::write(top.path().join(name), "").unwrap();
        }
        std::os::unix::fs::symlink("one", top.path().join("link")).unwrap();
        let is_sound = |path: &str, copy: &str| {
            let mut bases = Bases { top: top.path().into(), ..Bases::default() };
            for (path, copy) in [("first", "one"), (path, copy)] {
                let base = Base { copy: Some(top.path().join(copy)), ..Base::default() };
                bases.set(path.as_ref(), base).unwrap();
            }
            bases.check().is_ok()
        };
        assert!(is_sound("a/b", "two"));
        for path in ["../b", "a/../../b", "/b"] {
            assert!(!is_sound(path, "two"), "{path}");
        }
        for copy in ["one", "absent", "link", LIST] {
            assert!(!is_sound("a/b", copy), "{copy}");
        }
    }
}
