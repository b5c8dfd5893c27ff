//! The sandbox's own Python, Node.js or Bash, as a child that a small driver keeps alive.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_plan::code::{DriverSays, Language, Verdict};
use bulkhead_plan::report::{Exit, Reason};
use bulkhead_wasm::{GRACE, sources};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::{FdFlags, fcntl_setfd, ioctl_fionread, retry_on_intr};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;
use tempfile::TempDir;

use super::outbox::Outbox;
use super::{Interpreter, Switch};
use crate::code::{Cell, MAX_DISPLAY_BYTES, Output};
use crate::error::{Result, Step, refused};
use crate::wire::Reply;

/// Loads each source as a module whose name keeps it out of tracebacks.
const PYTHON_LOADER: &str = "import sys
for name in ('bulkhead_cell', 'bulkhead_driver'):
    module = sys.modules[name] = type(sys)(name)
    exec(compile(sys.argv.pop(1), name, 'exec'), vars(module))";
/// How often a silent child is looked at. Its own children may keep its pipes open.
const GLANCE: Duration = Duration::from_millis(50);

fn command(language: Language) -> Command {
    let node = format!("{{{}{}}}", sources::JAVASCRIPT_CELL, include_str!("../../drivers/node.js"));
    let words: &[&str] = match language {
        Language::Python => {
            let driver = include_str!("../../drivers/python.py");
            &["python3", "-u", "-c", PYTHON_LOADER, sources::PYTHON_CELL, driver]
        }
        Language::Javascript => &["node", "-e", &node],
        _ => &["bash", "-c", include_str!("../../drivers/bash.sh"), "bash"],
    };
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    command
}

pub struct Child {
    language: Language,
    process: process::Child,
    requests: Option<io::PipeWriter>,
    /// Its standard output and error, and its driver's messages, until each ends.
    pipes: [Option<File>; 3],
    message: Vec<u8>,
    bell: Arc<OwnedFd>,
    outbox: Arc<Outbox>,
    scripts: Option<TempDir>,
}

/// One cell's progress.
struct Run {
    room: u64,
    deadline: Option<Instant>,
    limit: Option<Reason>,
    running: bool,
    /// An interrupt that waits for the code to begin.
    pending: bool,
    /// When the last one was sent.
    interrupted: Option<Instant>,
    verdict: Option<Verdict>,
}

impl Child {
    pub fn start(language: Language, outbox: Arc<Outbox>) -> Result<Self> {
        let mut command = command(language);
        let mut spawn = || {
            let ((its_requests, requests), (replies, its_replies)) = (io::pipe()?, io::pipe()?);
            for fd in [its_requests.as_fd(), its_replies.as_fd()] {
                fcntl_setfd(fd, FdFlags::empty())?;
                command.arg(fd.as_raw_fd().to_string());
            }
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
            let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            io::Result::Ok((
                command.env_remove("PWD").process_group(0).spawn()?,
                requests,
                replies,
                bell,
            ))
        };
        let (mut process, requests, replies, bell) = match spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let program = command.get_program().display();
                return refused(format!(
                    "the sandbox has no {program}; install it, or name an --image that has it"
                ));
            }
            spawned => spawned.step("start the interpreter")?,
        };
        let pipes = [
            process.stdout.take().map(OwnedFd::from),
            process.stderr.take().map(Into::into),
            Some(replies.into()),
        ];
        let (pipes, requests) = (pipes.map(|it| it.map(File::from)), Some(requests));
        Ok(Self {
            language,
            process,
            requests,
            pipes,
            message: Vec::new(),
            bell: bell.into(),
            outbox,
            scripts: None,
        })
    }

    fn submit(&mut self, cell: &Cell, name: &str) -> io::Result<()> {
        let request = if self.language == Language::Bash {
            let folder = match &self.scripts {
                Some(folder) => folder,
                None => self.scripts.insert(tempfile::tempdir()?),
            };
            let script =
                folder.path().join(name.trim_matches(['<', '>']).replace(['/', '\n', ' '], "-"));
            fs::write(&script, &cell.code)?;
            let mut script = script.to_string_lossy().into_owned();
            if !cell.env.is_empty() {
                let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
                let set = cell.env.iter().map(|(name, it)| format!("{name}={} ", quoted(it)));
                let outer = format!("{}source {}", String::from_iter(set), quoted(&script));
                script.push_str(".env");
                fs::write(&script, outer)?;
            }
            script
        } else {
            let Cell { code, last, env, prelude, .. } = cell;
            json!({"code": code, "name": name, "last": last, "env": env, "prelude": prelude})
                .to_string()
        };
        // An interpreter that has died is noticed by its status.
        _ = self.requests.as_ref().map(|mut pipe| pipe.write_all((request + "\n").as_bytes()));
        self.requests.take_if(|_| cell.last);
        Ok(())
    }

    fn signal(&self, signal: Signal) {
        _ = kill_process_group(Pid::from_child(&self.process), signal);
    }

    /// Waits a moment, and takes what has come.
    fn listen(&mut self, run: &mut Run) -> io::Result<()> {
        let left = run.deadline.map_or(GLANCE, |at| at.saturating_duration_since(Instant::now()));
        // Pipes close just before their process can be waited for.
        let glance = if self.pipes[2].is_some() { GLANCE } else { Duration::from_millis(1) };
        let timeout = left.min(glance).try_into().ok();
        let fds = self.pipes.iter().flatten().map(AsFd::as_fd).chain([self.bell.as_fd()]);
        let mut polled: Vec<_> =
            fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
        let ready: Vec<_> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();
        let open: Vec<_> = (0..3).filter(|index| self.pipes[*index].is_some()).collect();
        for (index, _) in open.into_iter().zip(ready).filter(|(_, ready)| *ready) {
            self.read(index, run);
        }
        run.pending |= self.bell.take();
        Ok(())
    }

    fn read(&mut self, index: usize, run: &mut Run) -> usize {
        let mut buffer = [0; 64 << 10];
        let count =
            self.pipes[index].as_mut().map_or(0, |pipe| pipe.read(&mut buffer).unwrap_or(0));
        if count == 0 {
            self.pipes[index] = None;
        } else if index == 2 {
            self.hear(&buffer[..count], run);
        } else {
            let fits = run.room.min(count as u64);
            run.room -= fits;
            self.outbox.write(index == 1, &buffer[..fits as usize]);
            if fits < count as u64 {
                run.pass(Reason::OutputLimit);
            }
        }
        count
    }

    /// Takes what is in a pipe now, though a process in the background may keep filling it.
    fn drain(&mut self, index: usize, run: &mut Run) {
        let mut left =
            self.pipes[index].as_ref().map_or(0, |pipe| ioctl_fionread(pipe).unwrap_or(0));
        while left > 0 && self.pipes[index].is_some() {
            left = left.saturating_sub(self.read(index, run) as u64);
        }
    }

    fn hear(&mut self, bytes: &[u8], run: &mut Run) {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.message.len() as u64 <= MAX_DISPLAY_BYTES / 2 {
                self.message.extend(part);
            }
            if !part.ends_with(b"\n") {
                continue;
            }
            (0..2).for_each(|index| self.drain(index, run));
            match serde_json::from_slice(&std::mem::take(&mut self.message)) {
                Ok(DriverSays::Running) => run.running = true,
                Ok(DriverSays::Display(forms)) => {
                    self.outbox.send(&Reply::Output(Output::Display(forms)))
                }
                Ok(DriverSays::Done(verdict)) => run.verdict = Some(verdict),
                Err(_) => run.pass(Reason::OutputLimit),
            }
        }
    }

    /// The verdict of a cell whose interpreter has ended.
    fn post_mortem(&mut self, status: process::ExitStatus, run: &mut Run) -> Verdict {
        (0..3).for_each(|index| self.drain(index, run));
        let exit = match status.signal().and_then(Signal::from_named_raw) {
            // Bash has no limit on recursion but its stack.
            Some(Signal::SEGV) if self.language == Language::Bash => {
                Exit::because(Reason::StackOverflow)
            }
            Some(signal) => Exit::signal(signal.as_raw() as u8),
            None => Exit::exited(status.code().unwrap_or(1) as u8),
        };
        let mut verdict = run.verdict.take().unwrap_or(Verdict::fatal(exit));
        if verdict.exit.code == 0 || exit.reason != Reason::Exited {
            verdict.exit = exit;
        }
        verdict.fatal = true;
        verdict
    }
}

