//! Compiles modules in a jail, and keeps the result by the module's hash and the engine's version.
//!
//! The compiler only writes to a pipe. At worst it spoils the entry of the module that it was
//! given, and an entry is only ever run in a jail.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use bulkhead_plan::report::Reason;
use bulkhead_plan::{Plan, Profile, Tier};
use bulkhead_runtime::{Command, Home, Options, Sandbox, own};
use bulkhead_wasm::{ENGINE, MAX_MODULE_BYTES, check_header};
use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::error::{Result, Step, refused, shown};
use crate::worker::{self, Work};

const FOLDER: &str = "wasm/cache";
/// Beyond this, the entries that were used longest ago go.
const CAPACITY: u64 = 2 << 30;
const MAX_OUTPUT: u64 = 1 << 30;
const COMPILE_MEMORY: u64 = 4 << 30;
const COMPILE_TIME: Duration = Duration::from_secs(15 * 60);

/// A module, and the place of its compiled code.
pub struct Entry {
    module: PathBuf,
    bytes: Vec<u8>,
    pub path: PathBuf,
}

impl Entry {
    pub fn of(module: &Path, home: &Home) -> Result<Self> {
        let mut entry = Self { module: module.into(), bytes: Vec::new(), path: PathBuf::new() };
        let mut file = File::open(module).step_on("read", module)?;
        let length = file.metadata().step_on("read", module)?.len();
        // The start is judged first, so that the wrong file is refused without being read.
        for most in [4096, MAX_MODULE_BYTES] {
            (&mut file).take(most).read_to_end(&mut entry.bytes).step_on("read", module)?;
            if let Err(why) = check_header(&entry.bytes, length.max(entry.bytes.len() as u64)) {
                return entry.refuse(&why.to_string());
            }
        }
        let folder = home.create(FOLDER).step_on("create", home.path().join(FOLDER))?;
        entry.path = folder.join(format!("{}.{ENGINE}", sha256(&entry.bytes)));
        Ok(entry)
    }

    /// Also marks it as used.
    pub fn is_stored(&self) -> bool {
        File::open(&self.path).map(|file| _ = file.set_modified(SystemTime::now())).is_ok()
    }

    /// `run` is the plan that it is to run with.
    pub fn compile(&self, run: &Plan, options: &Options) -> Result<()> {
        let mut plan = workshop("compile", options)?;
        plan.require.clone_from(&run.require);
        // A short limit is meant for the run, so the compiler gets a minute whatever it is.
        let time = run.limits.timeout.map(|time| time.max(Duration::from_secs(60)));
        plan.limits.timeout = time.or(plan.limits.timeout);
        let command = Command::new(worker::command(&Work::Compile));
        match produce(&plan, options, command, &self.bytes, &self.path)? {
            Ok(()) => self.path.parent().into_iter().for_each(prune),
            Err(why) => return self.refuse(&why),
        }
        Ok(())
    }

    pub fn refuse<T>(&self, why: &str) -> Result<T> {
        refused(shown(&format!("cannot run {}: {why}", self.module.display())))
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    HEXLOWER.encode(digest(&SHA256, bytes).as_ref())
}

/// The plan of a jail that builds something: it has the worker, and no grant.
pub fn workshop(name: &str, options: &Options) -> Result<Plan> {
    let mut plan = Plan::new(Profile::Dev);
    (plan.name, plan.tier, plan.toolchains) = (Some(format!("wasm-{name}")), Tier::Wasm, false);
    (plan.limits.memory, plan.limits.timeout) = (Some(COMPILE_MEMORY), Some(COMPILE_TIME));
    own::show_binary(&mut plan, &options.launcher)?;
    Ok(plan)
}

/// Runs `command` on `input` in a sandbox, and puts its output at `path` in one step. The inner
/// error is the command's own complaint.
pub fn produce(
    plan: &Plan,
    options: &Options,
    command: Command,
    input: &[u8],
    path: &Path,
) -> Result<Result<(), String>> {
    let folder = path.parent().unwrap_or(path);
    let mut draft =
        tempfile::Builder::new().prefix(".").tempfile_in(folder).step_on("write in", folder)?;
    let pipes = || {
        let mut source = File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
        source.write_all(input).and(source.rewind())?;
        io::Result::Ok((source, io::pipe()?, io::pipe()?))
    };
    let (source, (output, stdout), (errors, stderr)) = pipes().step("prepare the input")?;
    let mut sandbox = Sandbox::start_with(plan, options)?;
    let mut complaint = Vec::new();
    let (exit, copied) = thread::scope(|scope| {
        let copier = scope.spawn(|| io::copy(&mut output.take(MAX_OUTPUT), draft.as_file_mut()));
        scope.spawn(|| errors.take(1 << 16).read_to_end(&mut complaint));
        (sandbox.run(command.stdin(source).stdout(stdout).stderr(stderr).last()), copier.join())
    });
    let copied = copied.unwrap_or(Ok(MAX_OUTPUT)).step_on("write", path)?;
    let (exit, report) = (exit?, sandbox.finish()?);
    let complaint = String::from_utf8_lossy(&complaint);
    let complaint = complaint.lines().rfind(|line| !line.trim().is_empty());
    Ok(Err(match exit.reason {
        _ if copied == MAX_OUTPUT => "it is too large to compile".into(),
        Reason::OutOfMemory => format!("compiling it takes over {} GiB", COMPILE_MEMORY >> 30),
        Reason::Timeout => "compiling it takes too long".into(),
        _ if exit.code != 0 => {
            let said = complaint.or(report.notes.last().map(String::as_str));
            said.map_or_else(|| format!("it ended with status {}", exit.code), shown)
        }
        _ => {
            // The folder is private. The file must be readable by whoever the sandbox runs as.
            let file = draft.as_file();
            let settled = file.set_permissions(Permissions::from_mode(0o444)).and(file.sync_all());
            settled.and_then(|()| Ok(draft.persist(path)?)).step_on("write", path)?;
            return Ok(Ok(()));
        }
    }))
}

fn prune(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let described = |it: fs::DirEntry| {
        it.metadata().ok().and_then(|found| Some((found.modified().ok()?, found.len(), it.path())))
    };
    let mut entries: Vec<_> = entries.filter_map(described).collect();
    entries.sort();
    let mut kept = 0;
    for (_, length, path) in entries.into_iter().rev() {
        kept += length;
        if kept > CAPACITY {
            _ = fs::remove_file(path);
        }
    }
}
