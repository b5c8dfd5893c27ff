//! A sandbox's files, used from outside with its own rights. Paths and links resolve as they do
//! inside, so none leads to the host.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use bulkhead_plan::Tool;
use bulkhead_runtime::store::{Dir, Kind as Stored, Meta, Root, copy};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::Serialize;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;
use utoipa::ToSchema;

use super::{Access, blocking};
use crate::error::{Error, Kind, Result};

const CHUNK: usize = 512 << 10;
const MAX_ENTRIES: usize = 100_000;
/// What uploads may write between two counts of the disk.
const STRIDE: u64 = 64 << 20;
/// What a new file or folder counts for at least.
const BLOCK: u64 = 4096;
/// A snapshot waits for an upload, so one that stalls for this long is ended.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum EntryKind {
    File,
    Folder,
    Link,
    Other,
}

/// One name in a folder. A link is not followed.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Entry {
    pub name: String,
    pub path: String,
    pub kind: EntryKind,
    pub size: u64,
    pub mode: u32,
    pub modified_ms: i64,
    /// What a link leads to.
    pub target: Option<String>,
}

impl Entry {
    fn of(path: &Path, meta: &Meta, target: Option<String>) -> Self {
        let kind = match meta.kind {
            Stored::File => EntryKind::File,
            Stored::Folder => EntryKind::Folder,
            Stored::Link => EntryKind::Link,
            _ => EntryKind::Other,
        };
        let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into();
        let path = path.components().collect::<std::path::PathBuf>().to_string_lossy().into();
        let (size, mode, modified_ms) = (meta.len, meta.mode, meta.modified / 1_000_000);
        Self { name, path, kind, size, mode, modified_ms, target }
    }

    /// `path` is that of an entry in `folder`.
    fn within(folder: &Dir, path: &Path) -> io::Result<Self> {
        let name = path.file_name().ok_or(Errno::INVAL)?;
        let meta = folder.meta(name)?.ok_or(Errno::NOENT)?;
        let target = (meta.kind == Stored::Link).then(|| folder.target(name).ok()).flatten();
        Ok(Self::of(path, &meta, target.map(|it| it.to_string_lossy().into())))
    }

    pub fn beneath(root: &Root, path: &Path, depth: u32) -> io::Result<Vec<Self>> {
        let mut found = Vec::new();
        walk(&root.folder(path)?, path, depth.min(64), &mut found).map(|()| found)
    }

    pub fn at(root: &Root, path: &Path) -> io::Result<Self> {
        match path.parent().filter(|_| path.file_name().is_some()) {
            Some(parent) => Self::within(&root.folder(parent)?, path),
            None => Ok(Self::of(path, &root.folder(path)?.own_meta()?, None)),
        }
    }
}

impl Access {
    /// Does `work` on the absolute form of `path`. The audit log and errors have `verb`.
    pub async fn on_path<T: Send + 'static>(
        &self,
        verb: &'static str,
        path: &str,
        work: impl FnOnce(bulkhead_runtime::kept::Files, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.permit(Tool::Files).await?;
        if path.len() > 4096 {
            return Kind::BadRequest.fail("a path may have 4096 bytes");
        }
        let path = path.to_owned();
        self.run(move |this| {
            let files = this.kept.files(&format!("{verb} {path}"))?;
            let absolute = files.root.absolute(path.as_ref());
            let done = work(files, &absolute).map_err(|cause| Error::of_file(verb, &path, &cause));
            this.wrote().and(done)
        })
        .await
    }

    pub async fn stat(&self, path: &str) -> Result<Entry> {
        self.on_path("look at", path, |files, path| Entry::at(&files.root, path)).await
    }

    /// A folder's entries, each followed by its own down to `depth`.
    pub async fn list(&self, path: &str, depth: u32) -> Result<Vec<Entry>> {
        self.on_path("list", path, move |files, path| Entry::beneath(&files.root, path, depth))
            .await
    }

    /// Makes a folder with its parents, and says whether it is new.
    pub async fn make_folder(&self, path: &str) -> Result<(Entry, bool)> {
        self.permit(Tool::Files).await?;
        self.take_room(BLOCK).await?;
        self.on_path("make", path, |files, path| {
            let is_new = files.root.folder(path).is_err();
            Ok((Entry::of(path, &files.root.make_folders(path)?.own_meta()?, None), is_new))
        })
        .await
    }

    /// Moves a file or a folder, by a copy if it leaves its mount. Missing parents are made.
    pub async fn rename(&self, from: &str, to: &str) -> Result<Entry> {
        let attempt = |copies: bool| {
            let to = to.to_owned();
            self.on_path("move", from, move |files, from| {
                relocate(&files.root, from, &files.root.absolute(to.as_ref()), copies)
            })
        };
        let mut copies = false;
        loop {
            match attempt(copies).await? {
                Ok(entry) => return Ok(entry),
                Err(bytes) => copies = self.take_room(bytes).await.map(|()| true)?,
            }
        }
    }

    /// Removes a file, or a folder with all that is in it.
    pub async fn remove_path(&self, path: &str) -> Result<()> {
        self.on_path("remove", path, |files, path| files.root.remove_all(path)).await
    }

