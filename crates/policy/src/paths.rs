//! Paths and mounts, worked out without a look at the disk.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use bulkhead_plan::{Access, Mount, Volume, check_name};

use crate::Caller;
use crate::error::quote;

const MAX_PATH: usize = 4095;

/// Makes `text` absolute. `base` is free of symbolic links, so a leading `..` can be folded into
/// it. A later one may follow a link, and is left for the kernel.
pub(crate) fn absolute(text: &OsStr, base: &Path, caller: &Caller<'_>) -> Result<PathBuf, String> {
    if text.is_empty() {
        return Err("the path is empty".into());
    }
    if text.len() > MAX_PATH {
        return Err(format!("the path is longer than {MAX_PATH} bytes"));
    }
    let mut parts = Path::new(text).components().peekable();
    let mut path = match parts.next_if(|part| part.as_os_str().as_bytes().starts_with(b"~")) {
        Some(first) if first.as_os_str() == "~" => path_in("HOME", caller)?,
        Some(_) => {
            let shown = quote(text.display());
            return Err(format!("{shown}: `~` stands only for your own home; write the full path"));
        }
        None => {
            let mut path = base.to_owned();
            parts.next_if_eq(&Component::CurDir);
            while parts.next_if_eq(&Component::ParentDir).is_some() {
                path.pop();
            }
            path
        }
    };
    path.extend(parts);
    Ok(path)
}

/// Reads `SRC[:DST][:rw|ro]`.
pub(crate) fn mount(text: &OsStr, base: &Path, caller: &Caller<'_>) -> Result<Mount, String> {
    let mut parts: Vec<_> = text.as_bytes().split(|&byte| byte == b':').collect();
    let access = match parts[..] {
        [_, .., last] if last.eq_ignore_ascii_case(b"rw") => Some(Access::ReadWrite),
        [_, .., last] if last.eq_ignore_ascii_case(b"ro") => Some(Access::ReadOnly),
        _ => None,
    };
    parts.truncate(parts.len() - usize::from(access.is_some()));
    let shown = || quote(text.display());
    let (source, target) = match parts[..] {
        [source] => (source, None),
        [source, target] => (source, Some(OsStr::from_bytes(target))),
        _ => return Err(format!("{} is not of the form SRC[:DST][:rw|ro]", shown())),
    };
    let source = match source.strip_prefix(b"$") {
        Some(rest) => from_variable(rest, caller)?,
        None => absolute(OsStr::from_bytes(source), base, caller)?,
    };
    let target = match target {
        None => source.clone(),
        Some(target) if Path::new(target).is_absolute() => absolute(target, base, caller)?,
        Some(_) => {
            return Err(format!("{}: after `:` comes an absolute path, `rw` or `ro`", shown()));
        }
    };
    if target.components().any(|part| part == Component::ParentDir) {
        return Err(format!(
            "{}: the path inside cannot hold `..`; write SRC:/plain/path",
            shown()
        ));
    }
    if target.parent().is_none() {
        return Err(format!("{}: nothing can be mounted on the sandbox's `/`", shown()));
    }
    Ok(Mount::new(source, target, access.unwrap_or(Access::ReadOnly)))
}

/// Reads `NAME:PATH[:rw|ro]`. `~` is the sandbox's home.
pub(crate) fn volume(text: &str) -> Result<Volume, String> {
    let (name, path, access) = match text.split(':').collect::<Vec<_>>()[..] {
        [name, path] => (name, path, Access::ReadWrite),
        [name, path, last] if last.eq_ignore_ascii_case("rw") => (name, path, Access::ReadWrite),
        [name, path, last] if last.eq_ignore_ascii_case("ro") => (name, path, Access::ReadOnly),
        _ => return Err(format!("{} is not of the form NAME:PATH[:ro]", quote(text))),
    };
    check_name(name)
        .map_err(|rule| format!("{} {rule}; --mount takes a host path", quote(name)))?;
    let in_home = path.strip_prefix("~/").map(|rest| rest.trim_start_matches('/'));
    let target: PathBuf = Path::new(in_home.unwrap_or(path)).components().collect();
    let is_plain = |part| matches!(part, Component::RootDir | Component::Normal(_));
    if (in_home.is_none() && !target.is_absolute())
        || target.file_name().is_none()
        || !target.components().all(is_plain)
        || path.len() > MAX_PATH
    {
        return Err(format!("{}: write a folder inside as /plain/path or ~/path", quote(text)));
    }
    Ok(Volume::new(name, target, access))
}

/// Expands `NAME/rest` or `{NAME}/rest`.
fn from_variable(text: &[u8], caller: &Caller<'_>) -> Result<PathBuf, String> {
    let end = text.iter().position(|&byte| byte == b'/').unwrap_or(text.len());
    let name = String::from_utf8_lossy(&text[..end]);
    let name = name.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(&name);
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(format!("{} is not a variable; write $NAME or $NAME/path", quote(name)));
    }
    let mut path = path_in(name, caller)?.into_os_string();
    path.push(OsStr::from_bytes(&text[end..]));
    absolute(&path, Path::new("/"), caller)
}

/// The message leaves the value out: an untrusted file may have named a secret.
fn path_in(variable: &str, caller: &Caller<'_>) -> Result<PathBuf, String> {
    match (caller.variable)(variable).map(PathBuf::from) {
        Some(path) if path.is_absolute() => Ok(path.components().collect()),
        Some(_) => Err(format!("the variable {} is not an absolute path", quote(variable))),
        None => Err(format!("the variable {} is not set", quote(variable))),
    }
}
