//! Makes layers, records which are in use, and removes the rest.
//!
//! A layer is in use while a record names it or a process has it pinned. Records change under the
//! store's shared lock, and are counted under its exclusive one.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::dir::Dir;
use crate::error::{Error, Result, Step, checked};
use crate::{record, tree};

/// In a layer: the tree that is mounted.
pub(crate) const FILES: &str = "files";
const STACKS: &str = "files.json";
/// A stack that grows past this has its upper layers merged, down to `MERGED_HEIGHT`.
const MAX_HEIGHT: usize = 32;
const MERGED_HEIGHT: usize = 8;

/// The layers of a sandbox or a snapshot, each list from the top down. A sandbox writes to the
/// first of each; a snapshot's are all finished.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stacks {
    /// The home and the temporary folders.
    pub own: Vec<String>,
    /// The changes to a workspace under review.
    pub project: Vec<String>,
    /// A layer with a virtual machine's memory, which goes with exactly these files. A sandbox
    /// has one only until its next start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<String>,
}

impl Stacks {
    /// Both lists.
    pub fn each(&mut self) -> [&mut Vec<String>; 2] {
        [&mut self.own, &mut self.project]
    }

    fn layers(&self) -> impl Iterator<Item = &String> {
        self.own.iter().chain(&self.project).chain(&self.memory)
    }
}

/// Keeps layers from being collected while no record names them.
#[derive(Debug, Default)]
pub struct Pins(Vec<File>);

/// The folder that holds sandboxes, their layers, snapshots and volumes.
#[derive(Clone, Debug)]
pub struct Store(PathBuf);

impl Store {
    /// Its name in Bulkhead's home.
    pub const FOLDER: &str = "store";

    /// The store at `path`, which is made when something is first put in it.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// The folder that holds every layer.
    pub fn layers(&self) -> PathBuf {
        self.0.join("layers")
    }

    /// A layer's folder.
    pub fn layer(&self, id: &str) -> PathBuf {
        self.layers().join(id)
    }

    /// The folders of a top layer that grow with what its sandbox writes.
    pub fn written_to(&self, top: &str) -> [PathBuf; 2] {
        [FILES, crate::review::FOLDER].map(|part| self.layer(top).join(part))
    }

    /// The folder of the sandbox `name`, which need not exist.
    pub fn sandbox(&self, name: &str) -> Result<PathBuf> {
        Ok(self.0.join("sandboxes").join(checked(name)?))
    }

