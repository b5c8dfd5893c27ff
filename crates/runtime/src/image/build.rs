//! Runs set-up commands as a mapped root in a copy of an image, and saves what they changed.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use bulkhead_image::{Amendments, Draft, Image, Limits, Reference};
use bulkhead_jail::layout::{Cover, Grant, Layout, Node, Placed};
use bulkhead_plan::report::{Exit, Report};
use bulkhead_plan::{Access, Plan, Tier, WorkspaceMode};
use rustix::fs::FileType;

use super::root::{Root, is_kernels};
use super::underlay::mount_points;
use crate::error::{Error, Result, Step, shown};
use crate::{Command, Home, Options, Sandbox};

/// Every sandbox gets its own of these, and the build's may name the caller.
const NOT_SAVED: [&str; 12] = [
    "dev",
    "proc",
    "sys",
    "run",
    "tmp",
    "var/tmp",
    "etc/hosts",
    "etc/hostname",
    "etc/resolv.conf",
    "etc/gitconfig",
    "etc/git",
    "etc/bulkhead",
];

/// A sandbox whose root is a writable copy of an image. Dropping it discards the changes.
#[derive(Debug)]
pub struct Build {
    sandbox: Sandbox,
    draft: Draft,
    amendments: Amendments,
}

impl Build {
    /// Starts one that is granted `plan`, in a copy of `base` that is to become `name`. The
    /// workspace is read-only, and no mount may be writable.
    pub fn start(
        plan: &Plan,
        home: &Home,
        base: Image,
        name: &Reference,
        amendments: Amendments,
        limits: Limits,
    ) -> Result<Self> {
        let mut plan = plan.clone();
        let writes = plan.mounts.iter().any(|mount| mount.access == Access::ReadWrite);
        if writes || !plan.volumes.is_empty() || plan.tier != Tier::Native {
            return Err(Error::Refused(
                "a build runs on the native tier and writes only to its image; leave out --tier, \
                 --volume and `:rw` mounts, or add --no-policy"
                    .into(),
            ));
        }
        plan.workspace.iter_mut().for_each(|workspace| workspace.mode = WorkspaceMode::ReadOnly);
        plan.image = Some(base.id().to_string());
        for (name, value) in &amendments.env {
            plan.env.entry(name.clone()).or_insert_with(|| value.into());
        }

        let mut draft = home.images().draft(&base, name, limits)?;
        let root = Root::new(base, Some(draft.root()))?;
        let folder = amendments.workdir.as_ref().map(PathBuf::from).or_else(|| root.workdir());
        for folder in folder.iter().map(PathBuf::as_path).chain(["/root", "/tmp"].map(Path::new)) {
            make_folder(&root, folder)?;
        }
        plan.workdir = plan.workdir.or(folder).or(plan.workspace.is_none().then(|| "/".into()));
        let options = Options { home: Some(home.clone()), draft: Some(root), ..Options::default() };
        let sandbox = Sandbox::start_with(&plan, &options)?;
        // The start has added our own files, and no command has run.
        draft.mark()?;
        Ok(Self { sandbox, draft, amendments })
    }

    /// Runs one set-up command.
    pub fn run(&mut self, command: Command) -> Result<Exit> {
        self.sandbox.run(command)
    }

    /// Ends the sandbox, and saves the image if the last command succeeded.
    pub fn finish(self) -> Result<(Report, Option<Image>)> {
        let report = self.sandbox.finish()?;
        let save = || self.draft.commit(&self.amendments, &NOT_SAVED);
        let image = (report.exit.code == 0).then(save).transpose()?;
        Ok((report, image))
    }
}

/// Makes the copy the layout's root. The generated files go into it, where commands can change
/// them as they could in a container.
pub(super) fn furnish(root: &Root, layout: &mut Layout) -> Result<()> {
    let places = mount_points(layout);
    let points = places.iter().map(|(at, kind)| Placed {
        at: at.clone(),
        what: if kind.is_dir() { Node::Folder } else { Node::File(Vec::new()) },
    });
    for node in std::mem::take(&mut layout.root).into_iter().chain(points) {
        match &node.what {
            _ if is_kernels(&node.at) => layout.root.push(node),
            Node::File(contents) => {
                fs::write(vacate(root, &node.at)?, contents).step_on("write", &node.at)?;
            }
            Node::Link(target) => {
                symlink(target, vacate(root, &node.at)?).step_on("write", &node.at)?;
            }
            _ => drop(make_folder(root, &node.at)?),
        }
    }
    // The image's links stay, and init follows none on the way to what it protects.
    for (point, real) in places.keys().filter_map(|point| Some((point, root.real(point)?))) {
        for Placed { at, .. } in &mut layout.covers {
            if let Ok(rest) = at.strip_prefix(point) {
                *at = real.components().chain(rest.components()).collect();
            }
        }
    }
    // This root may make set-id files, which must reach no folder of the host's.
    let writable = |cover: &&Placed<Cover>| match &cover.what {
        Cover::Grant(grant) => grant.access == Access::ReadWrite,
        other => matches!(other, Cover::Review(_)),
    };
    if let Some(cover) = layout.covers.iter().find(writable) {
        return Err(Error::Refused(format!("a build cannot write to {}", shown(&cover.at))));
    }
    layout.build_root = Some(Grant::new(root.on_host("/".as_ref()), Access::ReadWrite));
    Ok(())
}

/// Makes `path` lead to a folder, and returns the folder's path on the host. Nothing runs in the
/// copy yet, so what was found stays true.
fn make_folder(root: &Root, path: &Path) -> Result<PathBuf> {
    let is_usable = |real: &PathBuf| {
        root.kind(real) == Some(FileType::Directory) && (real == path || !is_kernels(real))
    };
    match root.real(path).filter(is_usable) {
        Some(real) => Ok(root.on_host(&real)),
        None => {
            let folder = vacate(root, path)?;
            fs::create_dir(&folder).step_on("create", path).map(|()| folder)
        }
    }
}

/// Removes a file or link at `path`, and returns the host's path for a new one.
fn vacate(root: &Root, path: &Path) -> Result<PathBuf> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else {
        return Err(Error::Refused(format!("{} is not a plain path", shown(path))));
    };
    let place = make_folder(root, parent)?.join(name);
    if place.symlink_metadata().is_ok() {
        fs::remove_file(&place).step_on("replace", path)?;
    }
    Ok(place)
}
