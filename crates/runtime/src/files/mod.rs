//! Turns a plan and the facts of this host into what a sandbox sees: its files and variables.

mod authorities;
mod grants;
mod hide;
mod sockets;
mod system;
mod toolchains;
mod view;

use std::path::{Component, Path, PathBuf};
use std::{env, fs};

use bulkhead_plan::browser::DOWNLOADS;
use bulkhead_plan::{Plan, Tier};

pub use self::authorities::{SYSTEM_BUNDLES, read_authorities, trust};
pub use self::grants::check_host_path;
pub use self::toolchains::toolchain_variables;
pub use self::view::View;
use crate::error::{Error, Result, shown};
use crate::image::{Root, start_folder};
use crate::{Home, git, own, paths};

/// What [`survey`] found.
pub struct Survey {
    pub view: View,
    /// Where commands start.
    pub folder: PathBuf,
    /// The granted host paths that the sandbox can change.
    pub writable: Vec<PathBuf>,
    /// The workspace's real path, if it is under review.
    pub reviewed: Option<PathBuf>,
}

/// `sockets_guarded` says that the kernel itself keeps the sandbox from the host's Unix sockets.
/// `foreign` is for [`View::foreign`].
pub fn survey(
    plan: &Plan,
    state: Option<&Home>,
    sockets_guarded: bool,
    image: Option<Root>,
    kept: bool,
    foreign: &[PathBuf],
) -> Result<Survey> {
    let callers_home = paths::from_variable("HOME").and_then(paths::real);
    let callers_home = callers_home.as_deref();
    let mut view = View::new(plan.limits.tmpfs_bytes());
    (view.image, view.kept, view.foreign) = (image, kept, foreign.into());

    let workspace = grants::add(&mut view, plan, callers_home)?;
    for folder in &plan.stored {
        view.store(&plain_folder(folder)?);
    }
    let repository = workspace.as_ref().and_then(|it| git::share(&mut view, &it.path, it.access));
    let writable = view.writable().map(PathBuf::from).collect();
    // The engine needs only the certificate authorities, and those only to reach out.
    let engine = plan.tier == Tier::Wasm;
    system::add(&mut view, engine && !plan.network.reaches_out());
    toolchains::add(&mut view, plan, callers_home);
    crate::gpu::add(&mut view, plan)?;
    if plan.browser.furnished {
        view.capped(DOWNLOADS, plan.browser.download_bytes.unwrap_or(plan.limits.tmpfs_bytes()));
    }

    grants::guard_state(&mut view, state)?;
    own::show(&plan.own, &mut view)?;
    sockets::guard(&mut view, callers_home, sockets_guarded)?;
    let reviewed = workspace.as_ref().filter(|it| it.reviewed).map(|it| it.path.clone());
    let workspace = workspace.map(|workspace| workspace.path);
    let hidden = hide::add(&mut view, plan, workspace.as_deref())?;
    if !engine {
        git::configure(&mut view, callers_home, repository.as_deref(), &hidden);
    }

    let here = |workspace: &PathBuf| env::current_dir().ok().filter(|it| it.starts_with(workspace));
    let folder = match workspace {
        Some(workspace) => here(&workspace).filter(|it| view.shows(it)).unwrap_or(workspace),
        None => view.home().to_owned(),
    };
    let folder = start_folder(&mut view, plan).unwrap_or(folder);
    Ok(Survey { view, folder, writable, reviewed })
}

fn plain_folder(path: &Path) -> Result<PathBuf> {
    let is_plain = path.components().skip(1).all(|it| matches!(it, Component::Normal(_)));
    match path.is_absolute() && path.parent().is_some() && is_plain {
        true => Ok(path.components().collect()),
        false => Err(Error::Refused(format!(
            "cannot store {}: write an absolute path beneath `/`, without `..`",
            shown(path)
        ))),
    }
}

fn is_folder(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_dir())
}
