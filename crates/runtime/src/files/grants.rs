//! The workspace and the mounts, and what neither may include.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use bulkhead_jail::layout::Cover;
use bulkhead_plan::{Access, Mount, Plan, Workspace, WorkspaceMode};
use rustix::process::{getegid, geteuid};

use super::{View, is_folder, sockets};
use crate::Home;
use crate::error::{Error, Result, Step, shown};
use crate::paths::{self, Followed};

/// They lead to the host's processes, limits and devices.
const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];
/// What a sandbox keeps of its own when it is granted `/`.
const OWN_FOLDERS: [&str; 6] = ["proc", "sys", "dev", "run", "tmp", "etc"];

/// The workspace, at its real path.
pub struct Project {
    pub path: PathBuf,
    /// What the sandbox can do to the host's files.
    pub access: Access,
    pub reviewed: bool,
}

pub fn add(view: &mut View, plan: &Plan, callers_home: Option<&Path>) -> Result<Option<Project>> {
    let project = plan.workspace.as_ref().map(|it| project(it, callers_home)).transpose()?;
    match &project {
        Some(Project { path, reviewed: true, .. }) => review(view, path)?,
        Some(Project { path, access, .. }) => grant(view, path, path, *access)?,
        None => {}
    }
    let follow = |mount: &Mount| paths::follow(&mount.source).step_on("mount", &mount.source);
    let sources = plan.mounts.iter().map(follow).collect::<Result<Vec<_>>>()?;
    let mounts = || plan.mounts.iter().zip(&sources);
    // A cloned project can bring links with it, so even a read-only workspace counts.
    let writable = mounts().filter(|(mount, _)| mount.access == Access::ReadWrite);
    let mut untrusted: Vec<_> = writable.map(|(_, source)| &*source.real).collect();
    untrusted.extend(project.as_ref().map(|project| &*project.path));

    for (mount, source) in mounts() {
        refuse_planted_link("mount", source, &untrusted)?;
        let kind = fs::metadata(&source.real).step_on("mount", &mount.source)?.file_type();
        if kind.is_socket() {
            sockets::refuse_engine(source, callers_home)?;
        } else if kind.is_block_device() || kind.is_char_device() {
            return Err(refusal(&source.real, "it is a device"));
        }
        grant(view, &source.real, &mount.target, mount.access)?;
    }
    Ok(project)
}

fn project(workspace: &Workspace, callers_home: Option<&Path>) -> Result<Project> {
    let access = match workspace.mode {
        WorkspaceMode::ReadWrite => Access::ReadWrite,
        _ => Access::ReadOnly,
    };
    let path = paths::follow(&workspace.path).step_on("use the workspace", &workspace.path)?.real;
    if !is_folder(&path) {
        return Err(Error::Refused(format!("the workspace {} is not a folder", shown(&path))));
    }
    let listed = listed_home();
    let mut homes =
        [Some(Path::new("/home")), callers_home, listed.as_deref()].into_iter().flatten();
    if !workspace.allow_broad && homes.any(|home| home.starts_with(&path)) {
        return Err(Error::Refused(format!(
            "the workspace {} holds a whole home folder, with its keys; run from a project folder, \
             or add --workspace DIR, --workspace-mode none or --allow-broad-workspace",
            shown(&path)
        )));
    }
    Ok(Project { path, access, reviewed: workspace.mode == WorkspaceMode::Review })
}

fn review(view: &mut View, workspace: &Path) -> Result<()> {
    if workspace.parent().is_none() {
        return Err(refusal(workspace, "a workspace under review cannot span mounts"));
    }
    refuse_kernel_folder(workspace)?;
    view.review(workspace);
    let group = fs::metadata(workspace).step_on("use the workspace", workspace)?.gid();
    if !geteuid().is_root() && group != getegid().as_raw() {
        view.warnings.push(format!(
            "files of the workspace's group ({group}) cannot be changed under review, because it \
             is not your present one; run Bulkhead under `sg` or `newgrp`"
        ));
    }
    Ok(())
}

