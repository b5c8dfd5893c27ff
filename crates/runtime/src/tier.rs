//! Which wall a plan gets. There is no falling back: a tier runs the plan, or refuses it.

mod process;
mod setup;

use std::borrow::Cow;
use std::path::PathBuf;
use std::{env, fs};

use bulkhead_jail::layout::Layout;
use bulkhead_jail::{Launcher, Shell};
use bulkhead_plan::{Plan, Tier};
use bulkhead_tiers::Guest;
pub(crate) use bulkhead_tiers::Purpose;
pub use bulkhead_tiers::has_kvm;

pub(crate) use self::process::Scratch;
pub use self::setup::{has_kernel, prepare_kernel, warm_up};
use crate::error::{Error, Result, Step, shown};
use crate::{Home, Options};

/// The folder in Bulkhead's state that holds the guest's kernel and the warm snapshots.
const FOLDER: &str = "microvm";
const EMULATED: &str = "--accel tcg emulates the machine, and emulation is not a security boundary";

/// What stands between the jail and the command.
#[derive(Debug)]
pub(crate) struct Wall {
    guest: Option<Guest>,
}

impl Wall {
    pub fn choose(plan: &Plan, options: &Options, purpose: Purpose) -> Result<Self> {
        plan.check_tier().map_err(Error::Refused)?;
        match plan.tier {
            Tier::Native => return Ok(Self { guest: None }),
            // The engine is a worker in the jail, which the tools crate puts there.
            Tier::Wasm if !plan.own.is_empty() => return Ok(Self { guest: None }),
            Tier::Wasm => {
                let only =
                    "the wasm tier runs only WebAssembly; use `bulkhead wasm` or `bulkhead code`";
                return Err(Error::Refused(only.into()));
            }
            Tier::Process => return process::check(plan, options).map(|()| Self { guest: None }),
            Tier::Gvisor | Tier::Microvm => {}
            tier => {
                return Err(Error::Refused(format!("the {} tier is not implemented", tier.name())));
            }
        }
        let bulkhead = match &options.launcher {
            Launcher::Binary(path) => fs::canonicalize(path),
            _ => env::current_exe(),
        };
        let bulkhead = bulkhead.step("find Bulkhead's own file")?;
        let home = options.home.clone().or_else(Home::find);
        let state = home.map(|home| home.path().join(FOLDER));
        let guest = Guest::find(plan, purpose, &bulkhead, state.as_deref()).map_err(refused)?;
        Ok(Self { guest: Some(guest) })
    }

    pub fn guest(&self) -> Option<&Guest> {
        self.guest.as_ref()
    }

    /// The plan of the jail itself.
    pub fn outer<'a>(&self, plan: &'a Plan) -> Cow<'a, Plan> {
        let Some(guest) = &self.guest else { return Cow::Borrowed(plan) };
        let mut outer = plan.clone();
        (outer.limits, outer.tracing) = (guest.outer_limits(&plan.limits), false);
        Cow::Owned(outer)
    }

    /// Whether the kernel itself keeps the sandbox from the host's Unix sockets.
    pub fn guards_sockets(&self, shell: &Shell) -> bool {
        !self.guest.as_ref().is_some_and(Guest::nests)
            && shell.landlock().is_some_and(|abi| abi.guards_sockets())
    }

    /// The last change to a layout. `writable` has the host paths that the sandbox can change.
    pub fn furnish(
        &self,
        plan: &Plan,
        shell: &Shell,
        writable: &[PathBuf],
        layout: &mut Layout,
    ) -> Result<()> {
        let Some(guest) = &self.guest else { return Ok(()) };
        if layout.build_root.is_some() {
            return Err(Error::Refused(
                "an image is built only on the native tier; leave out --tier".into(),
            ));
        }
        let is_writable = |part: &&PathBuf| writable.iter().any(|path| part.starts_with(path));
        if let Some(part) = guest.parts().iter().find(is_writable) {
            return Err(Error::Refused(format!(
                "{} is in a folder that the sandbox can change, so it cannot be its wall; install \
                 the monitor elsewhere, or take that folder off the PATH",
                shown(part)
            )));
        }
        guest.furnish(plan, shell.runs_as_stranger(), layout).step("prepare the monitor")
    }
}

/// Whether this host has what the plan's tier needs. It starts nothing, and does not open `/dev/kvm`.
pub fn check(plan: &Plan, options: &Options) -> Result<()> {
    Wall::choose(plan, options, Purpose::Commands).map(drop)
}

/// What a report says of its tier, though the user chose it and need not be told.
pub(crate) fn caveat(plan: &Plan) -> impl Iterator<Item = String> {
    let weaker = process::CAVEATS.into_iter().filter(|_| plan.tier == Tier::Process);
    weaker.chain(plan.is_emulated().then_some(EMULATED)).map(String::from)
}

fn refused(error: std::io::Error) -> Error {
    Error::Refused(error.to_string())
}
