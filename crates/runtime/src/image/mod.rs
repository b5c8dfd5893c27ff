//! Container images: getting them, running in them, and building on them.

mod build;
mod root;
mod underlay;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use bulkhead_gateway::{Caller, Client};
use bulkhead_image::Remote;
pub use bulkhead_image::{
    Amendments, Digest, Error, Image, Limits, Listed, Progress, Reference, Settings, Store,
};
use bulkhead_plan::{Access, Plan};

pub use self::build::Build;
pub(crate) use self::root::{Root, start_folder};
use crate::error::Result;
use crate::{Home, files, paths};

/// Hears how a pull is going.
pub type Listener<'a> = &'a (dyn Fn(Progress<'_>) + Sync);

/// The image that `plan` names, if it names one. It is pulled if it is not stored.
pub fn resolve(plan: &Plan, home: &Home, progress: Listener<'_>) -> Result<Option<Image>> {
    let Some(text) = &plan.image else { return Ok(None) };
    if let Some(image) = home.images().find(text)? {
        return Ok(Some(image));
    }
    if Reference::is_id(text) {
        let message = format!("no stored image has the id {text}; see `bulkhead image ls`");
        return Err(Error::Refused(message).into());
    }
    pull(&text.parse()?, plan, home, Limits::default(), progress).map(Some)
}

/// Pulls `name` anew, with the authorities and the proxy setting of `plan`. The plan's host rules
/// are for the sandbox, and do not apply.
pub fn pull(
    name: &Reference,
    plan: &Plan,
    home: &Home,
    limits: Limits,
    progress: Listener<'_>,
) -> Result<Image> {
    let variable = |name: &str| match name {
        "PATH" => path_outside(plan),
        name => env::var_os(name),
    };
    let mut caller = Caller::new(&variable);
    caller.system_roots = files::SYSTEM_BUNDLES.map(Into::into).into();
    caller.authorities = files::read_authorities(&plan.network.ca)?;
    caller.authorities.extend(files::read_authorities(&dockers_authorities(name))?);
    let client = Client::new(caller, !plan.network.ignore_proxy)?;
    Ok(home.images().pull(
        name,
        &Remote { client: &client, variable: &variable, progress },
        limits,
    )?)
}

/// A credential helper runs outside, so it must not come from a folder that a sandbox writes to.
fn path_outside(plan: &Plan) -> Option<OsString> {
    let mounts = plan.mounts.iter().filter(|mount| mount.access == Access::ReadWrite);
    let granted = mounts.map(|mount| &mount.source).chain(plan.workspace.iter().map(|it| &it.path));
    let granted: Vec<_> = granted.filter_map(paths::real).collect();
    let is_outside = |folder: &PathBuf| folder.is_absolute() && paths::avoids(folder, &granted);
    env::join_paths(env::split_paths(&env::var_os("PATH")?).filter(is_outside)).ok()
}

/// The certificates that Docker trusts for this one registry.
fn dockers_authorities(name: &Reference) -> Vec<PathBuf> {
    let own = paths::from_variable("HOME").map(|home| home.join(".config/docker"));
    let folders = own.as_deref().into_iter().chain([Path::new("/etc/docker")]);
    let files = folders.map(|it| it.join("certs.d").join(name.authority())).flat_map(|folder| {
        paths::list(&folder).unwrap_or_default().into_iter().map(move |it| folder.join(it.name))
    });
    files.filter(|file| file.extension().is_some_and(|ending| ending == "crt")).collect()
}
