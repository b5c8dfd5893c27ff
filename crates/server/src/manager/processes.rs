//! Commands that run whether or not a client listens.
//!
//! A listener gets every byte from when it comes, and the command waits for the slowest. What is
//! written while none listens is kept for the next, as far as there is room.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_plan::report::Exit;
use bulkhead_plan::{Report, Tool};
use bulkhead_runtime::Command;
use bulkhead_runtime::kept::{self, Handle, Streams};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::sync::{OnceCell, mpsc};
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use super::fd::{Reader, Writer, end_of, has_room};
use super::{Access, Sandbox, Usage, lock};
use crate::error::{Error, Kind, Result};

/// Starts the label of each job that is a client's command.
const LABEL: &str = "command ";
const CHUNK: usize = 32 << 10;
/// Chunks that wait for one listener.
const QUEUE: usize = 8;
const MAX_BACKLOG: usize = 256 << 10;
const MAX_TAIL: usize = 8 << 10;
/// Commands of one sandbox: running, and ended ones that can still be asked about.
const MAX_RUNNING: usize = 128;
const MAX_ENDED: usize = 16;
const MAX_LISTENERS: usize = 16;
/// For a command's arguments and variables together.
const MAX_START_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Size {
    #[schema(maximum = 65535)]
    pub columns: u16,
    #[schema(maximum = 65535)]
    pub rows: u16,
}

/// What to run. The keeper stores it, for the next server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NewProcess {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub folder: Option<String>,
    pub timeout: Option<Duration>,
    /// Whether it has an input. With a terminal it always has.
    pub stdin: bool,
    pub terminal: Option<Size>,
    pub tag: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// Also all that a terminal shows.
    Stdout(Bytes),
    Stderr(Bytes),
    Exit(Exited),
    /// The stream ends without the command's end: its sandbox is gone, or the server stops.
    Lost(Error),
}

#[derive(Clone, Debug)]
pub struct Exited {
    pub exit: Exit,
    pub notes: Vec<String>,
    pub usage: Usage,
}

#[derive(Debug)]
pub struct Process {
    /// Its process id inside, or 0 if it could not start.
    pub pid: u32,
    pub started_with: NewProcess,
    /// Its handle and its terminal, until it ends.
    controls: Mutex<Option<(Arc<Handle>, Option<OwnedFd>)>>,
    input: tokio::sync::Mutex<Option<Writer>>,
    received: AtomicU64,
    audience: Mutex<Audience>,
    ended: CancellationToken,
}

#[derive(Debug, Default)]
struct Audience {
    listeners: Vec<mpsc::Sender<Event>>,
    backlog: VecDeque<Event>,
    backlog_bytes: usize,
    /// The last output, whether or not anyone has had it.
    tail: Vec<u8>,
    end: Option<Event>,
}

#[derive(Debug, Default)]
pub struct Processes {
    /// Oldest first.
    all: Mutex<Vec<Arc<Process>>>,
    taken_up: OnceCell<()>,
}

impl Processes {
    /// For a sandbox that no earlier server has had.
    pub fn know_all(&self) {
        _ = self.taken_up.set(());
    }

    /// Whether a client listens to a command that runs.
    pub fn are_heard(&self) -> bool {
        let all = lock(&self.all).clone();
        all.iter().any(|it| lock(&it.audience).listeners.iter().any(|it| !it.is_closed()))
    }

    pub fn clear(&self) {
        lock(&self.all).clear();
    }

    fn add(&self, process: Arc<Process>) {
        let mut all = lock(&self.all);
        let mut spare = all.iter().filter(|it| !it.is_running()).count().saturating_sub(MAX_ENDED);
        all.retain(|it| it.is_running() || spare.checked_sub(1).map(|left| spare = left).is_none());
        all.push(process);
    }
}

