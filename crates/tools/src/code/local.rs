//! The sandbox around a context's worker.

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use bulkhead_plan::code::{Language, Verdict};
use bulkhead_plan::report::{Exit, Report};
use bulkhead_plan::{Plan, Tier};
use bulkhead_runtime::{Command, Killer, Options, Sandbox, Stdio, own, tier};
use bulkhead_sys::signal::with_all_blocked;

use super::{About, Interpreter};
use crate::error::{Error, Result, Step, refused};
use crate::wasm::{self, EngineLimits};
use crate::worker::{self, Work};

/// How long a worker gets to exit by itself, once it has given a fatal verdict or hung up.
const PARTING: Duration = Duration::from_secs(2);

/// The tier for code whose caller names none. The `wasm` tier has no Bash, and uses no image.
pub fn default_tier(language: Language, plan: &Plan, options: &Options) -> Tier {
    let on = |tier| {
        let mut plan = plan.clone();
        plan.tier = tier;
        plan
    };
    match plan.min_tier {
        Some(least @ (Tier::Gvisor | Tier::Microvm)) => least,
        _ if language != Language::Bash && plan.image.is_none() => Tier::Wasm,
        _ if tier::has_kvm().is_ok() && tier::check(&on(Tier::Microvm), options).is_ok() => {
            Tier::Microvm
        }
        _ => Tier::Native,
    }
}

/// The command that serves [`Context::attach`](super::Context::attach) in a sandbox that is not on
/// the `wasm` tier. It works in the folder that it is started in, and returns no files. The
/// sandbox's plan needs [`own::show_binary`].
pub fn worker_command(language: Language) -> Vec<OsString> {
    worker::command(&Work::Interpreter { language, own_folder: false, guest: None })
}

type Ran = (Sandbox, Result<Exit, bulkhead_runtime::Error>);

/// A sandbox whose worker is running. A thread relays its streams.
pub(super) struct Held {
    ran: Receiver<Ran>,
    killer: Killer,
    told: usize,
}

impl Held {
    pub fn start(
        plan: &Plan,
        interpreter: &Interpreter,
        options: &Options,
    ) -> Result<(Self, UnixStream, About)> {
        let Interpreter { language, engine } = interpreter;
        let mut jail = plan.clone();
        jail.limits.timeout = None;
        own::show_binary(&mut jail, &options.launcher)?;
        let guest = match plan.tier {
            Tier::Wasm => {
                wasm::guests::show(*language, &wasm::home(options)?, &mut jail)?;
                Some(wasm::enclose(&mut jail, engine)?)
            }
            tier if *engine != EngineLimits::default() => {
                return refused(format!(
                    "--stack and --max-table are for the wasm tier, not {}",
                    tier.name()
                ));
            }
            _ => None,
        };
        let work =
            Work::Interpreter { language: *language, own_folder: plan.workspace.is_none(), guest };

        let mut sandbox = Sandbox::start_with(&jail, options)?;
        let mut about = About::new(sandbox.name(), plan.tier, *language);
        about.notes = sandbox.notes().into();
        let (ours, theirs) = UnixStream::pair().step("make a socket")?;
        let command = Command::new(worker::command(&work))
            .stdin(theirs.try_clone().step("copy a socket")?)
            .stdout(theirs)
            .stderr(Stdio::Null)
            .last();
        let (killer, (sender, ran)) = (sandbox.killer()?, mpsc::channel());
        let relay = move || {
            let exit = sandbox.run(command);
            _ = sender.send((sandbox, exit));
        };
        with_all_blocked(|| thread::Builder::new().spawn(relay)).step("start a thread")?;
        Ok((Self { ran, killer, told: about.notes.len() }, ours, about))
    }

    /// Waits for the worker, and kills one that lingers. If it was not `heard`, a failure of the
    /// sandbox is the reason.
    pub fn stop(self, heard: bool) -> Result<Stopped> {
        let (sandbox, exit) = match self.ran.recv_timeout(PARTING) {
            Ok((_, Err(error))) if !heard => return Err(error.into()),
            Ok((sandbox, exit)) => (sandbox, exit.ok()),
            Err(_) => {
                self.killer.kill();
                let gone = |_| Error::Refused("the sandbox's thread has failed".into());
                (self.ran.recv().map_err(gone)?.0, None)
            }
        };
        Ok(Stopped { sandbox, exit, told: self.told })
    }
}

pub(super) struct Stopped {
    sandbox: Sandbox,
    /// The worker's, unless we killed it.
    pub exit: Option<Exit>,
    told: usize,
}

impl Stopped {
    pub fn finish(self, verdict: &mut Verdict, exiting: bool) -> Result<Report> {
        wasm::conclude(self.sandbox, self.told, verdict, exiting)
    }
}
