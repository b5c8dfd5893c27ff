//! Copies between two folders, either of which a sandbox may be changing.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::dir::{Dir, Kind, Meta, copy_contents, set_mode_and_time, set_modified};
use crate::error::{Result, Step};
use crate::root::refuse_proc;
use crate::tree::check_depth;

/// What a copy did.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Copied {
    /// Files and links.
    pub files: u64,
    /// Their lengths.
    pub bytes: u64,
    /// The sockets, FIFOs and devices that were left out.
    pub skipped: Vec<PathBuf>,
}

/// Copies the entry `name` of `from` to the entry `as_name` of `to`. A folder is merged into one
/// that is there. Links are copied as links and never followed, and no set-id bit is kept.
pub fn copy(from: &Dir, name: &OsStr, to: &Dir, as_name: &OsStr) -> Result<Copied> {
    let mut copier = Copier { top: to, done: Copied::default(), linked: HashMap::new(), own: None };
    copier.entry(from, name, to, Path::new(as_name)).map(|()| copier.done)
}

struct Copier<'a> {
    top: &'a Dir,
    done: Copied,
    /// Where each file with several names was first copied to.
    linked: HashMap<(u64, u64), PathBuf>,
    /// The copy's first folder. Both sides may show the workspace, so the source may hold it.
    own: Option<(u64, u64)>,
}

impl Copier<'_> {
    fn entry(&mut self, from: &Dir, name: &OsStr, to: &Dir, path: &Path) -> Result<()> {
        let as_name = path.file_name().unwrap_or(path.as_os_str());
        let meta = match from.meta(name).step_on("copy", path)? {
            // It has gone since its folder was listed.
            None if self.own.is_some() => return Ok(()),
            meta => meta.ok_or(rustix::io::Errno::NOENT).step_on("copy", Path::new(name))?,
        };
        let copied = match meta.kind {
            Kind::Folder if self.own == Some(meta.identity) => return Ok(()),
            Kind::Folder => return self.folder(from, name, to, as_name, path),
            Kind::File => self.file(from, name, to, as_name, path),
            Kind::Link => from.target(name).and_then(|target| to.put_link(as_name, &target)),
            _ => {
                self.done.skipped.push(path.into());
                return Ok(());
            }
        };
        self.done.files += 1;
        self.done.bytes += meta.len;
        copied.step_on("copy", path)
    }

    fn folder(
        &mut self,
        from: &Dir,
        name: &OsStr,
        to: &Dir,
        as_name: &OsStr,
        path: &Path,
    ) -> Result<()> {
        let open = || {
            check_depth(path)?;
            let from = from.folder(name)?;
            refuse_proc(&from)?;
            let (meta, is_new) = (from.own_meta()?, to.meta(as_name)?.is_none());
            let to =
                to.make_folder(as_name, meta.mode & 0o777).map_err(|cause| match cause.kind() {
                    ErrorKind::NotADirectory => {
                        io::Error::other("a file or a link is in its place")
                    }
                    _ => cause,
                })?;
            refuse_proc(&to)?;
            io::Result::Ok((from.list()?, from, to.own_meta()?, to, is_new.then_some(meta)))
        };
        let (entries, from, made, to, model) = open().step_on("copy", path)?;
        self.own.get_or_insert(made.identity);
        for (name, _) in entries {
            self.entry(&from, &name, &to, &path.join(&name))?;
        }
        let finish = |it: Meta| set_mode_and_time(&to, made.mode & it.mode, it.modified);
        model.map_or(Ok(()), finish).step_on("copy", path)
    }

    fn file(
        &mut self,
        from: &Dir,
        name: &OsStr,
        to: &Dir,
        as_name: &OsStr,
        path: &Path,
    ) -> io::Result<()> {
        let source = from.read(name)?;
        let meta = source.1;
        if let Some(first) = self.linked.get(&meta.identity) {
            let first = self.top.holder(first.strip_prefix(".").unwrap_or(first));
            if first.and_then(|(folder, first)| to.put_same(as_name, &folder, first)).is_ok() {
                return Ok(());
            }
        }
        self.linked.extend((meta.links > 1).then(|| (meta.identity, path.into())));
        to.put(as_name, meta.mode, |file| {
            copy_contents(&source, file).and_then(|()| set_modified(file, meta.modified))
        })
    }
}
