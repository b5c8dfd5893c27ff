//! `bulkhead code`.

mod input;
mod result;

use std::path::PathBuf;
use std::process::{self, ExitCode};
use std::thread;

use bulkhead_plan::Tier;
use bulkhead_plan::code::Language;
use bulkhead_plan::report::{Exit, Reason, Report};
use bulkhead_policy::Resolved;
use bulkhead_runtime::Options;
use bulkhead_sys::signal::Signals;
use bulkhead_tools::code::named::Origin;
use bulkhead_tools::code::nested::{self, Ask};
use bulkhead_tools::code::{Cell, Context, Interpreter, Interrupter, default_tier};
use clap::Args;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;

use self::result::Collector;
use super::context::contexts;
use super::run::failure;
use super::wasm::{self, Meters};
use super::{Action, image};
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::out_file::OutFile;
use crate::output::{self, shell_word};

/// The keys that a sandbox can set for its sibling.
pub const NESTED_KEYS: [&str; 11] = [
    "",
    "tier",
    "limits.memory",
    "limits.cpus",
    "limits.pids",
    "limits.timeout",
    "workspace.path",
    "workspace.mode",
    "network.allow",
    "network.deny",
    "secrets",
];

/// Run Python, JavaScript or Bash in a fresh sandbox, which has no workspace unless one is named
#[derive(Args)]
pub struct Code {
    /// python, javascript or bash [default: by the file's name, or the context's]
    #[arg(long, short, value_name = "LANGUAGE", value_parser = language)]
    lang: Option<Language>,
    /// The code, in place of a file
    #[arg(short, long, allow_hyphen_values = true, conflicts_with = "file")]
    code: Option<String>,
    /// The file that holds the code [default: standard input]
    file: Option<PathBuf>,
    /// Copy a file or a folder into the code's working folder
    #[arg(long, short, value_name = "PATH[:NAME]")]
    input: Vec<PathBuf>,
    /// Save the files that the code makes, and its figures, in this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run in a context of this name, which keeps its variables between calls
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Print the output, the value, the error and the files as one JSON object
    #[arg(long)]
    json: bool,
    /// Write what happened to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    meters: Meters,
    #[command(flatten)]
    flags: PlanFlags,
}

fn language(name: &str) -> Result<Language, &'static str> {
    Language::named(name.trim()).ok_or("the languages are python, javascript and bash")
}

impl Action for Code {
    fn run(self) -> Result<ExitCode, Error> {
        let file = self.report.as_deref().map(|path| OutFile::prepare("write the report", path));
        let file = file.transpose()?;
        let mut tier = Tier::default();
        let report = self.execute(&mut tier).unwrap_or_else(|error| failure(None, tier, &error));
        if let Some(file) = file {
            file.write(&(output::json_text(&serde_json::to_value(&report)?) + "\n"))?;
        }
        Ok(report.exit.code.into())
    }
}

impl Code {
    /// Sets `tier` as soon as that is known.
    fn execute(&self, tier: &mut Tier) -> Result<Report, Error> {
        let nested = nested::is_granted();
        let mut flags = self.flags.clone();
        // The policy in force cannot be read inside, and it is the supervisor's to apply.
        flags.no_policy |= nested;
        let resolved = wasm::resolve(&flags)?;
        let mut cell = Cell::new(input::code(self.code.as_deref(), self.file.as_deref())?);
        cell.name = self.file.as_deref().and_then(input::name);
        cell.files = input::files(&self.input)?;
        if resolved.given.contains("limits.timeout") {
            cell.timeout = resolved.plan.limits.timeout;
        }
        cell.max_output = self.meters.max_output.unwrap_or(cell.max_output);
        (cell.fuel, cell.last) = (self.meters.fuel.flatten(), self.context.is_none());
        let mut collector = Collector::new(self.json, self.out.as_deref())?;

        let named =
            self.lang.or_else(|| Language::named(self.file.as_ref()?.extension()?.to_str()?));
        let named = named.or_else(|| input::language_of(&cell.code));
        let origin = |language: Option<Language>, tier: &mut Tier| {
            let unknown = || Error::new("name the language: --lang python, javascript or bash");
            let mut interpreter = Interpreter::new(language.ok_or_else(unknown)?);
            interpreter.engine = self.meters.engine();
            match nested {
                true => sibling(resolved.clone(), interpreter),
                false => own_sandbox(resolved.clone(), interpreter, tier),
            }
        };
        let (mut context, fresh) = match &self.context {
            None => (origin(named, tier)?.start().map_err(explain)?, true),
            Some(name) => self.join(name, named, |language| origin(language, tier))?,
        };
        let about = context.about().clone();
        *tier = about.tier;
        about.notes.iter().filter(|_| fresh).for_each(output::say);
        context.end_before_exit();
        pass_interrupts(context.interrupter());

        let outcome = context.run(cell, |output| collector.take(output))?;
        if let Some(name) = self.context.as_ref().filter(|_| outcome.verdict.fatal) {
            output::say(format_args!("the context {name} has ended, and its variables are gone"));
        }
        collector.finish(&about, outcome)
    }

