//! A Bash that lasts over many commands, with nothing in the sandbox but Bash itself.
//!
//! It reads its script from one pipe, and writes all to another, where a mark follows each command.
//! A sandbox can forge marks, and so misreport its own commands and nothing else.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_plan::sync::lock;
use bulkhead_runtime::Command;
use bulkhead_runtime::kept::{Handle, Kept, Streams};
use data_encoding::HEXLOWER;
use rustix::rand::{GetRandomFlags, getrandom};

use super::answer::Clip;
use super::cancel::GLANCE;
use super::{Cancel, Toolbox};
use crate::error::{Result, Step, refused};

/// Starts a shell whenever it reads the mark, which skips what an earlier one left unread.
const MINDER: &str = r#"trap : INT
while read -r line; do
  [ "$line" = "$0" ] || continue
  bash -s 2>&1
  printf '\036%s%d\0' "$0" $?
done"#;
/// How long a command gets to end after each signal, under any CPU quota.
const GRACE: Duration = Duration::from_secs(3);
const MARK_START: u8 = 0x1e;
const MAX_MARK: usize = 16 << 10;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Status(u8),
    /// It took the shell with it. The next command starts another.
    Exited(u8),
    /// The [`Shell`] is of no further use.
    Lost,
}

pub struct Shell {
    handle: Handle,
    script: SyncSender<String>,
    heard: Arc<(Mutex<Heard>, Condvar)>,
    mark: String,
    /// Its process id and those of its background jobs. There are none before it has started.
    processes: Vec<u32>,
    folder: String,
}

#[derive(Default)]
struct Heard {
    output: Clip,
    mark: Option<String>,
    closed: bool,
}

impl Shell {
    pub fn start(toolbox: &Toolbox) -> Result<Self> {
        let mut random = [0; 12];
        getrandom(&mut random, GetRandomFlags::empty()).step("make up a mark")?;
        let mark = HEXLOWER.encode(&random);
        // Each call has a time limit of its own.
        let command = Command::new(["bash", "-c", MINDER, &mark]).untimed();
        let command = crate::desktop::lend_display(&toolbox.kept, &toolbox.plan, command);
        let process = toolbox.kept.launch(&command, Streams::Pipes { stdin: true }, None)?;
        let Some(mut input) = process.stdin.filter(|_| process.id != 0).map(File::from) else {
            let notes = process.handle.wait()?.notes.join("; ");
            return refused(format!("cannot start Bash in the sandbox: {notes}"));
        };
        let (heard, (script, parts)) = (Arc::default(), mpsc::sync_channel::<String>(1));
        let (listener, own_mark) = (Arc::clone(&heard), mark.clone());
        let write = move || parts.iter().try_for_each(|part| input.write_all(part.as_bytes()));
        let read = move || {
            // What the minder says of a killed shell goes unread, and must not kill the minder.
            let _errors = process.stderr;
            listen(process.stdout.into(), &own_mark, &listener);
        };
        thread::Builder::new().spawn(write).step("start a thread")?;
        thread::Builder::new().spawn(read).step("start a thread")?;
        let (processes, folder) = Default::default();
        Ok(Self { handle: process.handle, script, heard, mark, processes, folder })
    }

    pub fn has_ended(&self) -> bool {
        !matches!(self.handle.try_wait(), Ok(None))
    }

