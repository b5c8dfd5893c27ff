//! Keeps a sandbox from choosing where a secret's value comes from. A source is read again while
//! the sandbox runs, and a command runs outside it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use bulkhead_plan::secret::{Secret, Source};

use crate::error::{Error, Result, shown};
use crate::files::View;
use crate::paths;

/// Refuses a command that names something the sandbox can change, and a file behind a link that it
/// can turn elsewhere. The file itself is hidden and pinned.
pub fn check(secrets: &[Secret], view: &View) -> Result<()> {
    for secret in secrets {
        let exposed = match &secret.source {
            Source::Command { words, .. } => {
                words.iter().map(Path::new).find(|it| it.is_absolute() && can_change(view, it))
            }
            Source::File(path) => Some(&**path).filter(|path| can_redirect(view, path)),
            _ => None,
        };
        if let Some(path) = exposed {
            return Err(Error::Refused(format!(
                "the secret {} depends on {}, which the sandbox can replace; move that out of \
                 the workspace and any writable mount",
                secret.name,
                shown(path)
            )));
        }
    }
    Ok(())
}

/// The caller's variable. `PATH` lacks the folders that the sandbox can write to, such as a
/// project's virtualenv.
pub fn variable(name: &str, view: &View) -> Option<OsString> {
    let value = env::var_os(name)?;
    if name != "PATH" {
        return Some(value);
    }
    let is_safe = |folder: &PathBuf| folder.is_absolute() && !can_change(view, folder);
    env::join_paths(env::split_paths(&value).filter(is_safe)).ok()
}

/// Whether the sandbox can change what `path` leads to.
pub fn can_change(view: &View, path: &Path) -> bool {
    is_writable(view, &paths::real_or_future(path)) || can_redirect(view, path)
}

fn can_redirect(view: &View, path: &Path) -> bool {
    let followed = path.ancestors().find_map(|start| paths::follow(start).ok());
    followed.is_some_and(|followed| followed.links.iter().any(|link| is_writable(view, link)))
}

fn is_writable(view: &View, real: &Path) -> bool {
    view.writable().chain(view.foreign.iter().map(PathBuf::as_path)).any(|it| real.starts_with(it))
}
