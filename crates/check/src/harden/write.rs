//! Which files `harden` may change, and how it replaces them.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use tempfile::NamedTempFile;

use crate::error::{Error, Result};
use crate::input::Request;
use crate::source::{self, Source};

/// The named files, and the folders that were named or hold them. A file elsewhere is only read,
/// whether an `include` or a link leads to it.
pub(super) struct Reach(Vec<PathBuf>);

impl Reach {
    pub fn of(request: &Request) -> Self {
        let named = request.paths.iter().chain(&request.merged);
        let folders = named.clone().filter(|path| path.is_file()).filter_map(|path| path.parent());
        Self(named.map(PathBuf::as_path).chain(folders).filter_map(real).collect())
    }

    pub fn covers(&self, path: &Path) -> bool {
        real(path).is_some_and(|path| self.0.iter().any(|root| path.starts_with(root)))
    }
}

fn real(path: &Path) -> Option<PathBuf> {
    Path::new(".").join(path).canonicalize().ok()
}

pub(super) struct Revision {
    /// `None` for a new file.
    pub before: Option<Rc<Source>>,
    pub after: Rc<Source>,
}

impl Revision {
    pub fn differs(&self) -> bool {
        self.before.as_ref().is_none_or(|before| before.text != self.after.text)
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::in_file(&self.after.name, format!("it cannot be written: {cause}"))
    }

    /// The new contents in a file beside the old, and the name that it is to take.
    fn stage(&self) -> io::Result<(NamedTempFile, PathBuf)> {
        let path = self
            .after
            .path
            .as_ref()
            .ok_or_else(|| io::Error::other("it is no file; save the input first"))?;
        // A link stays a link.
        let target =
            if self.before.is_some() { path.canonicalize()? } else { std::path::absolute(path)? };
        let mut staged = tempfile::Builder::new()
            .prefix(".bulkhead-")
            .tempfile_in(target.parent().unwrap_or(&target))?;
        let mut mode = 0o644;
        if let Some(before) = &self.before {
            if source::read_regular(&target)? != before.encode() {
                return Err(io::Error::other(
                    "it changed while it was being hardened; run this again",
                ));
            }
            let (old, new) = (fs::metadata(&target)?, staged.as_file().metadata()?);
            if (old.uid(), old.gid()) != (new.uid(), new.gid()) {
                fchown(staged.as_file(), Some(old.uid()), Some(old.gid()))?;
            }
            mode = old.mode();
        }
        staged.as_file().set_permissions(Permissions::from_mode(mode))?;
        staged.write_all(&self.after.encode())?;
        staged.as_file().sync_all()?;
        Ok((staged, target))
    }
}

/// Every file is written out before any is replaced, and a new one is in place before its users.
pub(super) fn all(revisions: &[Revision]) -> Result<()> {
    let stage = |own: &Revision| {
        own.stage()
            .map(|(file, target)| (file.into_temp_path(), target))
            .map_err(|cause| own.failed(cause))
    };
    let mut staged =
        revisions.iter().map(|own| Ok((own, stage(own)?))).collect::<Result<Vec<_>>>()?;
    staged.sort_by_key(|(own, _)| own.before.is_some());
    staged.into_iter().try_for_each(|(own, (file, target))| {
        let moved = if own.before.is_some() {
            file.persist(target)
        } else {
            file.persist_noclobber(target)
        };
        moved.map_err(|error| own.failed(error.error))
    })
}
