//! The socket over which a sandbox asks for another: a sibling for its code, or a sub-agent.
//!
//! The supervisor reads nothing from it. For each connection it starts a helper, which moves into
//! the sandbox's cgroups, hears the request, and is the new sandbox's supervisor. What the two
//! sandboxes share, the helper asks for over a [`line`] of its own.

mod line;

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use bulkhead_audit::Entry;
use bulkhead_jail::Jail;
use bulkhead_jail::processes::cpu_of_family;
use bulkhead_plan::sync::lock;
use bulkhead_plan::{Access, Mount, Parent, Plan, Tier, Tool};
use bulkhead_sys::signal::with_all_blocked;
use bulkhead_vault::Lease;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) use self::line::Above;
use self::line::{Ledger, Lineage, Request};
use crate::audit::Audit;
use crate::error::{Error, Result, Step};
use crate::files::View;
pub use crate::kept::single::{run_for, run_through};
use crate::sandbox::made_up_name;
use crate::{Home, Options, own, paths, rules};

/// The socket's path inside.
pub const SOCKET: &str = "/.bulkhead/code.sock";
/// The first argument that makes the `bulkhead` binary a helper.
pub const ROLE: &str = "--nested";
/// Siblings that one sandbox may have at once.
pub const MAX_SIBLINGS: usize = 16;
/// Sub-agents that may run at once beneath one sandbox, at all depths together.
pub const MAX_AGENTS: usize = 12;
/// How far beneath that sandbox one may be.
pub const MAX_DEPTH: u32 = 3;

const FOLDER: &str = "nests";
/// How long helpers get to close their logs once the sandbox has ended.
const PARTING: Duration = Duration::from_secs(3);

/// What a helper is told, on its standard output.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Commission {
    /// The plan of the sandbox that asks.
    pub plan: Plan,
    /// That sandbox, for the sibling's plan.
    pub parent: Parent,
    /// The sibling's name, once [`Commission::announce`] has put it in the parent's audit log.
    pub name: String,
    /// Bulkhead's folder.
    pub home: Option<PathBuf>,
    log: PathBuf,
    cgroups: Vec<PathBuf>,
    #[serde(default)]
    lineage: Lineage,
    #[serde(skip)]
    above: Option<Arc<Above>>,
}

impl Commission {
    /// For the helper: reads it, and moves this process under the parent's limits.
    pub fn accept() -> Result<Self> {
        let read = || {
            let mut text = Vec::new();
            File::from(io::stdout().as_fd().try_clone_to_owned()?).read_to_end(&mut text)?;
            io::Result::Ok(serde_json::from_slice::<Self>(&text)?)
        };
        let mut commission = read().step("read the supervisor's commission")?;
        bulkhead_jail::join_as_supervisor(&commission.cgroups)?;
        let above = Above::take(commission.lineage.clone()).step("take the supervisor's line")?;
        commission.above = Some(above.into());
        Ok(commission)
    }

    /// How the sibling must be started, so that its secrets' budgets are the parent's.
    pub fn options(&self) -> Options {
        let (home, above) = (self.home.clone().map(Home::at), self.above.clone());
        Options { home, above, ..Options::default() }
    }

    /// Names the sibling, with `label` in its name, and has the parent's log record it. For
    /// [`Tool::Subagents`] this takes a place in the tree, if there is one left.
    pub fn announce(&mut self, tool: Tool, label: Option<&str>) -> Result<()> {
        let (agent, unique) = (tool == Tool::Subagents, made_up_name()?);
        if agent && self.lineage.depth > MAX_DEPTH {
            return Err(Error::Refused(format!("sub-agents may nest {MAX_DEPTH} deep")));
        }
        agent.then(|| self.ask(&Request::Claim)).transpose()?;
        let role = if agent { "agent" } else { "code" };
        let start = label.map_or(role.into(), |label| format!("{role}-{label}"));
        self.name = unique.replacen("run", &start, 1);
        self.ask(&Request::Note(json!({"kind": "nested", "name": self.name, "role": role})))
    }

    /// Has the parent's log record that a request was refused.
    pub fn refuse(&self, tool: Tool, why: &str) {
        let (why, decision) =
            (why.chars().take(1024).collect::<String>(), json!({"allowed": false}));
        let record = json!({"kind": "tool", "tool": tool, "decision": decision, "error": why});
        _ = self.ask(&Request::Note(record));
    }

    /// Waits for `patience`, and says whether the parent's supervisor has gone.
    pub fn is_orphaned(&self, patience: Duration) -> bool {
        self.above.as_ref().is_none_or(|above| above.has_gone(patience))
    }

