//! Asks an installed program a question.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::source::read_bounded;

const PATIENCE: Duration = Duration::from_secs(10);

/// What it printed, if it succeeded in time.
pub(super) fn output(program: &Path, arguments: &[&OsStr]) -> Option<String> {
    let deadline = Instant::now() + PATIENCE;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn().ok()?;
    let (stdout, (sender, receiver)) = (child.stdout.take()?, mpsc::channel());
    thread::spawn(move || sender.send(read_bounded(stdout)));
    let bytes = receiver.recv_timeout(PATIENCE);
    while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
    // If it has ended, there is nothing to kill.
    let _ = child.kill();
    child.wait().ok().filter(|status| status.success())?;
    Some(String::from_utf8_lossy(&bytes.ok()?.ok()?).into_owned())
}