impl Access {
    /// Starts a command, and returns it with all its events.
    pub async fn start(
        &self,
        mut new: NewProcess,
    ) -> Result<(Arc<Process>, mpsc::Receiver<Event>)> {
        self.permit(Tool::Bash).await?;
        self.check_cpu_quota()?;
        self.take_up_processes().await?;
        if lock(&self.processes.all).iter().filter(|it| it.is_running()).count() >= MAX_RUNNING {
            return Kind::Quota.fail(format!("a sandbox may run {MAX_RUNNING} commands at once"));
        }
        new.timeout = new.timeout.into_iter().chain(self.plan.limits.timeout).min();
        let label = format!("{LABEL}{}", serde_json::to_string(&new)?);
        if label.len() > MAX_START_BYTES {
            return Kind::TooLarge.fail("a command and its variables may have 1 MiB; use a file");
        }
        let (command, streams) = new.command()?;
        self.run(move |this| {
            let launched = this.kept.launch(&command, streams, Some(&label))?;
            let (sender, events) = mpsc::channel(QUEUE);
            this.adopt(launched, new, Some(sender)).map(|process| (process, events))
        })
        .await
    }

    /// Its commands, with the last that have ended, oldest first.
    pub async fn processes(&self) -> Result<Vec<Arc<Process>>> {
        self.permit(Tool::Bash).await?;
        self.take_up_processes().await?;
        Ok(lock(&self.processes.all).clone())
    }

    pub async fn process(&self, pid: u32) -> Result<Arc<Process>> {
        let found = self.processes().await?.into_iter().rfind(|it| it.pid == pid);
        found.ok_or_else(|| Kind::NotFound.because(format!("there is no command with pid {pid}")))
    }
}

impl NewProcess {
    fn command(&self) -> Result<(Command, Streams)> {
        if self.argv.is_empty() || self.env.keys().any(|it| it.is_empty() || it.contains('=')) {
            return Kind::BadRequest.fail("a command needs a program, and variables need names");
        }
        let mut command = Command::new(&self.argv);
        if self.terminal.is_some() {
            command = command.env("TERM", "xterm-256color");
        }
        command = self.env.iter().fold(command, |it, (name, value)| it.env(name, value));
        command = self.folder.iter().fold(command, Command::folder);
        command = self.timeout.into_iter().fold(command, Command::timeout);
        let terminal = |Size { columns, rows }| Streams::Terminal { columns, rows };
        Ok((command, self.terminal.map_or(Streams::Pipes { stdin: self.stdin }, terminal)))
    }
}

impl Sandbox {
    /// Attaches to the commands that an earlier server started.
    pub(super) async fn take_up_processes(self: &Arc<Self>) -> Result<()> {
        if self.processes.taken_up.initialized() {
            return Ok(());
        }
        let attach = |this: &Arc<Self>| {
            for job in this.kept.held()? {
                let new =
                    job.label.strip_prefix(LABEL).and_then(|it| serde_json::from_str(it).ok());
                new.map(|new| this.adopt(this.kept.attach(job.id)?, new, None)).transpose()?;
            }
            this.meter.touch();
            Ok(())
        };
        // A task of its own finishes, also if the client that asked first leaves.
        let this = self.clone();
        let once = async move {
            this.processes.taken_up.get_or_try_init(|| this.run(attach)).await.copied()
        };
        tokio::spawn(once).await.map_err(|cause| Error::of_host("find the commands", cause))?
    }

    fn adopt(
        self: &Arc<Self>,
        launched: kept::Process,
        started_with: NewProcess,
        listener: Option<mpsc::Sender<Event>>,
    ) -> Result<Arc<Process>> {
        let handle = Arc::new(launched.handle);
        let streams = || {
            let terminal = started_with.terminal.map(|_| launched.stdout.try_clone()).transpose();
            let terminal = terminal.map_err(|cause| Error::of_host("copy a terminal", cause))?;
            let outputs = [
                Some(Reader::new(launched.stdout)?),
                launched.stderr.map(Reader::new).transpose()?,
            ];
            Result::<_>::Ok((terminal, launched.stdin.map(Writer::new).transpose()?, outputs))
        };
        let (terminal, input, outputs) = streams().inspect_err(|_| handle.kill())?;
        let process = Arc::new(Process {
            pid: launched.pid,
            started_with,
            controls: Mutex::new(Some((handle.clone(), terminal))),
            input: input.into(),
            received: AtomicU64::new(0),
            audience: Audience { listeners: listener.into_iter().collect(), ..Audience::default() }
                .into(),
            ended: CancellationToken::new(),
        });
        self.processes.add(process.clone());
        tokio::spawn(process.clone().relay(self.clone(), handle, outputs));
        Ok(process)
    }
}

