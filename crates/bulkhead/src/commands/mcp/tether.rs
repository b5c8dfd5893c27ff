//! Ends a long-lived sandbox with the process that made it, however that ends.
//!
//! The maker holds the lock on a file that names the sandbox. A detached process waits for that
//! lock. If both are killed, as by a reboot, the next maker finds the file unlocked.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bulkhead_plan::Plan;
use bulkhead_runtime::Home;

use crate::error::Error;
use crate::kept;
use crate::output::say;
use crate::summary::to_review;

/// The folder's name has the version of its files. Each is named by an id, and holds a name.
const FOLDER: &str = "tethers/1";
/// Holds the id in the sandbox's plan, since another sandbox may have, or later take, its name.
const VARIABLE: &str = "BULKHEAD_MCP";

/// Dropping it removes the sandbox.
pub struct Tether {
    path: PathBuf,
    _lock: File,
}

impl Tether {
    /// Call before the sandbox is made. It gets a name if it has none.
    pub fn tie(plan: &mut Plan) -> Result<Self, Error> {
        let folder = folder()?;
        let failed = |cause| Error::io("use", &folder, cause);
        let others = fs::read_dir(&folder).map_err(failed)?.flatten().map(|entry| entry.path());
        for path in others.filter(|path| path.extension().is_none()) {
            if let Some(_lock) = File::open(&path).ok().filter(|file| file.try_lock().is_ok()) {
                release(&path);
            }
        }
        // It gets its name once it is locked, so that nobody takes it for a dead maker's.
        let mut draft = tempfile::Builder::new();
        let mut file =
            draft.prefix("").suffix(".new").rand_bytes(10).tempfile_in(&folder).map_err(failed)?;
        let path = file.path().with_extension("");
        let id = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let name = plan.name.get_or_insert_with(|| format!("mcp-{}", id.to_lowercase()));
        file.as_file().lock().and_then(|()| file.write_all(name.as_bytes())).map_err(failed)?;
        let tether = Self { _lock: file.persist(&path).map_err(|it| failed(it.error))?, path };
        plan.env.insert(VARIABLE.into(), (&id).into());

        let mut waiter = Command::new("/proc/self/exe");
        waiter.args(["mcp", "--outlive", &id]).current_dir("/");
        let started = waiter.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        started.env("BULKHEAD_HOME", home()?.path()).status().map_err(failed)?;
        Ok(tether)
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        release(&self.path);
    }
}

/// Detaches, and waits for the end of the maker whose tether has this id.
pub fn outlive(id: &str) -> Result<(), Error> {
    bulkhead_sys::fork::detach()?;
    let path = folder()?.join(Path::new(id).file_name().unwrap_or_default());
    let lock = File::open(&path)?;
    lock.lock()?;
    release(&path);
    Ok(())
}

fn home() -> Result<Home, Error> {
    Home::find().ok_or_else(|| Error::new("there is no home folder; set BULKHEAD_HOME"))
}

fn folder() -> Result<PathBuf, Error> {
    let home = home()?;
    home.create(FOLDER).map_err(|cause| Error::io("use", home.path(), cause))
}

/// Changes that wait for review keep the sandbox's files.
fn release(path: &Path) {
    let kept = fs::read_to_string(path).ok().and_then(|name| kept::named(&name).ok());
    let is_tied = |plan: &Plan| plan.env.get(VARIABLE).map(|id| &**id) == path.file_name();
    if let Some(kept) = kept.filter(|kept| kept.info().is_ok_and(|info| is_tied(&info.plan))) {
        let ended = kept.remove(false).inspect_err(|why| say(why)).or_else(|_| kept.stop());
        to_review(&ended.unwrap_or_default()).into_iter().for_each(say);
    }
    _ = fs::remove_file(path);
}