    /// Kills it with its jobs, and waits until they are gone.
    pub fn end(self) {
        self.handle.kill();
        let start = Instant::now();
        while !self.has_ended() && start.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Returns all output since the last command, how this one ended, and whether it was stopped.
    pub fn run(
        &mut self,
        kept: &Kept,
        command: &str,
        timeout: Duration,
        cancel: &Cancel,
    ) -> (Clip, Ending, bool) {
        let (start, mut stopped) = (Instant::now(), false);
        let give_up = || cancel.is_cancelled() || start.elapsed() >= timeout;
        let (mut ending, since) = (None, lock(&self.heard.0).mark.take());
        if since.is_some_and(|mark| matches!(self.understand(&mark), Ending::Exited(_))) {
            lock(&self.heard.0)
                .output
                .push_line("[the earlier shell was killed, so this one is new]\n");
        }
        if self.processes.is_empty() {
            let (mark, folder) = (&self.mark, self.folder.replace('\'', r"'\''"));
            let driver = include_str!("../../drivers/shell.sh");
            self.send(format!(
                "\n{mark}\n__mark={mark}\n{driver}cd -- '{folder}' 2>/dev/null; __end 0\n"
            ));
            ending = self.wait(&give_up).filter(|it| *it != Ending::Status(0));
        }
        if !self.processes.is_empty() {
            // The blank line resets the parser, which an unfinished quote leaves confused.
            self.send(format!(
                "\n{{ __begin {}; for _ in 1; do builtin eval -- \"$__command\" </dev/null 2>&1; \
                 done; __end $?; }} 2>/dev/null\n{command}",
                command.len()
            ));
            ending = self.wait(&give_up);
        }
        if ending.is_none() {
            stopped = true;
            ending = ["INT", "KILL"].into_iter().find_map(|signal| self.stop(kept, signal));
        }
        let output = std::mem::take(&mut lock(&self.heard.0).output);
        (output, ending.unwrap_or(Ending::Lost), stopped)
    }

    /// A shell that has stopped reading times out.
    fn send(&self, script: String) {
        _ = self.script.try_send(script);
    }

    /// Signals the running command, but not the jobs that earlier ones left in the background.
    fn stop(&mut self, kept: &Kept, signal: &str) -> Option<Ending> {
        self.processes.first()?;
        let words = ["bash", "-c", include_str!("../../drivers/shell_stop.sh"), "stop", signal];
        let words = words.map(String::from).into_iter();
        let command = Command::new(words.chain(self.processes.iter().map(u32::to_string)));
        let command = command.folder("/").timeout(GRACE * 5);
        let stopper = kept.launch(&command, Streams::Pipes { stdin: false }, None).ok()?;
        // It must be gone before the next command starts, but a pause must not keep us here.
        let start = Instant::now();
        while matches!(stopper.handle.try_wait(), Ok(None)) && start.elapsed() < GRACE * 5 {
            thread::sleep(Duration::from_millis(2));
        }
        let start = Instant::now();
        self.wait(&|| start.elapsed() >= GRACE)
    }

    fn wait(&mut self, give_up: &dyn Fn() -> bool) -> Option<Ending> {
        loop {
            let waiting = |it: &mut Heard| it.mark.is_none() && !it.closed;
            let woken = self.heard.1.wait_timeout_while(lock(&self.heard.0), GLANCE, waiting);
            let mut heard = woken.unwrap_or_else(PoisonError::into_inner).0;
            let (mark, closed) = (heard.mark.take(), heard.closed);
            drop(heard);
            match mark {
                Some(mark) => return Some(self.understand(&mark)),
                None if closed || self.has_ended() => return Some(Ending::Lost),
                None if give_up() => return None,
                None => {}
            }
        }
    }

    /// A shell's mark is `STATUS PID JOBS...:FOLDER`, and the minder's is `STATUS`.
    fn understand(&mut self, mark: &str) -> Ending {
        let (numbers, folder) = mark.split_once(':').unwrap_or((mark, ""));
        let mut numbers = numbers.split(' ').filter_map(|word| word.parse::<u32>().ok());
        let status = numbers.next().unwrap_or(1) as u8;
        self.processes = numbers.collect();
        if self.processes.is_empty() {
            return Ending::Exited(status);
        }
        self.folder = folder.into();
        Ending::Status(status)
    }
}

/// Reads between calls too, so that a job in the background never waits for its output.
fn listen(mut pipe: File, mark: &str, (heard, changed): &(Mutex<Heard>, Condvar)) {
    let (mut chunk, mut pending) = (vec![0; 16 << 10], Vec::new());
    while let Ok(count @ 1..) = pipe.read(&mut chunk) {
        pending.extend(&chunk[..count]);
        let used = lock(heard).take(&pending, mark.as_bytes());
        pending.drain(..used);
        changed.notify_all();
    }
    lock(heard).closed = true;
    changed.notify_all();
}

impl Heard {
    /// Returns how many bytes it has used. The rest may be the start of a mark.
    fn take(&mut self, bytes: &[u8], mark: &[u8]) -> usize {
        let mut used = 0;
        for at in (0..bytes.len()).filter(|at| bytes[*at] == MARK_START) {
            let rest = &bytes[at + 1..];
            if at < used || !rest.iter().zip(mark).all(|(found, wanted)| found == wanted) {
                continue;
            }
            self.output.push(&bytes[used..at]);
            used = at;
            match rest.iter().take(MAX_MARK).position(|byte| *byte == 0) {
                Some(end) => {
                    self.mark = Some(String::from_utf8_lossy(&rest[mark.len()..end]).into());
                    used += end + 2;
                }
                None if rest.len() < MAX_MARK => return used,
                None => {}
            }
        }
        self.output.push(&bytes[used..]);
        bytes.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_is_found_wherever_the_stream_is_cut() {
        let stream = b"a\x1e\x1eMAb\x1eMARK0 7 :/\x1e\0c";
        for size in 1..=stream.len() {
            let (mut heard, mut pending) = (Heard::default(), Vec::new());
            for chunk in stream.chunks(size) {
                pending.extend(chunk);
                pending.drain(..heard.take(&pending, b"MARK"));
            }
            assert_eq!(heard.mark.as_deref(), Some("0 7 :/\x1e"));
            assert_eq!(heard.output.into_text(), "a\x1e\x1eMAbc");
        }
    }
}