    /// The named context, and whether this call started it.
    fn join(
        &self,
        name: &str,
        language: Option<Language>,
        mut origin: impl FnMut(Option<Language>) -> Result<Origin, Error>,
    ) -> Result<(Context, bool), Error> {
        let contexts = contexts()?;
        let (context, fresh) = match contexts.open(name)? {
            Some(context) => (context, false),
            None => contexts.open_or_start(name, &origin(language)?).map_err(explain)?,
        };
        let about = context.about();
        let asks_for_grants =
            self.flags.policy.is_some() || self.flags.names().any(|it| it != "timeout");
        let other = if language.is_some_and(|it| it != about.language) {
            about.language.name()
        } else if !fresh
            && asks_for_grants
            && about.origin != Some(origin(Some(about.language))?.hash())
        {
            "other flags"
        } else {
            return Ok((context, fresh));
        };
        let name = shell_word(name);
        Err(Error::new(format!(
            "the context {name} was started with {other}; leave those out, or end it with `bulkhead context rm {name}`"
        )))
    }
}

fn own_sandbox(
    resolved: Resolved,
    interpreter: Interpreter,
    tier: &mut Tier,
) -> Result<Origin, Error> {
    let Resolved { mut plan, given, .. } = resolved;
    if !given.contains("tier") {
        plan.tier = default_tier(interpreter.language, &plan, &Options::default());
    }
    (*tier, plan.limits.timeout) = (plan.tier, None);
    // A policy's tools are for the agent that it was written for.
    plan.tools.clear();
    if plan.tier != Tier::Wasm {
        image::settle(&mut plan)?;
    }
    Ok(Origin::Here(plan.into(), interpreter))
}

fn sibling(resolved: Resolved, interpreter: Interpreter) -> Result<Origin, Error> {
    if let Some(key) = resolved.given.iter().find(|key| !NESTED_KEYS.contains(key)) {
        return Err(Error::new(format!(
            "`{key}` cannot be set from inside a sandbox; hand files in with --input"
        )));
    }
    Ok(Origin::Nested(ask_for(resolved, interpreter)))
}

/// The request for what [`NESTED_KEYS`] have set.
pub fn ask_for(Resolved { plan, given, .. }: Resolved, interpreter: Interpreter) -> Ask {
    let (mut ask, limits) = (Ask::new(interpreter), &plan.limits);
    ask.tier = given.contains("tier").then_some(plan.tier);
    ask.memory = limits.memory.filter(|_| given.contains("limits.memory"));
    ask.millicpus = limits.millicpus.filter(|_| given.contains("limits.cpus"));
    ask.pids = limits.pids.filter(|_| given.contains("limits.pids"));
    ask.workspace = plan.workspace.as_ref().map(|workspace| workspace.mode);
    ask.workspace_path =
        plan.workspace.map(|it| it.path).filter(|_| given.contains("workspace.path"));
    ask.secrets = plan.network.secrets.into_iter().map(|secret| secret.name).collect();
    (ask.env, ask.allow, ask.deny) = (plan.env, plan.network.allow, plan.network.deny);
    ask
}

/// Inside a sandbox that was not granted `run_code`, the cause of a failure is that.
fn explain(error: bulkhead_tools::Error) -> Error {
    let inside = rustix::system::uname().nodename() == c"sandbox"
        && rustix::process::getuid().as_raw() == 1000;
    match inside && !nested::is_granted() {
        true => Error::new(
            "this sandbox may not run code in a sibling; its policy needs `[tools] allow = [\"run_code\"]`",
        ),
        false => error.into(),
    }
}

/// The first Ctrl-C interrupts the code. The second ends this process, and a sandbox of its own.
fn pass_interrupts(interrupter: Interrupter) {
    let signals = Signals::of([Signal::INT]);
    let Ok(listener) = signals.listen() else { return };
    let before = signals.block();
    let watch = move || {
        let next = || {
            while listener.next().is_none() {
                _ = poll(&mut [PollFd::new(&listener, PollFlags::IN)], None);
            }
        };
        next();
        interrupter.interrupt();
        next();
        process::exit(Exit::because(Reason::Interrupted).code.into());
    };
    if thread::Builder::new().spawn(watch).is_err() {
        before.restore();
    }
}