/// Refuses a host path that leads through a link which a sandbox with `plan` may have made.
pub fn check_host_path(path: &Followed, plan: &Plan) -> Result<()> {
    let mounts = plan.mounts.iter().filter(|mount| mount.access == Access::ReadWrite);
    let granted = mounts.map(|mount| &mount.source).chain(plan.workspace.iter().map(|it| &it.path));
    let granted: Vec<_> = granted.filter_map(paths::real).collect();
    refuse_planted_link("copy", path, &granted.iter().map(PathBuf::as_path).collect::<Vec<_>>())
}

/// The caller's home in `/etc/passwd`, which `$HOME` need not be.
fn listed_home() -> Option<PathBuf> {
    let uid = geteuid().as_raw().to_string();
    let users = paths::read("/etc/passwd", 1 << 20).ok()?;
    users.split(|byte| *byte == b'\n').find_map(|line| {
        let mut fields = line.split(|byte| *byte == b':');
        fields.nth(2).filter(|id| *id == uid.as_bytes())?;
        Some(OsStr::from_bytes(fields.nth(2)?).into())
    })
}

fn refuse_planted_link(verb: &str, source: &Followed, untrusted: &[&Path]) -> Result<()> {
    let escapes = |link: &&PathBuf| {
        untrusted.iter().any(|folder| link.starts_with(folder) && !source.real.starts_with(folder))
    };
    source.links.iter().find(escapes).map_or(Ok(()), |link| {
        Err(Error::Refused(format!(
            "cannot {verb} through {}: a sandbox could have made that link, and it leads out to {}; \
             if you mean that path, name it",
            shown(link),
            shown(&source.real)
        )))
    })
}

fn grant(view: &mut View, source: &Path, target: &Path, access: Access) -> Result<()> {
    let root = Path::new("/");
    if source == root {
        let entries = paths::list(root).step_on("list", root)?;
        for entry in entries
            .iter()
            .filter(|it| it.kind.is_dir() && !OWN_FOLDERS.map(OsStr::new).contains(&&*it.name))
        {
            view.grant(&root.join(&entry.name), &target.join(&entry.name), access);
        }
        return Ok(());
    }
    refuse_kernel_folder(source).map(|()| view.grant(source, target, access))
}

fn refuse_kernel_folder(source: &Path) -> Result<()> {
    let in_shared_memory = source.parent().is_some_and(|parent| parent.starts_with("/dev/shm"));
    if KERNEL_FOLDERS.iter().any(|folder| source.starts_with(folder)) && !in_shared_memory {
        return Err(refusal(source, "it leads to the host's processes, limits or devices"));
    }
    Ok(())
}

pub fn refusal(source: &Path, reason: &str) -> Error {
    Error::Refused(format!("cannot grant {}: {reason}", shown(source)))
}

/// Keeps Bulkhead's own state from the sandbox, both where it is now and where it is by default.
pub fn guard_state(view: &mut View, in_use: Option<&Home>) -> Result<()> {
    let mut homes: Vec<_> =
        [in_use.cloned(), Home::find(), Home::standard()].into_iter().flatten().collect();
    homes.dedup_by(|a, b| a.path() == b.path());
    for home in homes {
        let state = paths::real_or_future(home.path());
        if let Some(within) = view.shown().iter().find(|it| it.source.starts_with(&state)) {
            return Err(refusal(&within.source, "it is Bulkhead's own state (see BULKHEAD_HOME)"));
        }
        if view.places(&state).is_empty() {
            continue;
        }
        // If it did not exist yet, the sandbox could make it, with trust records of its choice.
        match home.create("") {
            Ok(_) => {
                view.protect(&state, &Cover::EmptyFolder);
                view.pin(&state);
            }
            Err(_) if !state.exists() && !view.writable().any(|it| state.starts_with(it)) => {}
            failed => _ = failed.step_on("create", &state)?,
        }
    }
    Ok(())
}
