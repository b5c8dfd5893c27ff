//! AppArmor profiles for a host to load.

pub use bulkhead_jail::apparmor::{Profile, is_enabled};
use bulkhead_plan::Plan;

use crate::error::Result;
use crate::image::Root;
use crate::{Home, Options, files};

/// The profile that a sandbox with `plan` takes once it is loaded. It depends on the toolchains on
/// the caller's `PATH` too.
pub fn profile_of(plan: &Plan) -> Result<Profile> {
    let image = Root::of(plan, &Options::default())?;
    let mut view = files::survey(plan, Home::find().as_ref(), true, image, false, &[])?.view;
    for volume in &plan.volumes {
        view.volume("".as_ref(), view.home().join(&volume.target), volume.access);
    }
    Ok(Profile::of(&view.into_layout(), plan.tracing))
}
