//! Paths, worked out from their spelling.

use std::path::{Component, Path, PathBuf};

use crate::text::UNSET;

/// Folds `.` and `..`. The current folder is the empty path.
pub(crate) fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for part in path.components() {
        match (part, tidy.components().next_back()) {
            (Component::CurDir, _) | (Component::ParentDir, Some(Component::RootDir)) => {}
            (Component::ParentDir, Some(Component::Normal(_))) => drop(tidy.pop()),
            _ => tidy.push(part),
        }
    }
    tidy
}

pub(crate) fn absolute(path: &Path) -> PathBuf {
    tidy(&std::path::absolute(Path::new(".").join(path)).unwrap_or_else(|_| path.to_owned()))
}

/// The host path that a file in `folder` means by `written`. A relative one is part of the project,
/// so a link on it is followed: the project could otherwise hide a mount behind one.
pub(crate) fn on_host(written: &str, folder: &Path) -> String {
    if written.starts_with(['/', '~', UNSET]) || has_drive(written) {
        return written.to_owned();
    }
    let path = absolute(&folder.join(written));
    path.canonicalize().unwrap_or(path).to_string_lossy().into_owned()
}

/// Whether it starts as `C:\` or `C:/` does.
pub(crate) fn has_drive(path: &str) -> bool {
    matches!(path.as_bytes(), [letter, b':', b'\\' | b'/', ..] if letter.is_ascii_alphabetic())
}

pub(crate) fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Whether `path` is `folder` or lies under it.
pub(crate) fn within(path: &str, folder: &str) -> bool {
    Path::new(path).starts_with(folder)
}

/// One spelling for each host path: every home is `~`, and `/var/run` is `/run`.
pub(crate) fn canonical(path: &str) -> String {
    let path = path.replace('\\', "/");
    let path = match path.strip_prefix('~') {
        Some(rest) => format!("/home/user{}", &rest[rest.find('/').unwrap_or(rest.len())..]),
        None if has_drive(&path) => path[2..].to_owned(),
        None => path,
    };
    let path = tidy(Path::new(&path)).to_string_lossy().into_owned();
    let parts: Vec<_> = path.split('/').collect();
    match parts[..] {
        ["", "home" | "Users", _, ref rest @ ..] | ["", "root", ref rest @ ..] => {
            [&["~"], rest].concat().join("/")
        }
        ["", "var", "run", ..] => path["/var".len()..].to_owned(),
        _ => path,
    }
}

/// A path as findings name it.
pub(crate) fn shown(path: &Path) -> String {
    let tidy = tidy(path);
    if tidy.as_os_str().is_empty() { ".".into() } else { tidy.to_string_lossy().into_owned() }
}
