//! What a sandbox has changed in a workspace that it sees through a private layer.
//!
//! Each path has three versions: the sandbox's, the host's, and the base, which is what the host's
//! was when the sandbox changed it. The workspace is not copied at the start, so a base is taken
//! soon after each change, by [`Review::settle`].

mod apply;
mod bases;
mod git_index;
mod patch;
mod renames;
mod walk;

use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use self::bases::State;
pub(crate) use self::bases::{Bases, FOLDER};
pub use self::patch::Style;
pub use self::renames::Paired;
use self::walk::Walk;
use crate::dir::{Dir, Kind};
use crate::error::{Result, Step};
use crate::layers::{Pins, Stacks, Store};
use crate::merged::Merged;

/// In a top layer: when its sandbox last started.
const SINCE: &str = "since";
/// The bits that count in a comparison. No applied file becomes writable by everyone.
const MODE_BITS: u32 = 0o775;
const MAX_INDEX: u64 = 256 << 20;

/// One version of a path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Version {
    /// A file, a link or a folder.
    pub kind: Kind,
    /// Its permission bits.
    pub mode: u32,
    /// Its length.
    pub len: u64,
    source: Source,
}

#[derive(Clone, Debug)]
enum Source {
    Layer(usize),
    Host,
    Copy(PathBuf),
}

impl Version {
    fn of(state: State, source: Source) -> Self {
        Self { kind: state.kind, mode: state.mode, len: state.len, source }
    }
}

/// A path that the sandbox has changed, and whose change the host does not have.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// From the top of the workspace.
    pub path: PathBuf,
    /// What it was. Where that is not known, what the host has now.
    pub old: Option<Version>,
    /// What the sandbox has made of it.
    pub new: Option<Version>,
    /// Whether the host has changed it too.
    pub conflict: bool,
    /// The host's, when it was compared.
    host: Option<State>,
}

impl Change {
    /// Whether it is inside a git folder.
    pub fn is_gits_own(&self) -> bool {
        self.path.parent().is_some_and(|up| up.iter().any(|name| name == ".git"))
    }
}

/// A workspace, and the stack of layers over it.
#[derive(Debug)]
pub struct Review {
    store: Store,
    stack: Vec<String>,
    bases: Bases,
    sides: Sides,
    _pins: Pins,
}

/// Where versions are read from.
#[derive(Debug)]
struct Sides {
    host: Dir,
    layers: Vec<Dir>,
}

impl Review {
    /// `workspace` is a path with no link in it.
    pub fn open(store: &Store, stack: &[String], workspace: &Path) -> Result<Self> {
        let mut pins = Pins::default();
        store.pin(&Stacks { project: stack.into(), ..Stacks::default() }, &mut pins)?;
        let host = Dir::open(workspace).step_on("open the workspace", workspace)?;
        let layers = stack.iter().map(|id| store.files(id)).collect::<Result<_>>()?;
        let (bases, sides) = (Bases::load(store, stack)?, Sides { host, layers });
        Ok(Self { store: store.clone(), stack: stack.into(), bases, sides, _pins: pins })
    }

    /// Call before the stack is mounted. From now on, a change on the host may go unseen inside.
    pub fn begin(&mut self) -> Result<()> {
        // A workspace that cannot be compared must still be possible to repair from inside.
        if self.settle().is_err() {
            return Ok(());
        }
        let mode = self.sides.host.own_meta().step("examine the workspace")?.mode;
        // The top layer's own folder stands for the workspace's.
        let top = self.sides.layers.first().ok_or(io::ErrorKind::NotFound);
        rustix::fs::fchmod(
            top.step("open a layer")?,
            rustix::fs::Mode::from_raw_mode(mode | 0o700),
        )
        .step("prepare a layer")?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        // Without it every change of the host's counts as unseen, which is safe.
        _ = fs::write(self.since_file(), now.to_string());
        Ok(())
    }

    fn since_file(&self) -> PathBuf {
        self.store.layer(self.stack.first().map_or("", String::as_str)).join(SINCE)
    }

    /// Takes the base of each path that has been changed since the last call.
    pub fn settle(&mut self) -> Result<()> {
        self.walk(None).map(drop)
    }

    /// The changes, with each folder before what is in it.
    pub fn changes(&mut self) -> Result<Vec<Change>> {
        let mut changes = self.walk(Some(Vec::new()))?.unwrap_or_default();
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(changes)
    }

    fn walk(&mut self, changes: Option<Vec<Change>>) -> Result<Option<Vec<Change>>> {
        let mine = Merged::open(&self.store, &self.stack)?;
        let _lock = self.bases.lock().step("lock the review")?;
        let since = fs::read_to_string(self.since_file()).ok().and_then(|it| it.parse().ok());
        let unseen = changes.iter().flat_map(|_| self.bases.paths()).collect();
        let (sides, bases, since) = (&self.sides, &mut self.bases, since.unwrap_or(0));
        let mut walk = Walk { sides, bases, since, changes, unseen };
        let (walked, changes) = (walk.top(&mine), walk.changes);
        // On a full disk the changes can still be shown, applied and discarded.
        _ = self.bases.save();
        walked.map(|()| changes)
    }

    /// A file's contents or a link's target.
    pub fn contents(&self, path: &Path, version: &Version) -> Result<Vec<u8>> {
        self.sides.contents(path, version).step_on("read", path)
    }
}

impl Sides {
    fn open(&self, path: &Path, version: &Version) -> io::Result<Box<dyn Read>> {
        let top = match &version.source {
            Source::Copy(copy) => return Ok(Box::new(fs::File::open(copy)?.take(version.len))),
            Source::Host => &self.host,
            Source::Layer(layer) => &self.layers[*layer],
        };
        let (folder, name) = top.holder(path)?;
        Ok(match version.kind {
            Kind::Link => Box::new(io::Cursor::new(folder.target(name)?.into_vec())),
            _ => Box::new(folder.read(name)?.0.take(version.len)),
        })
    }

    fn contents(&self, path: &Path, version: &Version) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(path, version)?.read_to_end(&mut bytes).map(|_| bytes)
    }

    fn same(
        &self,
        path: &Path,
        one: Option<&Version>,
        other: Option<&Version>,
    ) -> io::Result<bool> {
        let (Some(one), Some(other)) = (one, other) else {
            return Ok(one.is_none() && other.is_none());
        };
        if one.kind != other.kind || one.kind == Kind::Folder {
            return Ok(one.kind == other.kind);
        }
        if path.ends_with(".git/index") && one.len.max(other.len) <= MAX_INDEX {
            return Ok(git_index::same(&self.contents(path, one)?, &self.contents(path, other)?));
        }
        if one.len != other.len || (one.mode ^ other.mode) & MODE_BITS != 0 {
            return Ok(false);
        }
        let mut readers = [self.open(path, one)?, self.open(path, other)?];
        loop {
            let [one, other] = readers.each_mut().map(|reader| {
                let mut chunk = Vec::new();
                reader.take(1 << 20).read_to_end(&mut chunk).map(|_| chunk)
            });
            match (one?, other?) {
                (one, other) if one != other => return Ok(false),
                (one, _) if one.is_empty() => return Ok(true),
                _ => {}
            }
        }
    }
}