    /// The names of the sandboxes.
    pub fn sandboxes(&self) -> Result<Vec<String>> {
        self.names("sandboxes")
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn names(&self, folder: &str) -> Result<Vec<String>> {
        let path = self.0.join(folder);
        let entries = match fs::read_dir(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
        };
        let entries = entries.step_on("list", &path)?.into_iter();
        let mut names: Vec<_> =
            entries.filter_map(|it| it.file_name().into_string().ok()).collect();
        names.sort_unstable();
        Ok(names)
    }

    pub(crate) fn make(&self, folder: impl AsRef<Path>) -> Result<PathBuf> {
        let path = self.0.join(folder);
        DirBuilder::new().recursive(true).mode(0o700).create(&path).step_on("create", &path)?;
        Ok(path)
    }

    pub(crate) fn lock(&self, take: fn(&File) -> io::Result<()>) -> Result<File> {
        let folder = File::open(self.make("")?);
        folder.and_then(|folder| take(&folder).map(|()| folder)).step_on("lock", &self.0)
    }

    /// A new, empty layer.
    pub fn new_layer(&self, pins: &mut Pins) -> Result<String> {
        let _shared = self.lock(File::lock_shared)?;
        let id = new_id().step("name a layer")?;
        self.make(Path::new("layers").join(&id).join("work"))?;
        self.make(Path::new("layers").join(&id).join(FILES))?;
        self.pin_one(&id, pins).map(|()| id)
    }

    /// Pins every layer of `stacks`.
    pub fn pin(&self, stacks: &Stacks, pins: &mut Pins) -> Result<()> {
        let _shared = self.lock(File::lock_shared)?;
        stacks.layers().try_for_each(|id| self.pin_one(id, pins))
    }

    fn pin_one(&self, id: &str, pins: &mut Pins) -> Result<()> {
        let path = self.layer(checked(id)?);
        let pin = File::open(&path).and_then(|pin| pin.lock_shared().map(|()| pin));
        pins.0.push(pin.step_on("use the layer", &path)?);
        Ok(())
    }

    pub(crate) fn files(&self, id: &str) -> Result<Dir> {
        let path = self.layer(id).join(FILES);
        Dir::stored(&path).step_on("open", &path)
    }

    /// Whether nothing has been written to a layer.
    pub fn is_empty(&self, id: &str) -> Result<bool> {
        let entries = self.files(id)?.list().step("list a layer")?;
        Ok(entries.is_empty())
    }

    /// A sandbox's layers.
    pub fn stacks(&self, sandbox: &str) -> Result<Stacks> {
        let stacks = record::read(&self.sandbox(sandbox)?.join(STACKS))?;
        stacks.ok_or_else(|| Error::Refused(format!("there is no sandbox {sandbox}")))
    }

    /// Gives a sandbox other layers, which must be pinned or its own already.
    pub fn set_stacks(&self, sandbox: &str, stacks: &Stacks) -> Result<()> {
        let _shared = self.lock(File::lock_shared)?;
        record::write_durably(&self.sandbox(sandbox)?.join(STACKS), stacks)
    }

    /// Makes a sandbox's folder in one step, with what `fill` has put in it. Returns it locked,
    /// or `None` if the name is taken.
    pub fn add_sandbox(
        &self,
        name: &str,
        stacks: &Stacks,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Option<File>> {
        let path = self.sandbox(name)?;
        let _shared = self.lock(File::lock_shared)?;
        self.make("sandboxes")?;
        let spare = self.make(Path::new("trash").join(new_id().step("name a folder")?))?;
        let lock = File::open(&spare).and_then(|lock| lock.lock().map(|()| lock));
        let lock = lock.step_on("lock", &spare)?;
        let added =
            record::write(&spare.join(STACKS), stacks).and_then(|()| fill(&spare)).and_then(|()| {
                // A sandbox's folder is never empty, so it is never replaced.
                match fs::rename(&spare, &path) {
                    Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(None),
                    renamed => renamed.step_on("create", &path).map(|()| Some(lock)),
                }
            });
        if !matches!(added, Ok(Some(_))) {
            _ = tree::remove(&spare);
        }
        added
    }

    /// Removes a sandbox's folder, which the caller has locked, and the layers that only it used.
    pub fn remove_sandbox(&self, name: &str) -> Result<()> {
        let thrown = self.throw_away(&self.sandbox(name)?)?;
        tree::remove(&thrown).step_on("remove", &thrown).and_then(|()| self.collect())
    }

    /// Takes a folder out of the store in one step, to where [`Store::collect`] removes it.
    pub(crate) fn throw_away(&self, folder: &Path) -> Result<PathBuf> {
        let thrown = self.0.join("trash").join(new_id().step("name a folder")?);
        // On a full disk there may be no room in the trash.
        if self.make("trash").is_err() || fs::rename(folder, &thrown).is_err() {
            tree::remove(folder).step_on("remove", folder)?;
        }
        Ok(thrown)
    }

    /// Puts a new layer on top of `stack`, whose present top must no longer be mounted. One that
    /// nothing was written to stays on top. Returns the finished layers.
    pub fn seal(&self, stack: &mut Vec<String>, pins: &mut Pins) -> Result<Vec<String>> {
        if stack.first().map(|top| self.is_empty(top)).transpose()? == Some(false) {
            *stack = self.on_top_of(std::mem::take(stack), pins)?;
        }
        Ok(stack.iter().skip(1).cloned().collect())
    }

    /// A stack with a new, empty top over `finished`.
    pub fn on_top_of(&self, finished: Vec<String>, pins: &mut Pins) -> Result<Vec<String>> {
        Ok([vec![self.new_layer(pins)?], self.lowered(finished, pins)?].concat())
    }

    /// The same files in a stack that is low enough to mount.
    pub(crate) fn lowered(
        &self,
        mut finished: Vec<String>,
        pins: &mut Pins,
    ) -> Result<Vec<String>> {
        if finished.len() >= MAX_HEIGHT {
            let upper = finished.len() - MERGED_HEIGHT;
            let merged = self.merge(&finished[..upper], pins)?;
            finished.splice(..upper, [merged]);
        }
        Ok(finished)
    }

    /// Removes the layers that are not in use, and all that was thrown away.
    pub fn collect(&self) -> Result<()> {
        let unclaimed = |path: &Path| File::open(path).ok().filter(|lock| lock.try_lock().is_ok());
        let exclusive = self.lock(File::lock)?;
        // A record that cannot be read may name any layer.
        if let Ok(used) = self.used() {
            let unused = self.names("layers")?.into_iter().filter(|id| !used.contains(id));
            for layer in unused.map(|id| self.layer(&id)) {
                unclaimed(&layer).map(|_lock| self.throw_away(&layer)).transpose()?;
            }
        }
        let trash = self.names("trash")?;
        drop(exclusive);
        for path in trash.iter().map(|name| self.0.join("trash").join(name)) {
            unclaimed(&path)
                .map(|_lock| tree::remove(&path))
                .transpose()
                .step_on("remove", &path)?;
        }
        Ok(())
    }

    fn used(&self) -> Result<BTreeSet<String>> {
        let of_sandboxes =
            self.sandboxes()?.into_iter().map(|it| self.0.join("sandboxes").join(it).join(STACKS));
        let of_snapshots = self.snapshot_names()?.into_iter().map(|it| self.snapshot_file(&it));
        let mut used = BTreeSet::new();
        for path in of_sandboxes.map(Ok).chain(of_snapshots) {
            used.extend(record::read::<Stacks>(&path?)?.iter().flat_map(Stacks::layers).cloned());
        }
        Ok(used)
    }
}

pub(crate) fn new_id() -> io::Result<String> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("{:016x}", u64::from_ne_bytes(bytes)))
}
