//! Runs the real binary as a user would. Nothing here depends on the tier, which
//! `BULKHEAD_TEST_TIER` chooses.

#![allow(dead_code, reason = "each test binary uses its own part")]

pub mod daemon;
pub mod kube;
pub mod lab;
pub mod screen;
pub mod second_kernel;
pub mod tier;

use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// The unprivileged caller. It has no entry in `/etc/passwd`.
pub const STRANGER: u32 = 54321;
pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
const NO_CGROUP: &str = "bulkhead: default limits are not enforced";

/// Runs `test` as the present user and, if that is root, again as an unprivileged one.
pub fn each_caller(test: impl Fn(&Host)) {
    let both = geteuid().is_root() && env::var_os("BULKHEAD_TEST_ONE_CALLER").is_none();
    for user in [None].into_iter().chain(both.then_some(Some(STRANGER))) {
        eprintln!("caller: {}", user.unwrap_or(geteuid().as_raw()));
        test(&Host::of(user));
    }
}

/// A folder under `target/`, where `scripts/install-needs` puts tools.
pub fn installed(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target").join(path);
    path.canonicalize().unwrap_or_else(|_| panic!("{path:?} is missing: run scripts/test"))
}

/// A caller with a scratch `home`, `state` and `project`, which is its working directory.
pub struct Host {
    _folder: TempDir,
    /// A folder at the start of its `PATH`, out of every grant's reach.
    monitor: OnceLock<TempDir>,
    pub root: PathBuf,
    pub project: PathBuf,
    pub binary: PathBuf,
    /// `None` is the user who runs the tests.
    pub user: Option<u32>,
}

impl Host {
    pub fn new() -> Self {
        Self::of(None)
    }