    fn ask(&self, request: &Request) -> Result<()> {
        self.above.as_ref().ok_or_else(line::lost)?.ask(request)
    }

    /// Brings the plan's host rules up to date, since they can be changed while it runs.
    pub fn refresh_rules(&mut self) -> Result<()> {
        let log = Entry::at(&self.log).ok_or_else(|| Error::Refused("there is no log".into()))?;
        let now = rules::change(&log, &[])?;
        (self.plan.network.allow, self.plan.network.deny) = (now.allow, now.deny);
        Ok(())
    }
}

/// For the helper: what `start` launches is killed for memory before the agent, and before us.
pub fn as_first_victim<T>(start: impl FnOnce() -> T) -> Result<T> {
    let (file, step) = ("/proc/self/oom_score_adj", "mark the sibling as the first to be killed");
    let own = fs::read(file).and_then(|own| fs::write(file, "1000").map(|()| own)).step(step)?;
    let started = start();
    fs::write(file, own).map(|()| started).step(step)
}

/// The supervisor's end. Dropping it ends the siblings.
#[derive(Debug)]
pub(crate) struct Nest {
    listener: Arc<UnixListener>,
    path: Option<PathBuf>,
    binary: PathBuf,
    home: PathBuf,
    callers: Arc<Callers>,
    /// What this sandbox's children come from.
    lineage: Lineage,
    above: Option<Arc<Above>>,
    agents: Arc<AtomicUsize>,
}

/// The connections whose helpers are alive, and whether more are taken.
#[derive(Debug, Default)]
struct Callers {
    state: Mutex<(Vec<Arc<UnixStream>>, bool)>,
    changed: Condvar,
    any: AtomicBool,
    /// The helpers that have not been reaped, and the CPU time of those that have.
    helpers: Mutex<(Vec<Pid>, Duration)>,
}

impl Callers {
    fn state(&self) -> MutexGuard<'_, (Vec<Arc<UnixStream>>, bool)> {
        lock(&self.state)
    }

    fn helpers(&self) -> MutexGuard<'_, (Vec<Pid>, Duration)> {
        lock(&self.helpers)
    }

    /// Waits for a helper, and reads its CPU time while it is a zombie.
    fn reap(&self, mut helper: Child) {
        let pid = Pid::from_child(&helper);
        _ = waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let (running, spent) = &mut *self.helpers();
        running.retain(|other| *other != pid);
        *spent += cpu_of_family(pid);
        _ = helper.wait();
    }
}

impl Nest {
    /// Shows the socket and the `bulkhead` binary, if the plan grants that.
    pub fn open(
        plan: &Plan,
        home: Option<&Home>,
        options: &Options,
        view: &mut View,
    ) -> Result<Option<Self>> {
        let Some(tool) = plan.tools.last().map(|tool| tool.name()) else { return Ok(None) };
        if plan.tier != Tier::Native {
            // With a worker inside, code is run from outside, which needs no socket.
            if view.kept && own::shows_binary(plan) && !plan.tools.contains(&Tool::Subagents) {
                return Ok(None);
            }
            let tier = plan.tier.name();
            return Err(Error::Refused(format!("the {tier} tier cannot grant the tool `{tool}`")));
        }
        let nowhere = || Error::Refused(format!("`{tool}` needs a home folder; set BULKHEAD_HOME"));
        let (home, name, binary) =
            (home.ok_or_else(nowhere)?, made_up_name()?, own::binary(&options.launcher)?);
        let listen = || {
            let folder = home.create(FOLDER)?;
            // A socket's address is too short for a path that may be of any depth.
            let handle = File::open(&folder)?;
            let listener =
                UnixListener::bind(format!("/proc/self/fd/{}/{name}", handle.as_raw_fd()))?;
            // The folder is private. Root's sandbox is a stranger to the socket.
            fs::set_permissions(folder.join(&name), Permissions::from_mode(0o666))?;
            io::Result::Ok((listener, folder.join(&name)))
        };
        let (listener, path) = listen().step("make the socket for the sandbox's tools")?;
        let files = [(&path, SOCKET), (&binary, own::BINARY)];
        let files = files.map(|(source, target)| Mount::new(source, target, Access::ReadOnly));
        let (listener, home, callers) = (listener.into(), home.path().into(), Arc::default());
        let (above, agents) = (options.above.clone(), Arc::default());
        let mut lineage = above.as_ref().map(|it| it.lineage.clone()).unwrap_or_default();
        lineage.depth += 1;
        lineage.writable.extend(view.writable().map(PathBuf::from));
        let nest =
            Self { listener, path: Some(path), binary, home, callers, lineage, above, agents };
        let missing =
            files.into_iter().filter(|it| plan.own.iter().all(|own| own.target != it.target));
        own::show(&missing.collect::<Vec<_>>(), view)?;

        let mut search = OsString::from(Path::new(own::BINARY).parent().unwrap_or(Path::new("/")));
        search.extend(view.env.get("PATH").into_iter().flat_map(|rest| [":".as_ref(), &**rest]));
        view.set("PATH", search);
        Ok(Some(nest))
    }