impl Process {
    pub fn is_running(&self) -> bool {
        !self.ended.is_cancelled()
    }

    /// How it ended, if it has.
    pub fn exit(&self) -> Option<Exit> {
        match &lock(&self.audience).end {
            Some(Event::Exit(exited)) => Some(exited.exit),
            _ => None,
        }
    }

    pub fn tail(&self) -> Vec<u8> {
        lock(&self.audience).tail.clone()
    }

    /// Its output that nobody has had, and all from now on. The last event is its end.
    pub fn listen(&self) -> Result<mpsc::Receiver<Event>> {
        let mut audience = lock(&self.audience);
        audience.listeners.retain(|it| !it.is_closed());
        if audience.listeners.len() >= MAX_LISTENERS {
            return Kind::Quota.fail(format!("a command may have {MAX_LISTENERS} listeners"));
        }
        let (backlog, end) = (std::mem::take(&mut audience.backlog), audience.end.clone());
        let (sender, events) = mpsc::channel(QUEUE + backlog.len());
        backlog.into_iter().chain(end.clone()).for_each(|event| _ = sender.try_send(event));
        audience.backlog_bytes = 0;
        audience.listeners.extend(end.is_none().then_some(sender));
        Ok(events)
    }

    /// Waits until the command has taken `bytes`.
    pub async fn write(&self, bytes: &[u8]) -> Result<()> {
        let write = async {
            let input = self.input.lock().await;
            input.as_ref()?.write_all(bytes).await.ok()
        };
        let closed = "the command takes no input; it has ended, or was started without stdin";
        let written = self.ended.run_until_cancelled(write).await.flatten();
        written.ok_or_else(|| Kind::Refused.because(closed))?;
        self.received.fetch_add(bytes.len() as u64, Relaxed);
        Ok(())
    }

    /// On a terminal, this types Ctrl-D.
    pub async fn close_input(&self) -> Result<()> {
        if self.started_with.terminal.is_some() {
            return self.write(b"\x04").await;
        }
        if self.input.lock().await.take().is_some() {
            lock(&self.controls).iter().for_each(|(handle, _)| handle.close_stdin());
        }
        Ok(())
    }

    /// Signals its process group. `KILL` takes all that it has started, in any group.
    pub fn signal(&self, number: i32) -> Result<()> {
        if rustix::process::Signal::from_named_raw(number).is_none() {
            return Kind::BadRequest.fail(format!("{number} is not a signal from 1 to 31"));
        }
        self.control(|handle, _| {
            match number {
                9 => handle.kill(),
                _ => handle.signal_group(number),
            }
            Ok(())
        })
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        self.control(|_, terminal| {
            match terminal.map(|it| kept::resize(it, size.columns, size.rows)) {
                Some(Ok(())) => Ok(()),
                _ => Kind::Refused.fail("the command has no terminal"),
            }
        })
    }

    fn control(&self, act: impl FnOnce(&Handle, Option<&OwnedFd>) -> Result<()>) -> Result<()> {
        match &*lock(&self.controls) {
            // A keeper that takes a snapshot reads nothing, and this thread must not wait for it.
            Some((handle, _)) if !has_room(handle) => {
                Kind::RateLimited.fail("the sandbox has not taken the last signals yet")
            }
            Some((handle, terminal)) => act(handle, terminal.as_ref()),
            None => Kind::NotFound.fail(format!("the command with pid {} has ended", self.pid)),
        }
    }

