//! Fetches a secret's value from where the plan says.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_plan::secret::Source;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::{Value, Vault};

/// Long enough for a person to unlock a password manager.
const COMMAND_TIME: Duration = Duration::from_secs(120);

/// Where to look for a value that may have changed since the start.
#[derive(Debug)]
pub enum Watch {
    Nothing,
    /// `fallback` is the caller's variable, and is dropped once the vault has had an entry. A
    /// removal must revoke, and not bring an older value back.
    Vault {
        vault: Vault,
        entry: String,
        fallback: Option<Value>,
    },
    File(PathBuf),
}

/// The value at the start, and what to watch. An error says what to do.
pub fn open(
    source: &Source,
    vault: Option<&Vault>,
    variable: &dyn Fn(&str) -> Option<OsString>,
) -> Result<(Value, Watch), String> {
    let from_caller = |name: &str, missing: String| {
        let text = variable(name).ok_or(missing)?;
        Value::new(text.as_encoded_bytes()).map_err(|error| format!("in ${name}, {error}"))
    };
    match source {
        Source::Vault(entry) => {
            let stored = vault.map(|vault| vault.get(entry)).transpose();
            let stored = stored.map_err(|error| error.to_string())?.flatten();
            let is_stored = stored.is_some();
            let missing = format!("run `bulkhead secret set {entry}`, or export {entry}");
            let value = stored.map_or_else(|| from_caller(entry, missing), Ok)?;
            let fallback = (!is_stored).then(|| value.clone());
            let watch = |vault| Watch::Vault { vault, entry: entry.clone(), fallback };
            Ok((value, vault.cloned().map_or(Watch::Nothing, watch)))
        }
        Source::Env(name) => Ok((from_caller(name, format!("export {name}"))?, Watch::Nothing)),
        Source::File(path) => {
            let value = File::open(path).and_then(Value::read);
            let value =
                value.map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
            // A pipe can be read only once.
            Ok((value, if path.is_file() { Watch::File(path.clone()) } else { Watch::Nothing }))
        }
        Source::Command { words, .. } => {
            Ok((run(words, &search_path(source, variable))?, Watch::Nothing))
        }
        _ => Err("this version of Bulkhead cannot read its source".into()),
    }
}

impl Watch {
    /// The value now, given the `last` one. There is none if it is gone or cannot be read.
    pub fn look(&mut self, last: Option<&Value>) -> Option<Value> {
        match self {
            Self::Nothing => last.cloned(),
            Self::Vault { vault, entry, fallback } => match vault.get(entry) {
                Ok(None) => fallback.clone(),
                found => {
                    *fallback = None;
                    found.ok().flatten()
                }
            },
            Self::File(path) => {
                // Opening a pipe that took the file's place would stop all traffic.
                fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
                File::open(path).and_then(Value::read).ok()
            }
        }
    }
}

/// The caller's `PATH`, for a source that is a command.
pub fn search_path(source: &Source, variable: &dyn Fn(&str) -> Option<OsString>) -> OsString {
    let own = matches!(source, Source::Command { .. }).then(|| variable("PATH")).flatten();
    own.filter(|path| !path.is_empty()).unwrap_or_else(|| "/usr/bin:/bin".into())
}

/// Runs a program and takes what it prints. It starts no thread, so the caller can still fork.
pub fn run(words: &[String], path: &OsStr) -> Result<Value, String> {
    let (program, arguments) = words.split_first().ok_or("its command is empty")?;
    // Not in the workspace, where the sandbox could have left a file for the program to load.
    let mut command = Command::new(program);
    command.args(arguments).current_dir("/").env("PWD", "/").env("PATH", path);
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = child.map_err(|cause| format!("cannot run `{program}`: {cause}"))?;
    let outcome = finish(&mut child, Instant::now() + COMMAND_TIME);
    // Both fail harmlessly for a child that has been waited for.
    let _ = (child.kill(), child.wait());
    outcome.map_err(|cause| format!("from `{program}`, {cause}"))
}

fn finish(child: &mut Child, deadline: Instant) -> io::Result<Value> {
    let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let value = Value::read(Timed { output, deadline });
    while Instant::now() < deadline {
        match child.try_wait()? {
            Some(status) if status.success() => return value,
            Some(status) => return Err(io::Error::other(format!("{status}"))),
            None => thread::sleep(Duration::from_millis(1)),
        }
    }
    Err(io::Error::other("there was no answer in two minutes"))
}

struct Timed {
    output: ChildStdout,
    deadline: Instant,
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let left = left.try_into().map_err(io::Error::other)?;
        let mut watched = [PollFd::new(&self.output, PollFlags::IN)];
        match retry_on_intr(|| poll(&mut watched, Some(&left)))? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ => self.output.read(buffer),
        }
    }
}
