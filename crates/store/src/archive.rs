//! A snapshot as one gzipped tar archive.
//!
//! | Entry | Holds |
//! |---|---|
//! | `snapshot.json` | The version, and where the snapshot came from. It is the first entry. |
//! | `own/…`, `project/…` | Each stack's files, as it shows them. |
//! | `deleted/…`, `replaced/…` | An empty file for each path that the project's stack hides. |
//! | `review/…` | What the workspace's files were when they were changed. |

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Component, Path, PathBuf};

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use tar::{Builder, EntryType, Header};

use crate::dir::{Dir, Kind, Meta, set_mode_and_time};
use crate::error::{Error, Result, Step};
use crate::layers::{Pins, Stacks, Store};
use crate::merged::{Entry, Merged};
use crate::review::{self, Bases};
use crate::tree::check_depth;
use crate::{Snapshot, record};

const MANIFEST: &str = "snapshot.json";
/// Holes are written as zeroes, so a file that is nearly all holes is refused.
const MAX_HOLES: u64 = 4 << 30;
/// For the manifest, and for the headers of one entry.
const MAX_HEADER: u64 = 1 << 20;
const BILLION: i64 = 1_000_000_000;

/// What an archive may expand to.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ImportLimits {
    /// Bytes in all files.
    pub bytes: u64,
    /// Files, folders and links.
    pub entries: u64,
}

impl Default for ImportLimits {
    fn default() -> Self {
        Self { bytes: 32 << 30, entries: 2_000_000 }
    }
}

impl Store {
    /// Writes the snapshot `name` as an archive.
    pub fn export(&self, name: &str, out: impl Write) -> Result<()> {
        let mut pins = Pins::default();
        let mut snapshot = self.snapshot(name, &mut pins)?;
        let Stacks { own, project, .. } = std::mem::take(&mut snapshot.stacks);
        let review = self.layer(&self.new_layer(&mut pins)?);
        let bases = Bases::load(self, &project)?;
        let (own, project) = (Merged::open(self, &own)?, Merged::open(self, &project)?);

        let tar = Builder::new(GzEncoder::new(out, Compression::fast()));
        let mut writer = Writer { tar, linked: HashMap::new(), holes: 0 };
        let written = (|| {
            writer.note(MANIFEST.as_ref(), &record::text(&snapshot)?)?;
            writer.folder(&own, "own", "".as_ref())?;
            writer.linked.clear();
            writer.folder(&project, "project", "".as_ref())?;
            bases.carry_to(&review, |_| true)?;
            if let Ok(review) = Dir::stored(&review.join(review::FOLDER)) {
                for (name, _) in review.list()? {
                    writer.linked.clear();
                    writer.file(&review, &name, &Path::new(review::FOLDER).join(&name))?;
                }
            }
            writer.tar.into_inner()?.finish()?.flush()
        })();
        drop(pins);
        written.step("export the snapshot").and(self.collect())
    }

    /// Reads an archive as the snapshot `name`. Nothing in it is trusted.
    pub fn import(
        &self,
        from: impl Read,
        name: &str,
        limits: ImportLimits,
        replace: bool,
    ) -> Result<()> {
        self.check_snapshot_name(name, replace)?;
        let mut pins = Pins::default();
        let imported = self
            .unpack(from, limits, &mut pins)
            .and_then(|it| self.add_snapshot(name, &it, replace));
        drop(pins);
        imported.and(self.collect())
    }

    fn unpack(&self, from: impl Read, limits: ImportLimits, pins: &mut Pins) -> Result<Snapshot> {
        let allowance = Cell::new(MAX_HEADER);
        let mut archive = tar::Archive::new(Metered(MultiGzDecoder::new(from), &allowance));
        let mut entries = archive.entries().step("read the archive")?;
        let mut manifest = Vec::new();
        let first = entries.next().and_then(io::Result::ok);
        let first = first.filter(|it| *it.path_bytes() == *MANIFEST.as_bytes());
        first.and_then(|mut it| it.read_to_end(&mut manifest).ok()).ok_or_else(|| {
            Error::Refused("that is not an archive from `bulkhead snapshots export`".into())
        })?;
        let mut snapshot: Snapshot = record::parse(&manifest, "the archive")?;

        let (own, project) = (self.new_layer(pins)?, self.new_layer(pins)?);
        let beside = Dir::stored(&self.layer(&project)).step("open a layer")?;
        let review = beside.make_folder(review::FOLDER, 0o700).step("open a layer")?;
        let tops = [self.files(&own)?, self.files(&project)?, review];
        let mut reader = Reader { tops, folders: Vec::new(), left: limits };
        loop {
            allowance.set(MAX_HEADER);
            let Some(mut entry) = entries.next().transpose().step("read the archive")? else {
                break;
            };
            let path = entry.path().step("read the archive")?.into_owned();
            allowance.set(entry.size());
            reader.add(&mut entry, &path).step_on("import", &path)?;
        }
        // The checksum follows the last entry.
        io::copy(&mut archive.into_inner(), &mut io::sink()).step("read the archive")?;
        reader.finish().step("import the archive")?;
        Bases::load(self, std::slice::from_ref(&project))?.check().step("import the archive")?;
        let has_changes = !self.is_empty(&project)?;
        snapshot.stacks = Stacks {
            // A machine is resumed as it is, so only one that was saved here is trusted.
            memory: None,
            own: vec![own],
            project: has_changes.then_some(project).into_iter().collect(),
        };
        Ok(snapshot)
    }
}

struct Writer<W: Write> {
    tar: Builder<W>,
    /// The first path of each file with several names.
    linked: HashMap<u64, PathBuf>,
    holes: u64,
}

