//! Withholds the policy and the files that `files.hide` names.

use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_jail::layout::Cover;
use bulkhead_plan::Plan;
use bulkhead_plan::text::Printable;
use bulkhead_sys::deferred::near_gate;
use globset::{GlobBuilder, GlobMatcher};

use super::View;
use crate::error::{Error, Result, Step, shown};
use crate::git;
use crate::paths::{self, Walk};

/// Each one is a mount.
const MAX_HIDDEN: usize = 4096;
/// Python's copy of the public roots. A glob for `*.pem` would break every TLS client with it.
const PUBLIC_ROOTS: &str = "certifi/cacert.pem";

struct Pattern {
    glob: GlobMatcher,
    /// Whether it is matched against the path, and not the name alone.
    anchored: bool,
    folders_only: bool,
    /// How many levels down it can match.
    depth: usize,
}

impl Pattern {
    fn new(text: &str) -> Result<Self> {
        let body = text.trim_end_matches('/');
        let anywhere = body.strip_prefix("**/").filter(|name| !name.contains('/'));
        let body = anywhere.unwrap_or(body);
        let anchored = body.contains('/');
        let glob = GlobBuilder::new(body.trim_start_matches('/'))
            .literal_separator(true)
            .build()
            .map_err(|error| {
            Error::Refused(format!("cannot hide {}", Printable(&error.to_string())))
        })?;
        let bounded = anchored && !body.contains("**");
        let depth = if bounded { body.split('/').count() } else { usize::MAX };
        Ok(Self {
            glob: near_gate(|| glob.compile_matcher()),
            anchored,
            folders_only: text.ends_with('/'),
            depth,
        })
    }

    fn matches(&self, path: &Path, name: &Path, is_folder: impl Fn() -> bool) -> bool {
        self.glob.is_match(if self.anchored { path } else { name })
            && (!self.folders_only || is_folder())
    }
}

/// Returns the real paths of the files that got a stand-in.
pub fn add(view: &mut View, plan: &Plan, workspace: Option<&Path>) -> Result<Vec<PathBuf>> {
    let mut hider = Hider { view, files: Vec::new(), count: 0, linked: Vec::new() };
    for policy in &plan.policy_files {
        hider.hide(policy, true)?;
    }
    for secret in &plan.network.secrets {
        if let bulkhead_plan::secret::Source::File(file) = &secret.source {
            hider.hide(file, true)?;
        }
    }
    if let Some(workspace) = workspace {
        let patterns =
            plan.hide.iter().map(|text| Pattern::new(text)).collect::<Result<Vec<_>>>()?;
        if !patterns.is_empty() {
            hider.hide_matches(workspace, &patterns)?;
        }
        hider.hide_other_names(workspace)?;
    }
    Ok(hider.files)
}

struct Hider<'a> {
    view: &'a mut View,
    files: Vec<PathBuf>,
    count: usize,
    /// The inodes of hidden files that have further hard links.
    linked: Vec<u64>,
}

impl Hider<'_> {
    fn hide_matches(&mut self, workspace: &Path, patterns: &[Pattern]) -> Result<()> {
        let deepest = patterns.iter().map(|pattern| pattern.depth).max().unwrap_or_default();
        let mut walk = Walk::new(workspace);
        while let Some((folder, entries)) = walk.next() {
            let entries = match entries {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                // An earlier sandbox may have locked it, to unlock it once we have passed.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    self.hide(&folder, false)?;
                    continue;
                }
                entries => entries.step_on("look for files to hide in", &folder)?,
            };
            let within = folder.strip_prefix(workspace).unwrap_or(&folder);
            let deeper =
                within.components().count() + 1 < deepest && !folder.ends_with(".git/objects");
            for entry in entries {
                let path = within.join(&entry.name);
                let is_folder = || workspace.join(&path).is_dir();
                let matching =
                    patterns.iter().filter(|it| it.matches(&path, entry.name.as_ref(), is_folder));
                match matching.map(|pattern| pattern.anchored).min() {
                    Some(anchored) if anchored || !path.ends_with(PUBLIC_ROOTS) => {
                        self.hide(&workspace.join(path), anchored)?;
                    }
                    _ if deeper && self.view.shows(&folder) => walk.enter(&folder, &entry),
                    _ if deeper && folder.parent().is_none() => walk.enter(&folder, &entry),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn hide_other_names(&mut self, workspace: &Path) -> Result<()> {
        let inodes = std::mem::take(&mut self.linked);
        if inodes.is_empty() {
            return Ok(());
        }
        let names =
            Walk::find(workspace, |entry| entry.kind.is_file() && inodes.contains(&entry.inode));
        names.iter().try_for_each(|name| self.hide(name, false))
    }

    /// A link hides what it leads to. With `pin`, the rule depends on the path's folders.
    fn hide(&mut self, path: &Path, pin: bool) -> Result<()> {
        let real = match paths::follow(path) {
            Ok(followed) => followed.real,
            Err(_) if path.is_symlink() => return Ok(()),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => return Err(error).step_on("hide", path),
        };
        // A planted link must not blank out the system, or the whole workspace.
        let granted = |(at, shown): &(PathBuf, &super::view::Shown)| {
            shown.asked && (real == path || *at != shown.target) || !path.is_symlink()
        };
        if !self.view.places(&real).iter().any(granted) || self.files.contains(&real) {
            return Ok(());
        }
        let found = fs::symlink_metadata(&real).step_on("hide", &real)?;
        if pin || real != path {
            self.view.pin(&real);
        }
        // Git would take an emptied folder for the deletion of its files.
        if found.is_dir() && git::tracks_files_in(&real) {
            self.view.protect(&real, &Cover::Freeze);
            let entries = paths::list(&real).step_on("hide", &real)?;
            return entries.iter().try_for_each(|entry| match entry.kind.is_symlink() {
                true => Ok(()),
                false => self.hide(&real.join(&entry.name), false),
            });
        }
        self.mask(real, &found)
    }

    fn mask(&mut self, real: PathBuf, found: &Metadata) -> Result<()> {
        self.count += 1;
        if self.count > MAX_HIDDEN {
            return Err(Error::Refused(format!(
                "`hide` matches more than {MAX_HIDDEN} files, such as {}; hide their folder instead",
                shown(&real)
            )));
        }
        self.view.mask(&real, found);
        if found.is_file() {
            self.linked.extend((found.nlink() > 1).then_some(found.ino()));
            self.files.push(real);
        }
        Ok(())
    }
}
