//! Reads and writes a sandbox's files from outside.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bulkhead_plan::Plan;
use bulkhead_store::{Copied, Dir, Root, copy};

use super::Kept;
use super::place::Turn;
use super::protocol::{Reply, Request, unexpected};
use crate::error::{Error, Result, Step};
use crate::{Options, files, image, paths};

/// A sandbox's files. No snapshot, restore or removal happens while this lives.
#[derive(Debug)]
pub struct Files {
    /// Its root folder.
    pub root: Root,
    _turn: Turn,
}

/// Opens a folder on one side of a copy.
type Side<'a> = &'a dyn Fn(&Path) -> io::Result<Dir>;

impl Kept {
    /// Opens its files, and records `purpose` in its audit log. It is started if need be.
    pub fn files(&self, purpose: &str) -> Result<Files> {
        loop {
            self.keeper(&Request::Wake)?;
            let turn = self.place.shared_turn()?;
            // It may have been stopped in between.
            let Some(keeper) = self.place.connect() else { continue };
            keeper.tell(&Request::OpenRoot(purpose.into()), &[])?;
            let (Reply::Root { stranger, folder, home }, mut fds) = keeper.reply()? else {
                return Err(unexpected());
            };
            return Ok(Files {
                root: Root::new(
                    fds.pop().ok_or_else(unexpected)?,
                    stranger,
                    folder.into(),
                    home.into(),
                ),
                _turn: turn,
            });
        }
    }

    /// Copies a file or a folder of the host's into it, by the rules of `docker cp`.
    pub fn copy_in(&self, host: &Path, inside: &Path) -> Result<Copied> {
        let (plan, files) =
            (self.place.record()?.plan, self.files(&format!("copy to {}", inside.display()))?);
        transfer(
            &|path| on_host(path, &plan),
            host,
            &|path| files.root.folder(path),
            &files.root.absolute(inside),
        )
    }

    /// Gives a new sandbox's stored folders what its image has in their places.
    pub(super) fn fill(&self, plan: &Plan, options: &Options) -> Result<()> {
        let image = if plan.stored.is_empty() { None } else { image::Root::of(plan, options)? };
        for folder in &plan.stored {
            if let Some(source) = image.as_ref().and_then(|image| image.filled_folder(folder)) {
                let files = self.files(&format!("copy the image's {}", folder.display()))?;
                transfer(&Dir::open, &source.join("."), &|path| files.root.folder(path), folder)?;
            }
        }
        Ok(())
    }

    /// Copies a file or a folder of its own to the host, likewise.
    pub fn copy_out(&self, inside: &Path, host: &Path) -> Result<Copied> {
        let (plan, files) =
            (self.place.record()?.plan, self.files(&format!("copy from {}", inside.display()))?);
        transfer(
            &|path| files.root.folder(path),
            &files.root.absolute(inside),
            &|path| on_host(path, &plan),
            host,
        )
    }
}

/// A folder of the host's, unless the sandbox may have chosen where its path leads.
fn on_host(path: &Path, plan: &Plan) -> io::Result<Dir> {
    let followed = paths::follow(&Path::new(".").join(path))?;
    files::check_host_path(&followed, plan)
        .map_err(|refusal| io::Error::new(ErrorKind::InvalidInput, refusal))?;
    Dir::open(&followed.real)
}

fn transfer(from: Side<'_>, source: &Path, to: Side<'_>, destination: &Path) -> Result<Copied> {
    let ends = |path: &Path, end: &[u8]| path.as_os_str().as_bytes().ends_with(end);
    let open =
        |side: Side<'_>, verb, path: &Path| side(path).map_err(|cause| refusal(cause, verb, path));
    let split = |path: &Path| {
        path.parent().zip(path.file_name()).map(|(up, name)| (up.to_owned(), name.to_owned()))
    };
    let here = || OsString::from(".");

    // `folder/.` stands for the folder's contents, and `link/` for the folder behind the link.
    let own = split(source).filter(|_| !ends(source, b"/."));
    let (from, name) = match own.clone().filter(|_| !ends(source, b"/")) {
        Some((parent, name)) => (open(from, "read", &parent)?, name),
        None => (open(from, "read", source)?, here()),
    };
    let found = from
        .meta(&name)
        .and_then(|it| it.ok_or(rustix::io::Errno::NOENT.into()))
        .step_on("copy", source)?;
    let is_folder = found.kind == bulkhead_store::Kind::Folder;
    let (to, as_name) = match (to(destination), split(destination)) {
        (Ok(folder), _) => (folder, own.map_or_else(here, |(_, name)| name)),
        (Err(cause), Some((parent, name)))
            if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
                && (is_folder || !ends(destination, b"/")) =>
        {
            (open(to, "write to", &parent)?, name)
        }
        (Err(cause), _) => return Err(refusal(cause, "write to", destination)),
    };
    Ok(copy(&from, OsStr::new(&name), &to, &as_name)?)
}

fn refusal(cause: io::Error, verb: &str, path: &Path) -> Error {
    cause.downcast().unwrap_or_else(|source| Error::Io {
        step: format!("{verb} {}", crate::error::shown(path)),
        source,
    })
}
