//! The socket over which a sandbox that is granted `run_code` asks for a sibling.
//!
//! The supervisor reads nothing from it. For each connection it starts a helper, which moves into
//! the sandbox's cgroups, hears the request, and is the sibling's supervisor.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use bulkhead_audit::Entry;
use bulkhead_jail::{Jail, Launcher};
use bulkhead_plan::{Access, Mount, Parent, Plan, Tier, Tool};
use bulkhead_sys::signal::with_all_blocked;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::audit::Audit;
use crate::error::{Error, Result, Step};
use crate::files::View;
use crate::sandbox::made_up_name;
use crate::{Home, own, paths, rules};

/// The socket's path inside.
pub const SOCKET: &str = "/.bulkhead/code.sock";
/// The first argument that makes the `bulkhead` binary a helper.
pub const ROLE: &str = "--nested";
/// Siblings that one sandbox may have at once.
pub const MAX_SIBLINGS: usize = 16;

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
    /// The sibling's name, as the parent's audit log has it.
    pub name: String,
    /// Bulkhead's folder.
    pub home: Option<PathBuf>,
    log: PathBuf,
    cgroups: Vec<PathBuf>,
}

impl Commission {
    /// For the helper: reads it, and moves this process under the parent's limits.
    pub fn accept() -> Result<Self> {
        let read = || {
            let mut text = Vec::new();
            File::from(io::stdout().as_fd().try_clone_to_owned()?).read_to_end(&mut text)?;
            io::Result::Ok(serde_json::from_slice::<Self>(&text)?)
        };
        let commission = read().step("read the supervisor's commission")?;
        bulkhead_jail::join_as_supervisor(&commission.cgroups)?;
        Ok(commission)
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
}

/// The connections whose helpers are alive, and whether more are taken.
#[derive(Debug, Default)]
struct Callers {
    state: Mutex<(Vec<Arc<UnixStream>>, bool)>,
    changed: Condvar,
}

impl Callers {
    fn state(&self) -> MutexGuard<'_, (Vec<Arc<UnixStream>>, bool)> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Nest {
    /// Shows the socket and the `bulkhead` binary, if the plan grants that.
    pub fn open(
        plan: &Plan,
        home: Option<&Home>,
        launcher: &Launcher,
        view: &mut View,
    ) -> Result<Option<Self>> {
        if !plan.tools.contains(&Tool::RunCode) {
            return Ok(None);
        }
        if plan.tier != Tier::Native {
            let tier = plan.tier.name();
            return Err(Error::Refused(format!(
                "the {tier} tier cannot grant the tool `run_code`"
            )));
        }
        let nowhere = || Error::Refused("`run_code` needs a home folder; set BULKHEAD_HOME".into());
        let (home, name, binary) =
            (home.ok_or_else(nowhere)?, made_up_name()?, own::binary(launcher)?);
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
        let (listener, path) = listen().step("make the socket for `run_code`")?;
        let files = [(&path, SOCKET), (&binary, own::BINARY)];
        let files = files.map(|(source, target)| Mount::new(source, target, Access::ReadOnly));
        let (listener, home, callers) = (listener.into(), home.path().into(), Arc::default());
        let nest = Self { listener, path: Some(path), binary, home, callers };
        let missing =
            files.into_iter().filter(|it| plan.own.iter().all(|own| own.target != it.target));
        own::show(&missing.collect::<Vec<_>>(), view)?;

        let mut search = OsString::from(Path::new(own::BINARY).parent().unwrap_or(Path::new("/")));
        search.extend(view.env.get("PATH").into_iter().flat_map(|rest| [":".as_ref(), &**rest]));
        view.set("PATH", search);
        Ok(Some(nest))
    }

    /// Starts taking requests.
    pub fn serve(&self, plan: &Plan, jail: &Jail, audit: Arc<Audit>) -> Result<()> {
        let unlogged = || Error::Refused("`run_code` needs an audit log; set BULKHEAD_HOME".into());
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
        };
        let (listener, callers, binary) =
            (self.listener.clone(), self.callers.clone(), self.binary.clone());
        // The log closes when its last holder goes, which must be the sandbox.
        let audit = Arc::downgrade(&audit);
        let accept = move || {
            for stream in listener.incoming().map_while(Result::ok).map(Arc::new) {
                let Some(audit) = audit.upgrade() else { return };
                if let Err(error) = commit(&stream, &commission, &binary, &callers, &audit) {
                    _ = (&*stream).write_all(
                        format!("{}\n", json!({"failed": error.to_string()})).as_bytes(),
                    );
                }
            }
        };
        with_all_blocked(|| thread::Builder::new().spawn(accept)).map(drop).step("start a thread")
    }

    /// Call once the socket is mounted inside. A kill then leaves no file behind.
    pub fn unlink(&mut self) {
        _ = self.path.take().map(fs::remove_file);
    }
}

/// Records a request, and hands it to a helper.
fn commit(
    stream: &Arc<UnixStream>,
    template: &Commission,
    binary: &Path,
    callers: &Arc<Callers>,
    audit: &Audit,
) -> Result<()> {
    let mut state = callers.state();
    let (streams, closed) = &mut *state;
    if *closed || streams.len() >= MAX_SIBLINGS {
        return Err(Error::Refused(format!(
            "a sandbox may run {MAX_SIBLINGS} siblings at once; wait for one, or end a context"
        )));
    }
    let commission =
        Commission { name: made_up_name()?.replace("run", "code"), ..template.clone() };
    audit.require(&json!({"kind": "nested", "name": commission.name}))?;
    let spawn = || {
        let mut letter = File::from(memfd_create("commission", MemfdFlags::CLOEXEC)?);
        letter.write_all(&serde_json::to_vec(&commission)?).and(letter.rewind())?;
        let mut helper = Command::new(binary);
        helper.arg(ROLE).stdin(OwnedFd::from(stream.try_clone()?)).stdout(letter);
        let mut helper = helper.stderr(Stdio::null()).process_group(0).spawn()?;
        let (stream, callers) = (stream.clone(), callers.clone());
        thread::Builder::new().spawn(move || {
            _ = helper.wait();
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