impl Run {
    fn pass(&mut self, limit: Reason) {
        if self.limit.is_none() {
            (self.limit, self.pending) = (Some(limit), true);
            self.deadline = Some(Instant::now() + GRACE);
        }
    }
}

impl Interpreter for Child {
    fn run(&mut self, cell: &Cell, name: &str) -> Result<Verdict> {
        let mut run = Run {
            room: cell.max_output.unwrap_or(u64::MAX),
            deadline: cell.timeout.and_then(|time| Instant::now().checked_add(time)),
            limit: None,
            running: false,
            pending: false,
            interrupted: None,
            verdict: None,
        };
        self.submit(cell, name).step("hand the code over")?;
        let mut verdict = loop {
            self.listen(&mut run).step("wait for the interpreter")?;
            if let Some(status) = self.process.try_wait().step("wait for the interpreter")? {
                break self.post_mortem(status, &mut run);
            }
            if let Some(verdict) = run.verdict.take_if(|_| !cell.last) {
                break verdict;
            }
            let overdue = run.deadline.is_some_and(|at| at <= Instant::now());
            if run.limit.is_some() && (overdue || cell.last) {
                self.signal(Signal::KILL);
                _ = self.process.wait();
            } else if overdue {
                run.pass(Reason::Timeout);
            }
            // Node.js loses one that comes as a script returns, and no code there handles one.
            run.pending |= self.language == Language::Javascript
                && run.interrupted.is_some_and(|at| at.elapsed() > 4 * GLANCE);
            if run.running
                && !(cell.last && run.limit.is_some())
                && std::mem::take(&mut run.pending)
            {
                run.interrupted = Some(Instant::now());
                self.signal(Signal::INT);
            }
        };
        let stopped = run.interrupted.is_some()
            && verdict.exit.code == Exit::because(Reason::Interrupted).code;
        if let Some(limit) = run.limit.or(stopped.then_some(Reason::Interrupted)) {
            verdict.blame(limit);
        }
        Ok(verdict)
    }

    fn switch(&self) -> Box<dyn Switch> {
        Box::new(self.bell.clone())
    }
}

trait Bell {
    /// Whether it has rung since the last call.
    fn take(&self) -> bool;
}

impl Bell for OwnedFd {
    fn take(&self) -> bool {
        rustix::io::read(self, &mut [0; 8]).is_ok()
    }
}

impl Switch for Arc<OwnedFd> {
    fn interrupt(&self, _last: bool) -> bool {
        rustix::io::write(self, &1u64.to_ne_bytes()).is_ok()
    }

    fn withdraw(&self) {
        self.take();
    }
}