    /// A file's size and contents.
    pub async fn download(
        &self,
        path: &str,
    ) -> Result<(u64, impl Stream<Item = io::Result<Bytes>> + Send + use<>)> {
        let (file, size) = self.open_file(path).await?;
        Ok((size, self.contents(file, size)))
    }

    /// A file to read, and its size.
    pub async fn open_file(&self, path: &str) -> Result<(File, u64)> {
        self.on_path("read", path, |files, path| {
            regular(files.root.open(path, OFlags::RDONLY, 0)?)
        })
        .await
    }

    /// Its next `size` bytes.
    pub fn contents(
        &self,
        file: File,
        size: u64,
    ) -> impl Stream<Item = io::Result<Bytes>> + Send + use<> {
        let room = CHUNK.min(size as usize + 1);
        let contents =
            ReaderStream::with_capacity(tokio::fs::File::from_std(file).take(size), room);
        contents.take_until(self.gone.clone().cancelled_owned())
    }

    /// Writes a file in place, with its parents. What has arrived stays if the rest does not.
    pub async fn upload(
        &self,
        path: &str,
        contents: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Entry> {
        self.upload_and(path, contents, |_| Ok(())).await
    }

    /// The same, and then does `finish` to the file.
    pub async fn upload_and(
        &self,
        path: &str,
        contents: impl Stream<Item = Result<Bytes>>,
        finish: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<Entry> {
        self.permit(Tool::Files).await?;
        let mut contents = std::pin::pin!(contents);
        let mut next = async || {
            let next =
                self.gone.run_until_cancelled(tokio::time::timeout(PATIENCE, contents.next()));
            let stalled = |_| Kind::TooSlow.because("the upload has stalled for a minute");
            let chunk = next.await.ok_or_else(|| self.why_gone())?.map_err(stalled)?.transpose()?;
            self.take_room(chunk.as_ref().map_or(0, Bytes::len) as u64).await.map(|()| chunk)
        };
        // The old contents go only once there are new ones, and room for them.
        self.take_room(BLOCK).await?;
        let mut chunk = next().await?;
        let (files, mut file, absolute) = self
            .on_path("write", path, |files, path| {
                files.root.make_folders(path.parent().ok_or(Errno::ISDIR)?)?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
                let (file, _) = regular(files.root.open(path, flags, 0o644)?)?;
                Ok((files, file, path.to_owned()))
            })
            .await?;
        let failed = |cause| Error::of_file("write", path, &cause);
        while let Some(bytes) = chunk {
            let writing = blocking(move || Ok(file.write_all(&bytes).map(|()| file)));
            let (written, more) = tokio::join!(writing, next());
            (file, chunk) = (written?.map_err(failed)?, more?);
        }
        finish(&file).map_err(failed)?;
        let entry = Entry::of(&absolute, &Meta::of(file).map_err(failed)?, None);
        drop(files);
        self.wrote().map(|()| entry)
    }

    /// The keeper watches the disk only while processes run, so it does not see an upload.
    async fn take_room(&self, bytes: u64) -> Result<()> {
        let mut room = self.room.lock().await;
        if *room < bytes {
            *room = self.run(|this| Ok(this.kept.room()?)).await?.min(STRIDE.max(bytes));
        }
        let full = "no space is left under the sandbox's disk limit; remove files";
        *room = room.checked_sub(bytes).ok_or_else(|| Kind::NoSpace.because(full))?;
        Ok(())
    }
}

/// The inner error is the room that a copy would need, where only one will do.
fn relocate(root: &Root, from: &Path, to: &Path, copies: bool) -> io::Result<Result<Entry, u64>> {
    let (up, name) = from.parent().zip(from.file_name()).ok_or(Errno::INVAL)?;
    let (new_up, new_name) = to.parent().zip(to.file_name()).ok_or(Errno::INVAL)?;
    let source = Entry::at(root, from)?;
    let (up, new_up) = (root.folder(up)?, root.make_folders(new_up)?);
    match up.rename(name, &new_up, new_name) {
        Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices && copies => {
            copy(&up, name, &new_up, new_name).map_err(io::Error::other)?;
            root.remove_all(from)?;
        }
        Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices => {
            let inner = (source.kind == EntryKind::Folder).then(|| Entry::beneath(root, from, 64));
            let all = inner.transpose()?.into_iter().flatten().chain([source]);
            return Ok(Err(all.fold(0, |sum, it| it.size.max(BLOCK).saturating_add(sum))));
        }
        moved => moved?,
    }
    Entry::at(root, to).map(Ok)
}

fn regular(file: File) -> io::Result<(File, u64)> {
    match Meta::of(&file)? {
        meta if meta.kind == Stored::File => Ok((file, meta.len)),
        meta if meta.kind == Stored::Folder => Err(Errno::ISDIR.into()),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

fn walk(folder: &Dir, path: &Path, depth: u32, found: &mut Vec<Entry>) -> io::Result<()> {
    for (name, kind) in folder.list()? {
        if found.len() >= MAX_ENTRIES {
            return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries")));
        }
        // An entry may go meanwhile, and a folder may be closed to the sandbox.
        found.extend(Entry::within(folder, &path.join(&name)));
        if let Some(Ok(inner)) = (depth > 1 && kind == Stored::Folder).then(|| folder.folder(&name))
        {
            walk(&inner, &path.join(&name), depth - 1, found)?;
        }
    }
    Ok(())
}