impl<W: Write> Writer<W> {
    fn folder(&mut self, folder: &Merged, part: &str, path: &Path) -> io::Result<()> {
        check_depth(path)?;
        let hides = part == "project";
        for Entry { name, kind, folder: holder, .. } in folder.entries()? {
            let path = path.join(&name);
            let (full, meta) = (Path::new(part).join(&path), holder.meta(&name)?);
            match kind {
                Kind::File => self.file(holder, &name, &full)?,
                Kind::Link => {
                    self.tar.append_link(
                        &mut header(EntryType::Symlink, meta),
                        full,
                        holder.target(&name)?,
                    )?;
                }
                Kind::Folder => {
                    self.tar.append_data(
                        &mut header(EntryType::Directory, meta),
                        full,
                        io::empty(),
                    )?;
                    let inner = folder.folder(&name)?;
                    if inner.opaque && hides {
                        self.note(&Path::new("replaced").join(&path), b"")?;
                    }
                    self.folder(&inner, part, &path)?;
                }
                _ if hides => self.note(&Path::new("deleted").join(&path), b"")?,
                _ => {}
            }
        }
        Ok(())
    }

    fn file(&mut self, folder: &Dir, name: &OsStr, path: &Path) -> io::Result<()> {
        let (file, meta) = folder.read(name)?;
        if let Some(first) = self.linked.get(&meta.identity.1) {
            return self.tar.append_link(&mut header(EntryType::Link, Some(meta)), path, first);
        }
        self.linked.extend((meta.links > 1).then(|| (meta.identity.1, path.into())));
        let holes = meta.len.saturating_sub(meta.allocated);
        self.holes += if holes > meta.allocated * 16 { holes } else { 0 };
        if self.holes > MAX_HOLES {
            let path = path.display();
            return Err(io::Error::other(format!(
                "sparse files such as {path} have over 4 GiB of holes"
            )));
        }
        let mut header = header(EntryType::Regular, Some(meta));
        header.set_size(meta.len);
        self.tar.append_data(&mut header, path, file.take(meta.len))
    }

    fn note(&mut self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let mut header = header(EntryType::Regular, None);
        header.set_size(contents.len() as u64);
        self.tar.append_data(&mut header, path, contents)
    }
}

fn header(kind: EntryType, meta: Option<Meta>) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(meta.map_or(0o600, |it| it.mode));
    header.set_mtime(meta.map_or(0, |it| (it.modified / BILLION).max(0) as u64));
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// Fails once it has been asked for more than it is allowed. A long name is read into memory.
struct Metered<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry's header is too large"))?);
        Ok(count)
    }
}

struct Reader {
    /// Where `own`, `project` and `review` go.
    tops: [Dir; 3],
    /// Folders stay open to their owner until the end: which top, the path, the mode and the time.
    folders: Vec<(usize, PathBuf, u32, i64)>,
    left: ImportLimits,
}

impl Reader {
    fn add(&mut self, entry: &mut tar::Entry<'_, impl Read>, full: &Path) -> io::Result<()> {
        let too_much = || {
            io::Error::other(
                "the archive is larger than the limit; --max-size and --max-files raise it",
            )
        };
        self.left.entries = self.left.entries.checked_sub(1).ok_or_else(too_much)?;
        self.left.bytes = self.left.bytes.checked_sub(entry.size()).ok_or_else(too_much)?;
        let (part, path) = split(full)?;
        let top = match part.to_str() {
            Some("own") => 0,
            Some("project" | "deleted" | "replaced") => 1,
            Some(review::FOLDER) => 2,
            _ => return Err(io::Error::other("a snapshot holds no such entry")),
        };
        let (folder, name) = self.tops[top].holder(path)?;
        let header = entry.header();
        let time = i64::try_from(header.mtime()?).unwrap_or_default().saturating_mul(BILLION);
        let (mode, target) = (header.mode()?, entry.link_name()?.unwrap_or_default().into_owned());
        match header.entry_type() {
            EntryType::Regular if part == "deleted" => folder.put_whiteout(name),
            EntryType::Regular if part == "replaced" => folder.folder(name)?.set_opaque(),
            EntryType::Regular => {
                let mut file = folder.create(name, 0o600)?;
                if io::copy(entry, &mut file)? < entry.size() {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                set_mode_and_time(&file, if top == 2 { 0o600 } else { mode }, time)
            }
            _ if top == 2 => Err(io::Error::other("it is not a regular file")),
            EntryType::Directory => {
                self.folders.push((top, path.into(), mode, time));
                folder.make_folder(name, 0o700).map(drop)
            }
            EntryType::Symlink => folder.put_link(name, target.as_os_str()),
            EntryType::Link if split(&target)?.0 == part => {
                let (holder, first) = self.tops[top].holder(split(&target)?.1)?;
                folder.put_same(name, &holder, first)
            }
            _ => Err(io::Error::other("it is not a file, a folder or a link within its part")),
        }
    }

    fn finish(self) -> io::Result<()> {
        for (top, path, mode, time) in self.folders.iter().rev() {
            set_mode_and_time(self.tops[*top].descend(path)?, *mode, *time)?;
        }
        Ok(())
    }
}

/// A path's first name, and the rest.
fn split(path: &Path) -> io::Result<(&OsStr, &Path)> {
    let mut parts = path.components();
    match parts.next() {
        Some(Component::Normal(first))
            if parts.clone().all(|it| matches!(it, Component::Normal(_))) =>
        {
            check_depth(parts.as_path()).map(|()| (first, parts.as_path()))
        }
        _ => Err(io::Error::other("the path leads out of the archive")),
    }
}
