//! A sandbox's life: start, commands, and the report at its end.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_jail::{Counters, Ending, Jail, Job, Launcher, Shell};
use bulkhead_plan::report::{Exit, Report};
use bulkhead_plan::{Limits, Plan, Tier};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::process::{Signal, pidfd_send_signal};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::Home;
use crate::ask::Prompter;
use crate::attach;
use crate::audit::Audit;
use crate::command::Command;
use crate::error::{Error, Result, Step};
use crate::files::{self, Survey};
use crate::image::Root;
use crate::init::Init;
use crate::layers;
use crate::nest::{Above, Nest};
use crate::network::Network;
use crate::outcome::{Outcome, TRACING_NOTE};
use crate::rules::{self, Change, Rules};
use crate::ssh_agent::AgentRelay;
use crate::stored::{Carried, Stored};
use crate::tier::{self, Purpose, Scratch, Wall};
use crate::watch::Watch;

/// A run this long is searched in depth for files that the host runs, whatever else it shows.
pub(crate) const LONG_RUN: Duration = Duration::from_secs(1);
pub(crate) const KILLED: Ending = Ending::Signal(Signal::KILL.as_raw() as u8);

/// How to start a sandbox, apart from what it is granted.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The program that the sandbox's init is a copy of.
    pub launcher: Launcher,
    /// Where the vault and the audit logs are, if not at [`Home::find`].
    pub home: Option<Home>,
    /// For a build: the writable root.
    pub(crate) draft: Option<Root>,
    /// For a long-lived sandbox: its files, and what it had when it last ran.
    pub(crate) carried: Option<Carried>,
    pub(crate) purpose: Purpose,
    /// For a sandbox that another has asked for.
    pub(crate) above: Option<Arc<Above>>,
}

/// A running sandbox. Dropping it kills all that runs inside.
///
/// It lives until then or until this process ends, whichever thread made it.
#[derive(Debug)]
pub struct Sandbox {
    pub(crate) init: Init,
    pub(crate) stored: Option<Stored>,
    prompter: Option<Prompter>,
    pub(crate) report: Report,
    limits: Limits,
    env: BTreeMap<String, OsString>,
    folder: PathBuf,
    pub(crate) watch: Watch,
    born: Instant,
    jobs: u32,
    counted: Counters,
    /// Keeps its image from being collected.
    _image: Option<Root>,
    _scratch: Option<Scratch>,
}

/// A job that has been admitted.
#[derive(Debug)]
pub(crate) struct Begun {
    program: OsString,
    timeout: Option<Duration>,
    /// What to say, if the disk limit keeps it from writing.
    full: Option<String>,
    pub at: Instant,
    counted: Counters,
}

impl Sandbox {
    /// Starts a sandbox that is granted `plan`.
    pub fn start(plan: &Plan) -> Result<Self> {
        Self::start_with(plan, &Options::default())
    }