    pub fn of(user: Option<u32>) -> Self {
        let folder = tempfile::Builder::new().prefix("bh").tempdir_in("/var/tmp").unwrap();
        let root = folder.path().canonicalize().unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        let (project, binary) = (root.join("project"), root.join("bin/bulkhead"));
        for name in ["project", "home", "bin"] {
            fs::create_dir(root.join(name)).unwrap();
        }
        // Another user may be unable to reach the build folder. A copy that this process wrote
        // could still be open in a fork of it, and would then refuse to run.
        let built =
            &env::var("BULKHEAD_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_bulkhead").into());
        if fs::hard_link(built, &binary).is_err() {
            assert!(
                Command::new("cp").arg("-p").arg(built).arg(&binary).status().unwrap().success()
            );
        }
        let host = Self { _folder: folder, monitor: OnceLock::new(), root, project, binary, user };
        ["", "project", "home"].iter().for_each(|name| host.own(&host.root.join(name)));
        host.prepare(&tier::CHOSEN);
        host
    }

    /// The caller's user id.
    pub fn uid(&self) -> u32 {
        self.user.unwrap_or(geteuid().as_raw())
    }

    /// Makes a path the caller's.
    pub fn own(&self, path: &Path) {
        std::os::unix::fs::lchown(path, self.user, self.user).unwrap();
    }

    /// A path from the project folder, such as `../home/.ssh/key`, without the dots.
    pub fn path(&self, name: &str) -> PathBuf {
        name.strip_prefix("../").map_or_else(|| self.project.join(name), |up| self.root.join(up))
    }

    /// Creates a folder of the caller's, with its parents.
    pub fn folder(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        self.create(&path);
        path
    }

    fn create(&self, folder: &Path) {
        if !folder.exists() {
            self.create(folder.parent().unwrap());
            fs::create_dir(folder).unwrap();
            self.own(folder);
        }
    }

    /// Writes a file of the caller's. One that starts with `#!` is executable.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        self.create(path.parent().unwrap());
        fs::write(&path, &contents).unwrap();
        if contents.as_ref().starts_with(b"#!") {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        self.own(&path);
        path
    }

    pub fn link(&self, name: &str, target: impl AsRef<Path>) {
        symlink(target, self.path(name)).unwrap();
        self.own(&self.path(name));
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A program on the host, as the caller, with a clean environment and `bulkhead` on its path.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.project).env_clear().stdin(Stdio::null());
        let monitor = self.monitor.get().map(|folder| folder.path().into());
        let folders = monitor.into_iter().chain(env::split_paths(SYSTEM_PATH));
        command.env("PATH", env::join_paths(folders.chain([self.root.join("bin")])).unwrap());
        command.env("HOME", self.root.join("home")).env("BULKHEAD_HOME", self.root.join("state"));
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    /// The same in a network namespace of its own, where it reaches only the servers that it starts.
    pub fn offline(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.command("unshare");
        command.args(if self.uid() == 0 { &["-n"][..] } else { &["-nc", "--keep-caps"] });
        command.args(["sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]).arg(program);
        command
    }

    /// `bulkhead` with these words.
    pub fn bulkhead(&self, words: &str) -> Command {
        let mut command = self.command(&self.binary);
        command.args(words.split_whitespace());
        command
    }

    /// `bulkhead run FLAGS -- sh -c SCRIPT`, with no CPU quota unless the flags set one.
    pub fn sandboxed(&self, flags: &str, script: &str) -> Command {
        let mut command = self.bulkhead(&format!("{} {flags} -- sh -c", run_words()));
        command.arg(script);
        command
    }

    /// Runs a shell script in a sandbox.
    pub fn run(&self, flags: &str, script: &str) -> Ran {
        Ran::of(&mut self.sandboxed(flags, script))
    }

    /// Runs a Python program in a sandbox.
    pub fn python(&self, flags: &str, program: &str) -> Ran {
        Ran::of(self.sandboxed(flags, r#"exec /usr/bin/python3 -c "$0""#).arg(program))
    }

    /// Runs a shell script in a sandbox, and returns its report too.
    pub fn report(&self, flags: &str, script: &str) -> (Ran, Value) {
        let ran = self.run(&format!("--report ../report.json {flags}"), script);
        (ran, serde_json::from_str(&self.read("../report.json")).unwrap())
    }

    /// Runs a shell script on the host, as the caller. In it, `$RUN` is `bulkhead run`.
    pub fn outside(&self, script: &str) -> Ran {
        let run = format!("bulkhead {}", run_words());
        Ran::of(self.command("bash").env("RUN", run).arg("-c").arg(script))
    }

    /// Starts a script in a sandbox, with pipes for its input and output.
    pub fn start(&self, flags: &str, script: &str) -> Running {
        Running::of(&mut self.sandboxed(flags, script))
    }
}

pub fn run_words() -> String {
    format!("run --cpus none {}", tier::flags(&tier::CHOSEN)).trim_end().into()
}

/// A finished process.
#[derive(Debug)]
pub struct Ran {
    /// Negative for a signal.
    pub code: i32,
    pub stdout: String,
    /// Without the warning of a caller who has no cgroup.
    pub stderr: String,
    /// Whether that warning was there.
    pub warned: bool,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// Its output, if it succeeded.
    #[track_caller]
    pub fn ok(&self) -> &str {
        assert_eq!(self.code, 0, "\nstdout: {}\nstderr: {}", self.stdout, self.stderr);
        self.stdout.trim_end()
    }

    /// Its output, if it succeeded and wrote nothing to stderr.
    #[track_caller]
    pub fn clean(&self) -> &str {
        assert_eq!((self.code, &*self.stderr), (0, ""), "\nstdout: {}", self.stdout);
        self.ok()
    }

    /// Checks that it failed, with `text` on stderr.
    #[track_caller]
    pub fn fails(&self, text: &str) {
        assert!(self.code != 0 && self.stderr.contains(text), "no failure with {text:?}: {self:?}");
    }

    /// Checks that Bulkhead refused to start the command, with `text` in the reason.
    #[track_caller]
    pub fn refused(&self, text: &str) {
        assert_eq!((self.code, &*self.stdout), (125, ""), "{}", self.stderr);
        self.fails(text);
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let all = String::from_utf8_lossy(&output.stderr);
        let stderr: String =
            all.split_inclusive('\n').filter(|it| !it.starts_with(NO_CGROUP)).collect();
        Self {
            code: output.status.code().unwrap_or_else(|| -output.status.signal().unwrap()),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            warned: stderr != all,
            stderr,
        }
    }
}

/// A process that is killed when this is dropped.
pub struct Running {
    pub child: Child,
    pub stdout: BufReader<ChildStdout>,
}

impl Running {
    pub fn of(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// The next line of output, without its end. Empty once there is no more.
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub fn send(&mut self, line: &str) {
        std::io::Write::write_all(
            self.child.stdin.as_mut().unwrap(),
            format!("{line}\n").as_bytes(),
        )
        .unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for its exit status, with its input still open.
    #[track_caller]
    pub fn wait(&mut self) -> Option<i32> {
        eventually("it ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Waits until `holds`.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let (start, slowness) = (Instant::now(), if tier::name() == "microvm" { 5 } else { 1 });
    while !holds() {
        assert!(start.elapsed() < PATIENCE * slowness, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The processes beneath one, on the host.
pub fn descendants(pid: u32) -> Vec<u32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String =
        tasks.flat_map(|it| fs::read_to_string(it.path().join("children"))).collect();
    let children = lists.split_whitespace().map(|child| child.parse().unwrap());
    children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

/// The cgroups that these supervisors have made.
pub fn cgroups_of(pids: &[u32]) -> Vec<String> {
    let (mut folders, mut found) = (vec![PathBuf::from("/sys/fs/cgroup")], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = entry.file_name().into_string().unwrap();
            if pids.iter().any(|pid| name.starts_with(&format!("bulkhead-{pid}-"))) {
                found.push(name);
            } else if entry.file_type().unwrap().is_dir() {
                folders.push(entry.path());
            }
        }
    }
    found
}
