//! Waits for the sandbox's programs to catch up with their input. X has no way to ask them, but one
//! that has events to read is ready to run, however long a CPU quota keeps it waiting.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use x11rb::protocol::xproto::ConnectionExt as _;
use x11rb::rust_connection::RustConnection;

use super::Outcome;

/// The longest waits, since some program may always be busy.
pub const A_CLICK: Duration = Duration::from_millis(400);
pub const BRIEFLY: Duration = Duration::from_secs(2);
pub const FULLY: Duration = Duration::from_secs(5);
/// Quiet must last for this many looks, which is longer than a frame.
const LOOKS: u32 = 4;
const BETWEEN: Duration = Duration::from_millis(12);

pub fn wait(connection: &RustConnection, at_most: Duration) -> Outcome<()> {
    connection.get_input_focus()?.reply()?;
    let (start, mut quiet) = (Instant::now(), 0);
    while quiet < LOOKS && start.elapsed() < at_most {
        sleep(BETWEEN);
        quiet = if is_another_busy() { 0 } else { quiet + 1 };
    }
    Ok(())
}

fn is_another_busy() -> bool {
    let own = std::process::id().to_string();
    let list = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
    let others = list("/proc".into()).filter(|entry| {
        entry.file_name().to_str().is_some_and(|name| name != own && name.parse::<u32>().is_ok())
    });
    let mut threads = others.flat_map(|process| list(process.path().join("task")));
    threads.any(|thread| {
        let status = fs::read(thread.path().join("stat")).unwrap_or_default();
        // The state follows the name, which may hold any byte.
        let state = status.iter().rposition(|byte| *byte == b')').and_then(|at| status.get(at + 2));
        matches!(state, Some(b'R' | b'D'))
    })
}
