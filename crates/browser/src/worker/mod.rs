//! Runs inside the sandbox: makes a profile, starts the browser on it, and removes it at the end.
//!
//! The browser's protocol is on the standard input and output. The browser ends when the input
//! closes. Nothing here is trusted outside.

mod camoufox;
mod chromium;
mod firefox;
mod fonts;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{env, thread};

use bulkhead_plan::browser::Engine;
use bulkhead_plan::report::Exit;
use bulkhead_plan::sync::lock;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, Step};
use crate::{Identity, prepare};

pub const ROLE: &str = "--browser-worker";
/// It is in memory, also in a long-lived sandbox, so no stop, snapshot or fork keeps a profile.
const PROFILES: &str = "/run/browser";
const PRELOAD: &[u8] = bulkhead_sys::preload::BROWSER;
/// How many of a browser's last lines are shown when it fails.
const LAST_LINES: usize = 6;

/// The worker's one argument.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub engine: Engine,
    pub program: Option<PathBuf>,
    pub identity: Identity,
}

/// A folder for all that one browser writes, but for its downloads.
struct Profile {
    path: PathBuf,
    _in_use: File,
}

pub fn main() -> ExitCode {
    run().map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        _ = writeln!(io::stderr(), "{error}");
        Exit::SETUP_FAILED.code.into()
    })
}

fn run() -> Result<()> {
    let orders = serde_json::from_str(&env::args().nth(2).unwrap_or_default());
    let Orders { engine, program, identity } = orders.step("read the browser's settings")?;
    let program = prepare::find(engine, program.as_deref(), &[])?;
    let profile = Profile::new().step("make the browser's profile")?;
    let command = match engine {
        Engine::Chromium => chromium::command(&program, &profile, &identity),
        _ => firefox::command(&program, &profile, &identity),
    };
    let mut command = command.step("fill the browser's profile")?;
    profile.settle(&mut command, &identity).step("fill the browser's profile")?;
    if engine == Engine::Camoufox {
        camoufox::configure(&mut command, &program, &identity)?;
    }
    let mut browser =
        command.process_group(0).stderr(Stdio::piped()).spawn().step("start the browser")?;
    let group = Pid::from_child(&browser);

    let last = Arc::new(Mutex::new(VecDeque::new()));
    let (lines, (done, read_all)) = (last.clone(), mpsc::channel::<()>());
    let errors = browser.stderr.take().into_iter().flat_map(|it| BufReader::new(it).split(b'\n'));
    thread::spawn(move || {
        let mut relay = (engine != Engine::Chromium).then_some(firefox::relay);
        for line in errors.map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line).into_owned();
            if let Some(address) = firefox::address_in(&line)
                && let Some(relay) = relay.take()
            {
                thread::spawn(move || (relay(address), kill_process_group(group, Signal::KILL)));
            }
            let mut lines = lock(&lines);
            lines.push_back(line);
            if lines.len() > LAST_LINES {
                lines.pop_front();
            }
        }
        drop(done);
    });
    thread::spawn(move || {
        while !is_dismissed(None) {}
        kill_process_group(group, Signal::KILL)
    });

    let status = browser.wait().step("wait for the browser")?;
    _ = kill_process_group(group, Signal::KILL);
    if status.success() || is_dismissed(Some(&Default::default())) {
        return Ok(());
    }
    _ = read_all.recv_timeout(Duration::from_secs(1));
    let said: String = lock(&last).iter().flat_map(|line| ["\n  ", line]).collect();
    Err(Error::Lost(format!("{} ended with {status}{said}", program.display())))
}

/// Whether the input has closed. It reads none of it.
fn is_dismissed(patience: Option<&rustix::event::Timespec>) -> bool {
    poll(&mut [PollFd::new(&io::stdin(), PollFlags::empty())], patience) == Ok(1)
}

impl Profile {
    /// Also removes those of browsers that were killed.
    fn new() -> io::Result<Self> {
        fs::create_dir_all(PROFILES)?;
        let turn = File::open(PROFILES)?;
        turn.lock()?;
        for old in fs::read_dir(PROFILES)?.flatten().map(|it| it.path()) {
            if File::open(&old).is_ok_and(|it| it.try_lock().is_ok()) {
                _ = fs::remove_dir_all(old);
            }
        }
        let path = tempfile::Builder::new().prefix("").tempdir_in(PROFILES)?.keep();
        let in_use = File::open(&path)?;
        in_use.lock().map(|()| Self { path, _in_use: in_use })
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        fs::create_dir_all(path.parent().unwrap_or(Path::new("/")))?;
        fs::write(&path, contents)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).map(|()| path)
    }

    /// Gives a browser of any kind its folders, and the parts of its identity that it takes from
    /// the system.
    fn settle(&self, browser: &mut Command, identity: &Identity) -> io::Result<()> {
        let elsewhere = env::vars_os().map(|(name, _)| name).filter(|name| {
            ["XDG_", "LC_"]
                .iter()
                .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        });
        for name in elsewhere {
            browser.env_remove(name);
        }
        browser.env("HOME", &self.path).env("TMPDIR", &self.path);
        browser.env("TZ", &identity.time_zone).env("LANGUAGE", identity.locale.replace('-', "_"));
        browser.env("FONTCONFIG_FILE", self.write("fonts.conf", fonts::settings(identity))?);
        browser.env("LD_PRELOAD", self.write("identity.so", PRELOAD)?);
        browser.env("BULKHEAD_CORES", identity.cores.to_string());
        Ok(())
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        // A process that is just being killed may still add a file.
        _ = (0..20).any(|_| fs::remove_dir_all(&self.path).is_ok());
    }
}
