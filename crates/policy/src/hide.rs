//! The globs of `files.hide`.

use std::path::Path;

use bulkhead_sys::deferred::near_gate;
use globset::{Glob, GlobBuilder};

use crate::error::quote;

const MAX_LENGTH: usize = 1024;
const MAX_BRACES: usize = 16;

/// Checks a glob. One that could never match is refused, since its owner believes that it hides.
pub(crate) fn glob(text: &str) -> Result<String, String> {
    let refuse = |problem: &str| Err(format!("{} {problem}", quote(text)));
    if text.len() > MAX_LENGTH || text.matches('{').count() > MAX_BRACES {
        return refuse(&format!("has over {MAX_LENGTH} bytes or {MAX_BRACES} pairs of braces"));
    }
    if text.starts_with('!') {
        return refuse("is an exception, which `hide` does not take; narrow the other globs");
    }
    if text.starts_with("~/") || text.split('/').any(|part| part == "..") {
        return refuse("leaves the workspace; a glob is relative to it");
    }
    if text.trim() != text {
        return refuse("starts or ends with a space; write `[ ]` if the name has one");
    }
    if text.as_bytes().windows(2).any(|pair| pair[0] == b'\\' && pair[1].is_ascii_alphanumeric()) {
        return refuse("has a `\\` between folders; write `/`");
    }
    let parts: Vec<_> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if parts.is_empty() {
        return refuse("names no file");
    }
    let root = if text.starts_with('/') || text.starts_with("./") { "/" } else { "" };
    let folder = if text.ends_with('/') { "/" } else { "" };
    let glob = format!("{root}{}{folder}", parts.join("/"));
    match build(&glob) {
        Ok(_) => Ok(glob),
        Err(error) => refuse(&format!("is not a glob: {}", error.kind())),
    }
}

/// The globs that hide, in the workspace `to`, what `glob` hides in the workspace `from`.
pub(crate) fn moved(glob: &str, from: &Path, to: &Path) -> Result<Vec<String>, String> {
    match (to.strip_prefix(from), from.strip_prefix(to)) {
        (Ok(below), Err(_)) => narrow(glob, below),
        (Err(_), Ok(above)) if glob.trim_end_matches('/').contains('/') => {
            let above = above.to_str().ok_or("the workspace's path is not UTF-8")?;
            let above = globset::escape(above).replace('\\', r"\\");
            Ok(vec![format!("/{above}/{}", glob.trim_start_matches('/'))])
        }
        _ => Ok(vec![glob.to_owned()]),
    }
}

/// What is left of `glob` once the workspace is its subfolder `folder`.
fn narrow(glob: &str, folder: &Path) -> Result<Vec<String>, String> {
    let body = glob.trim_end_matches('/');
    let suffix = &glob[body.len()..];
    let anchored = body.contains('/');
    let parts: Vec<_> =
        if anchored { body.trim_start_matches('/').split('/').collect() } else { vec!["**", body] };
    let shown = quote(glob);
    // A `/` in braces or brackets does not split into parts that are globs.
    let globs: Result<Vec<_>, _> = parts.iter().map(|part| build(part)).collect();
    let globs = globs.map_err(|_| {
        format!("{shown} cannot follow --workspace into a subfolder; write it as several globs")
    })?;

    // `reached[n]`: the first n parts match the folders so far.
    let mut reached = vec![false; parts.len() + 1];
    reached[0] = true;
    for name in folder {
        let mut next = vec![false; reached.len()];
        for (index, part) in parts.iter().enumerate() {
            if reached[index] && *part == "**" {
                next[index] = true;
                reached[index + 1] = true;
            } else if reached[index] && near_gate(|| globs[index].compile_matcher()).is_match(name)
            {
                next[index + 1] = true;
            }
        }
        if next[parts.len()] || (next[parts.len() - 1] && parts.last() == Some(&"**")) {
            return Err(format!("{shown} hides the whole folder that --workspace names"));
        }
        reached = next;
    }
    if !anchored {
        return Ok(vec![glob.to_owned()]);
    }
    let rests = (0..parts.len()).filter(|&index| reached[index]);
    Ok(rests.map(|index| format!("/{}{suffix}", parts[index..].join("/"))).collect())
}

fn build(glob: &str) -> Result<Glob, globset::Error> {
    GlobBuilder::new(glob).literal_separator(true).build()
}
