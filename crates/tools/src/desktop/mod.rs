//! A desktop inside a long-lived sandbox.
//!
//! Two copies of the `bulkhead` binary work inside. The *session* is a background job that keeps
//! the X server and the window manager. A *driver* is an X client that lasts for one call. Only it
//! speaks X: what comes out of the sandbox is a short line, and pixels of a size that we chose.

mod driver;
pub mod geometry;
pub mod inside;
pub mod keys;
pub mod protocol;
mod watch;

use std::path::Path;

use bulkhead_plan::{Access, Mount, Plan, Tier, Tool};
use bulkhead_runtime::kept::Kept;
use bulkhead_runtime::{Command, Launcher, own};

pub use self::driver::Driver;
use self::protocol::Request;
pub use self::watch::Watch;
use crate::error::{Result, refused};
use crate::toolbox::Cancel;

/// The display's number. Anthropic's example prompts name this one.
pub const NUMBER: u8 = 1;
pub const DISPLAY: &str = ":1";
const SOCKETS: &str = "/tmp/.X11-unix";
/// Without these, programs such as `xcalc` come up with no layout.
const APP_DEFAULTS: &str = "/etc/X11/app-defaults";

/// Whether the plan asks for a desktop, and does not merely lack a list that leaves one out.
pub fn is_asked_for(plan: &Plan) -> bool {
    plan.offers(Tool::Computer) && (plan.offered.is_some() || plan.screen.is_some())
}

/// Adds what a desktop needs. A sandbox that may never use one keeps its variables and its network.
pub fn prepare(plan: &mut Plan, launcher: &Launcher) -> Result<()> {
    if plan.offers(Tool::Computer) {
        own::show_binary(plan, launcher)?;
    }
    if is_asked_for(plan) {
        plan.env.insert("DISPLAY".into(), DISPLAY.into());
        plan.network.blocked_pages = true;
        let defaults = Mount::new(APP_DEFAULTS, APP_DEFAULTS, Access::ReadOnly);
        if plan.image.is_none() && defaults.source.is_dir() && !plan.own.contains(&defaults) {
            plan.own.push(defaults);
        }
    }
    Ok(())
}

/// Makes a shell's programs open their windows on the desktop, which is started if it was asked for.
pub fn lend_display(kept: &Kept, plan: &Plan, shell: Command) -> Command {
    if is_asked_for(plan) {
        // The shell is of use without it, and the `computer` tool says what is wrong.
        _ = open(kept, plan, &Cancel::new());
    }
    let has_own = plan.env.contains_key("DISPLAY");
    if plan.offers(Tool::Computer) && !has_own { shell.env("DISPLAY", DISPLAY) } else { shell }
}

/// A driver for the sandbox's desktop, which is started if need be.
pub fn open(kept: &Kept, plan: &Plan, cancel: &Cancel) -> Result<Driver> {
    check(plan)?;
    let mut driver = Driver::start(kept)?;
    if !is_running(kept)? {
        driver.ask(&Request::Check, cancel)?;
        let size = plan.screen.unwrap_or_default().to_string();
        if let Err(report) = kept.spawn(&command(&[inside::SESSION, &size]))? {
            return refused(format!("cannot start the desktop: {}", report.notes.join("; ")));
        }
    }
    driver.await_desktop(cancel, &|| is_running(kept))?;
    Ok(driver)
}

/// The wall between the displays is the sandbox's own network namespace and its own `/tmp`.
fn check(plan: &Plan) -> Result<()> {
    if matches!(plan.tier, Tier::Process | Tier::Wasm) {
        return refused(format!("the {} tier cannot have a desktop", plan.tier.name()));
    }
    let overlaps = |path: &Path| path.starts_with(SOCKETS) || Path::new(SOCKETS).starts_with(path);
    let mounts = plan.mounts.iter().flat_map(|mount| [&mount.source, &mount.target]);
    if mounts.chain(plan.workspace.iter().map(|it| &it.path)).any(|path| overlaps(path)) {
        return refused(format!(
            "a desktop is never shared with the host, and this sandbox is granted {SOCKETS}; \
             leave that mount or workspace out"
        ));
    }
    Ok(())
}

/// This neither starts nor wakes the sandbox.
fn is_running(kept: &Kept) -> Result<bool> {
    let session = format!("{} {} ", own::BINARY, inside::SESSION);
    Ok(kept.stats()?.jobs.iter().any(|job| job.exit.is_none() && job.command.starts_with(&session)))
}

/// The plan's time limit is for the user's commands.
fn command(words: &[&str]) -> Command {
    Command::new([own::BINARY].iter().chain(words)).env("DISPLAY", DISPLAY).untimed()
}
