//! Makes git work inside: with the caller's name, in a worktree or a submodule, and around hidden
//! files.

pub mod config;
mod settings;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bulkhead_jail::layout::Cover;
use bulkhead_plan::Access;

pub use self::settings::configure;
use crate::error::shown;
use crate::files::View;
use crate::paths;

const MAX_INDEX_BYTES: u64 = 1 << 30;
/// What a linked worktree's sandbox must not change in the folder that it shares with others.
const OTHER_CHECKOUTS: [&str; 4] = ["HEAD", "index", "worktrees", "modules"];

/// The real path of the git folder of the checkout at `top`.
pub fn git_folder(top: &Path) -> Option<PathBuf> {
    let dot_git = top.join(".git");
    match paths::read(&dot_git, 8192) {
        Ok(text) => named_path(top, text.strip_prefix(b"gitdir: ")?),
        Err(_) => paths::real(dot_git),
    }
}

fn named_path(base: &Path, text: &[u8]) -> Option<PathBuf> {
    paths::real(base.join(OsStr::from_bytes(text.trim_ascii_end())))
}

/// The top of the checkout that holds `path`, and its git folder.
fn checkout_of(path: &Path) -> Option<(&Path, PathBuf)> {
    path.ancestors().skip(1).find_map(|top| Some((top, git_folder(top)?)))
}

/// Grants the git folder of a worktree or a submodule, and freezes the hooks. Returns that folder.
///
/// `.git` is in the workspace, so a sandbox may have pointed it anywhere. Only a git folder that
/// points back is granted.
pub fn share(view: &mut View, workspace: &Path, access: Access) -> Option<PathBuf> {
    let own = git_folder(workspace)?;
    let mut common = own.as_path();
    if !view.shows(&own) {
        if let Some(main) = main_folder(&own, workspace) {
            common = main;
            view.grant(main, main, access);
            OTHER_CHECKOUTS.iter().for_each(|name| freeze(view, &main.join(name)));
        } else if !is_submodule(&own, workspace) {
            view.warnings.push(format!(
                "git will not work: `.git` leads out of the workspace to {0}, which does not name \
                 this checkout; if you trust it, add --mount {0}:rw",
                shown(&own)
            ));
            return None;
        }
        view.grant(&own, &own, access);
    }
    freeze(view, &common.join("hooks"));
    if common == own {
        freeze_absent_worktrees(view, &own.join("worktrees"));
    }
    Some(own)
}

/// Git would prune the records of checkouts that it cannot see from inside.
fn freeze_absent_worktrees(view: &mut View, records: &Path) {
    for entry in paths::list(records).unwrap_or_default() {
        let record = records.join(entry.name);
        let top =
            paths::read(record.join("gitdir"), 8192).ok().and_then(|it| named_path(&record, &it));
        if top.is_some_and(|top| !view.shows(&top)) {
            freeze(view, &record);
        }
    }
}

/// The shared git folder, if `own` is the git folder of a linked worktree at `workspace`.
fn main_folder<'a>(own: &'a Path, workspace: &Path) -> Option<&'a Path> {
    let main = own.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?;
    let back = paths::read(own.join("gitdir"), 8192).ok()?;
    let top = named_path(own, back.trim_ascii_end().strip_suffix(b"/.git")?)?;
    (top == workspace && main.join("objects").is_dir() && main.join("HEAD").is_file())
        .then_some(main)
}

fn is_submodule(own: &Path, workspace: &Path) -> bool {
    let settings = config::read(&own.join("config"));
    let back = settings.iter().rfind(|setting| setting.key == "core.worktree");
    own.components().any(|part| part.as_os_str() == "modules")
        && back
            .and_then(|back| named_path(own, back.value.as_bytes()))
            .is_some_and(|it| it == workspace)
}

fn freeze(view: &mut View, path: &Path) {
    if paths::real(path).is_some_and(|real| real == path) {
        view.protect(path, &Cover::Freeze);
    }
}

/// Whether the index seems to list a path beneath `folder`. Either answer is safe to act on.
pub fn tracks_files_in(folder: &Path) -> bool {
    let Some((top, own)) = checkout_of(folder) else { return false };
    let prefix = [folder.strip_prefix(top).unwrap_or(folder).as_os_str().as_bytes(), b"/"].concat();
    let index = paths::read(own.join("index"), MAX_INDEX_BYTES).unwrap_or_default();
    index.windows(prefix.len()).any(|window| window == prefix)
}