    async fn relay(
        self: Arc<Self>,
        of: Arc<Sandbox>,
        handle: Arc<Handle>,
        outputs: [Option<Reader>; 2],
    ) {
        let end = tokio::select! {
            biased;
            () = of.gone.cancelled() => Err(of.why_gone()),
            () = of.manager.stopping.cancelled() => {
                Kind::Unavailable.fail("the server is stopping; the command goes on")
            }
            ended = self.pump(&handle, outputs) => ended,
        };
        let end = end.map_or_else(Event::Lost, |(report, sent_bytes)| {
            let Report { exit, notes, usage, .. } = report;
            let wall = Duration::from_millis(usage.wall_ms);
            let used = of.usage(wall, usage.cpu_ms, usage.peak_memory_bytes);
            let used = Usage { sent_bytes, received_bytes: self.received.load(Relaxed), ..used };
            Event::Exit(Exited { exit, notes, usage: of.record_call("command", used) })
        });
        let listeners = {
            let mut audience = lock(&self.audience);
            audience.end = Some(end.clone());
            std::mem::take(&mut audience.listeners)
        };
        self.ended.cancel();
        drop((handle, of, lock(&self.controls).take()));
        self.input.lock().await.take();
        futures_util::future::join_all(listeners.iter().map(|it| it.send(end.clone()))).await;
    }

    /// Returns its report, and the bytes that it wrote.
    async fn pump(&self, handle: &Handle, outputs: [Option<Reader>; 2]) -> Result<(Report, u64)> {
        let [mut out, mut err] = outputs;
        let (mut chunks, mut sent) = ([vec![0; CHUNK], vec![0; CHUNK]], 0);
        let mut end = std::pin::pin!(end_of(handle));
        let report = loop {
            let [first, second] = &mut chunks;
            let (which, count) = tokio::select! {
                count = read(&mut out, first) => (0, count),
                count = read(&mut err, second) => (1, count),
                report = &mut end => break report?,
            };
            sent += self.publish(which, &chunks[which][..count]).await;
        };
        // What it has left running may go on writing, so only what a pipe can hold is taken.
        for (which, output) in [&out, &err].into_iter().enumerate() {
            let Some(output) = output else { continue };
            let mut left = rustix::pipe::fcntl_getpipe_size(output).unwrap_or(MAX_BACKLOG);
            while let (1.., Ok(count @ 1..)) = (left, output.read_now(&mut chunks[0])) {
                sent += self.publish(which, &chunks[0][..count]).await;
                left = left.saturating_sub(count);
            }
            handle.leave(&[output.as_fd()]);
        }
        Ok((report, sent))
    }

    async fn publish(&self, which: usize, bytes: &[u8]) -> u64 {
        if bytes.is_empty() {
            return 0;
        }
        lock(&self.audience).remember(bytes);
        let event = [Event::Stdout, Event::Stderr][which](Bytes::copy_from_slice(bytes));
        loop {
            let listeners = {
                let mut audience = lock(&self.audience);
                audience.listeners.retain(|it| !it.is_closed());
                if audience.listeners.is_empty() {
                    audience.keep(event);
                    break;
                }
                audience.listeners.clone()
            };
            let mut heard = false;
            for listener in listeners {
                heard |= listener.send(event.clone()).await.is_ok();
            }
            if heard {
                break;
            }
        }
        bytes.len() as u64
    }
}

impl Audience {
    fn remember(&mut self, bytes: &[u8]) {
        let bytes = &bytes[bytes.len().saturating_sub(MAX_TAIL)..];
        self.tail.drain(..(self.tail.len() + bytes.len()).saturating_sub(MAX_TAIL));
        self.tail.extend_from_slice(bytes);
    }

    fn keep(&mut self, event: Event) {
        let weight = |event: &Event| match event {
            Event::Stdout(bytes) | Event::Stderr(bytes) => bytes.len() + 64,
            _ => 0,
        };
        self.backlog_bytes += weight(&event);
        self.backlog.push_back(event);
        while self.backlog_bytes > MAX_BACKLOG {
            self.backlog_bytes -= self.backlog.pop_front().as_ref().map_or(0, weight);
        }
    }
}

/// An output that has ended is closed, and is never ready again.
async fn read(output: &mut Option<Reader>, chunk: &mut [u8]) -> usize {
    let Some(fd) = output else { return std::future::pending().await };
    let count = fd.read(chunk).await.unwrap_or(0);
    output.take_if(|_| count == 0);
    count
}