    /// Starts taking requests.
    pub fn serve(
        &self,
        plan: &Plan,
        jail: &Jail,
        audit: &Arc<Audit>,
        leases: &[Arc<Lease>],
    ) -> Result<()> {
        let unlogged = || Error::Refused("tools need an audit log; set BULKHEAD_HOME".into());
        let log = audit.path().and_then(Entry::at).ok_or_else(unlogged)?;
        let mut plan = plan.clone();
        if let Some(workspace) = &mut plan.workspace {
            // A link on the way to it might be the sandbox's to change.
            workspace.path = paths::real_or_future(&workspace.path);
        }
        let commission = Commission {
            plan,
            parent: Parent::new(log.name, log.id),
            name: String::new(),
            home: Some(self.home.clone()),
            log: log.path,
            cgroups: jail.cgroup_folders(),
            lineage: self.lineage.clone(),
            above: None,
        };
        let (listener, callers, binary) =
            (self.listener.clone(), self.callers.clone(), self.binary.clone());
        let ledger = Arc::new(Ledger {
            audit: Arc::downgrade(audit),
            leases: leases.into(),
            agents: self.agents.clone(),
            above: self.above.clone(),
        });
        let accept = move || {
            for stream in listener.incoming().map_while(Result::ok).map(Arc::new) {
                if let Err(error) = commit(&stream, &commission, &binary, &callers, &ledger) {
                    _ = (&*stream).write_all(
                        format!("{}\n", json!({"failed": error.to_string()})).as_bytes(),
                    );
                }
            }
        };
        with_all_blocked(|| thread::Builder::new().spawn(accept)).map(drop).step("start a thread")
    }

    /// The CPU time of all the sandboxes that it has started, and of theirs.
    pub fn cpu(&self) -> Duration {
        let (running, spent) = &*self.callers.helpers();
        *spent + running.iter().copied().map(cpu_of_family).sum::<Duration>()
    }

    pub fn was_used(&self) -> bool {
        self.callers.any.load(Ordering::SeqCst)
    }

    pub fn has_agents(&self) -> bool {
        self.agents.load(Ordering::SeqCst) > 0
    }

    /// Call once the socket is mounted inside. A kill then leaves no file behind.
    pub fn unlink(&mut self) {
        _ = self.path.take().map(fs::remove_file);
    }
}

/// Hands a connection to a helper.
fn commit(
    stream: &Arc<UnixStream>,
    commission: &Commission,
    binary: &Path,
    callers: &Arc<Callers>,
    ledger: &Arc<Ledger>,
) -> Result<()> {
    let mut state = callers.state();
    let (streams, closed) = &mut *state;
    if *closed || streams.len() >= MAX_SIBLINGS {
        return Err(Error::Refused(format!(
            "a sandbox may run {MAX_SIBLINGS} siblings at once; wait for one, or end a context"
        )));
    }
    callers.any.store(true, Ordering::SeqCst);
    let spawn = || {
        let mut letter = File::from(memfd_create("commission", MemfdFlags::CLOEXEC)?);
        letter.write_all(&serde_json::to_vec(commission)?).and(letter.rewind())?;
        let mut helper = Command::new(binary);
        helper.arg(ROLE).stdin(OwnedFd::from(stream.try_clone()?)).stdout(letter);
        let (line, theirs) = UnixStream::pair()?;
        let helper = helper.stderr(OwnedFd::from(theirs)).process_group(0).spawn()?;
        callers.helpers().0.push(Pid::from_child(&helper));
        let (stream, callers, ledger) = (stream.clone(), callers.clone(), ledger.clone());
        thread::Builder::new().spawn(move || {
            ledger.serve(line);
            callers.reap(helper);
            callers.state().0.retain(|other| !Arc::ptr_eq(other, &stream));
            callers.changed.notify_all();
        })
    };
    spawn().map(|_| streams.push(stream.clone())).step("start the sibling's supervisor")
}

impl Drop for Nest {
    fn drop(&mut self) {
        self.unlink();
        _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        let mut state = self.callers.state();
        state.1 = true;
        state.0.iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
        drop(self.callers.changed.wait_timeout_while(state, PARTING, |state| !state.0.is_empty()));
    }
}