    /// The same, with options. Init finishes its work while the first command is sent, so a
    /// failure of its last steps is that command's error, and the command does not run.
    pub fn start_with(plan: &Plan, options: &Options) -> Result<Self> {
        let wall = Wall::choose(plan, options, options.purpose.clone())?;
        let outer = wall.outer(plan);
        let image = Root::of(plan, options)?;
        let born = Instant::now();
        let carried = options.carried.as_ref();
        let mut shell = match options.draft {
            None => Shell::new(&outer, &options.launcher)?,
            Some(_) => Shell::for_build(plan, &options.launcher)?,
        };
        if carried.is_some() {
            shell.outlast_commands()?;
        }
        let home = options.home.clone().or_else(Home::find);
        let bare = plan.tier == Tier::Process;
        let sockets_guarded = bare || wall.guards_sockets(&shell);
        let (above, kept) = (options.above.as_ref(), carried.is_some());
        let foreign = above.map_or(&[][..], |it| &it.lineage.writable);
        let Survey { mut view, mut folder, writable, reviewed } =
            files::survey(plan, home.as_ref(), sockets_guarded, image.clone(), kept, foreign)?;
        let (network, prompter) = Network::prepare(plan, home.as_ref(), &mut view, carried, above)?;
        let nest = Nest::open(plan, home.as_ref(), options, &mut view)?;

        let name = plan.name.clone().map_or_else(made_up_name, Ok)?;
        let mut stored = Stored::open(plan, options, &name, &mut view, reviewed, &folder)?;
        let mut report = Report::new(name, plan.tier, Exit::exited(0));
        report.notes = std::mem::take(&mut view.warnings);
        report.caveats = std::mem::take(&mut view.caveats);
        let mut env = std::mem::take(&mut view.env);
        env.extend(plan.env.clone());

        let mut layout = view.into_layout();
        stored.iter().for_each(|stored| stored.furnish(&mut layout));
        image.iter().try_for_each(|image| image.furnish(&mut layout))?;
        let agent = match shell.runs_as_stranger() {
            true => AgentRelay::start(&mut layout, made_up_name)?,
            false => None,
        };
        let scratch =
            bare.then(|| Scratch::furnish(plan, &mut layout, &mut env, &mut folder)).transpose()?;
        wall.furnish(plan, &shell, &writable, &mut layout)?;
        report.caveats.extend(tier::caveat(plan));
        let jail = shell.furnish(&outer, layout)?;
        report.layers = layers::settle(plan, &jail, &mut report.notes)?;
        let audit = match carried.and_then(|it| it.audit.clone()) {
            Some(audit) => audit,
            None => Arc::new(Audit::begin(plan, home.as_ref(), &mut report)?),
        };
        let watch = Watch::begin(writable);
        let mut init = Init::new(plan, jail, network, audit, agent, nest)?;
        stored.iter_mut().try_for_each(|stored| stored.attend(&mut init, &folder))?;
        let (limits, counted) = (plan.limits.clone(), Counters::default());
        Ok(Self {
            init,
            stored,
            prompter,
            report,
            limits,
            env,
            folder,
            watch,
            born,
            jobs: 0,
            counted,
            _image: image,
            _scratch: scratch,
        })
    }

    /// Its name, as the plan gave it or as it was made up.
    pub fn name(&self) -> &str {
        &self.report.name
    }

    /// What the user should be told so far, one line each. The report's notes start with these.
    pub fn notes(&self) -> &[String] {
        &self.report.notes
    }

    /// Its audit log. Only a sandbox that is granted no traffic may be without one.
    pub fn audit_log(&self) -> Option<&Path> {
        self.init.audit.path()
    }

    /// Changes its host rules, in order, and returns them as they then are.
    pub fn change_rules(&mut self, changes: &[Change]) -> Result<Rules> {
        rules::apply(&self.init.rules()?, changes)
    }

    /// The report so far, for a caller that knows better than its worker's status how it ended.
    pub fn report_mut(&mut self) -> &mut Report {
        &mut self.report
    }

    /// The way to kill it while a command runs.
    pub fn killer(&self) -> Result<Killer> {
        Ok(Killer(self.init.jail.pidfd()?, self.init.jail.fatal_signal()))
    }

    /// A handle on a folder inside, which stays good after the sandbox has ended.
    pub fn open_folder(&mut self, path: &Path) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        openat2(self.init.open_root()?, path, flags, Mode::empty(), resolve).step_on("open", path)
    }

    pub(crate) fn jail(&self) -> &Jail {
        &self.init.jail
    }

    /// Runs a command to its end, and relays its input and output.
    pub fn run(&mut self, command: Command) -> Result<Exit> {
        let (job, begun) = self.admit(&command)?;
        let last = job.last;
        let ending = attach::run(&mut self.init, self.prompter.as_mut(), &command, job);
        self.init.ending |= last;
        let (exit, notes) = self.conclude(&begun, ending, true)?;
        // Nobody watches the gateway's sockets between two commands.
        if !self.init.ending {
            self.init.wake()?;
        }
        self.report.notes.extend(notes);
        self.report.exit = exit;
        Ok(exit)
    }

    /// Checks and records a command, and makes its job.
    pub(crate) fn admit(&mut self, command: &Command) -> Result<(Job, Begun)> {
        if self.init.ending {
            return Err(Error::Refused("the sandbox has ended".into()));
        }
        self.init.network.check(command)?;
        self.init.audit.command(&command.argv)?;
        self.jobs += 1;
        let mut job = command.job(self.jobs, &self.env, &self.folder)?;
        let full = self.stored.as_ref().and_then(|stored| stored.steward().admit());
        job.no_writes = full.is_some();
        let program = command.argv.first().cloned().unwrap_or_default();
        Ok((
            job,
            Begun {
                program,
                timeout: command.timeout,
                full,
                at: Instant::now(),
                counted: self.counted,
            },
        ))
    }

    /// What became of a job, and what to tell the user. `wrote` says that it may have written.
    pub(crate) fn conclude(
        &mut self,
        begun: &Begun,
        ending: Result<Ending>,
        wrote: bool,
    ) -> Result<(Exit, Vec<String>)> {
        let (before, after) = (begun.counted, self.init.jail.counters());
        self.counted = after;
        let overrun = self.stored.as_ref().and_then(|stored| stored.steward().check(wrote));
        let overdue = self.limits.timeout.is_some_and(|limit| self.born.elapsed() >= limit);
        let ending = match ending {
            Err(Error::Jail(bulkhead_jail::Error::InitLost)) if overdue => Ending::Timeout,
            Err(Error::Jail(bulkhead_jail::Error::InitLost))
                if after.oom_kills > before.oom_kills || overrun.is_some() =>
            {
                KILLED
            }
            ending => ending?,
        };
        self.init.ending |= overrun.is_some() || overdue && ending == Ending::Timeout;

        let (limits, program, wall) = (&self.limits, &*begun.program, begun.at.elapsed());
        let timeout = if overdue { limits.timeout } else { begun.timeout };
        let outcome = Outcome { program, ending, limits, timeout, overrun, wall, before, after };
        Ok((outcome.exit(), begun.full.iter().cloned().chain(outcome.notes()).collect()))
    }

    /// Counts from now, so that the next job is not blamed for what happened before it.
    pub(crate) fn recount(&mut self) {
        self.counted = self.init.jail.counters();
    }

    /// Kills what still runs, and waits until nothing of the sandbox is left. The report's exit
    /// is that of the last command.
    pub fn finish(self) -> Result<Report> {
        self.end().map(|(report, _jail)| report)
    }

    /// [`Sandbox::finish`] for a program that is about to exit. The sandbox's processes are gone,
    /// but the kernel frees its namespaces later, and a short-lived child removes its cgroups.
    pub fn finish_before_exit(self) -> Result<Report> {
        let (report, jail) = self.end()?;
        jail.abandon();
        Ok(report)
    }

    fn end(self) -> Result<(Report, Jail)> {
        let audit = self.init.audit.clone();
        let (mut report, jail) = self.take_down()?;
        audit.end(&mut report);
        Ok((report, jail))
    }

    /// Ends all but the audit log.
    pub(crate) fn take_down(self) -> Result<(Report, Jail)> {
        let Self { mut init, stored, prompter, mut report, watch, born, mut counted, .. } = self;
        let (was_ending, nested) = (init.ending, init.has_nested());
        let totals = init.take_down()?;
        if !was_ending {
            counted = init.jail.counters();
        }
        let wall = born.elapsed();
        report.usage.wall_ms = wall.as_millis() as u64;
        report.usage.cpu_ms = counted.cpu.max(totals.unwrap_or_default().cpu).as_millis() as u64;
        report.usage.throttled_ms = counted.throttled.as_millis() as u64;
        report.usage.peak_memory_bytes = match counted.peak_bytes {
            0 => totals.unwrap_or_default().peak_bytes,
            peak => peak,
        };
        report.notes.extend(init.traced.then(|| TRACING_NOTE.into()));
        let allowed = prompter.iter().flat_map(|it| &it.always);
        report.notes.extend(allowed.map(|rule| {
            format!("to allow {rule} in later runs too, add it to --allow or the policy")
        }));
        drop(init.network);

        let wrote = nested || totals.is_none_or(|it| it.wrote_to_disk);
        watch.end(wrote || wall > LONG_RUN).add_to(&mut report);
        report.notes.extend(stored.and_then(Stored::close));
        Ok((report, init.jail))
    }
}

/// Kills a sandbox from another thread than the one that runs its command.
#[derive(Debug)]
pub struct Killer(OwnedFd, Signal);

impl Killer {
    /// Does it. The command then ends with an error.
    pub fn kill(&self) {
        _ = pidfd_send_signal(&self.0, self.1);
    }
}

pub(crate) fn made_up_name() -> Result<String> {
    let mut bytes = [0; 4];
    getrandom(&mut bytes, GetRandomFlags::empty()).step("make up a name")?;
    Ok(format!("run-{:08x}", u32::from_ne_bytes(bytes)))
}
