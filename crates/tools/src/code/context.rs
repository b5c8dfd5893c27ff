//! The caller's end of an interpreter.

use std::io::{self, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_plan::code::Verdict;
use bulkhead_plan::report::{Exit, Reason, Report};
use bulkhead_plan::sync::lock;
use bulkhead_plan::{Plan, Tier};
use bulkhead_runtime::Options;
use bulkhead_runtime::kept::Handle;
use bulkhead_wasm::{GRACE, Limits};

use super::local::Held;
use super::{About, Cell, Interpreter, MAX_DISPLAY_BYTES, Outcome, Output, check_files};
use crate::error::{Error, Result, Step, refused, shown};
use crate::notes;
use crate::wire::{self, Reply, Request};

/// How long a worker gets to report a timeout by itself, under any CPU quota.
const SLACK: Duration = Duration::from_secs(2);
const SIGKILL: u8 = 9;

/// An interpreter in a sandbox. It keeps its variables from cell to cell, until a cell is marked
/// as the last, a verdict is fatal, or it is dropped.
///
/// Its methods block. For code that leaves nothing behind, start one for each cell.
pub struct Context {
    about: About,
    line: Interrupter,
    replies: BufReader<Timed>,
    far_end: FarEnd,
    /// Those that last as long as the interpreter.
    limits: Limits,
    ended: bool,
    exiting: bool,
    /// A worker in a long-lived sandbox, which is killed when this is dropped.
    pub(super) command: Option<Handle>,
}

enum FarEnd {
    /// A worker, whose word is not trusted, and its sandbox if that is ours to end.
    Worker(Option<Held>),
    /// Another process's context, which enforces the limits.
    Relay,
}

/// Reaches a context from another thread.
#[derive(Clone)]
pub struct Interrupter(Arc<(UnixStream, Mutex<()>)>);

impl Interrupter {
    /// Interrupts the running cell as Ctrl-C would. The variables stay. With none, it does nothing.
    pub fn interrupt(&self) {
        _ = self.send(&Request::Interrupt);
    }

    /// Ends the running cell, and with it this end of the context.
    pub fn hang_up(&self) {
        _ = self.0.0.shutdown(Shutdown::Both);
    }

    fn send(&self, request: &Request) -> io::Result<()> {
        let _turn = lock(&self.0.1);
        wire::send(&self.0.0, request)
    }
}

/// A stream whose reads end at a deadline, however slowly it is fed.
struct Timed {
    stream: UnixStream,
    deadline: Option<Instant>,
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.map(|at| at.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.stream.set_read_timeout(left)?;
        self.stream.read(buffer)
    }
}

impl Context {
    /// Starts an interpreter in a new sandbox that is granted `plan`, on the plan's tier. The
    /// plan's own timeout is not used: each cell has one.
    pub fn start(plan: &Plan, interpreter: &Interpreter, options: &Options) -> Result<Self> {
        let (held, stream, about) = Held::start(plan, interpreter, options)?;
        let mut context = Self::over(stream, about, FarEnd::Worker(Some(held)))?;
        context.limits = interpreter.engine.with(plan);
        Ok(context)
    }

    /// Takes an interpreter in a sandbox that the caller keeps. `stream` leads to the standard
    /// input and output of [`worker_command`](super::worker_command). After a fatal verdict, the
    /// caller ends that command.
    pub fn attach(stream: UnixStream, about: About) -> Result<Self> {
        Self::over(stream, about, FarEnd::Worker(None))
    }

    /// Takes the context that a helper or a keeper serves.
    pub(super) fn join(stream: UnixStream) -> Result<Self> {
        // Nothing follows the greeting until we ask, so this buffer can be dropped.
        match wire::receive(&mut BufReader::new(&stream)).step("reach the interpreter")? {
            Reply::Ready(about) => Self::over(stream, about, FarEnd::Relay),
            Reply::Failed(why) => refused(why),
            _ => refused("the interpreter's keeper is not this version of Bulkhead"),
        }
    }

    fn over(stream: UnixStream, about: About, far_end: FarEnd) -> Result<Self> {
        let line =
            Interrupter(Arc::new((stream.try_clone().step("copy a socket")?, Mutex::new(()))));
        let replies = BufReader::with_capacity(64 << 10, Timed { stream, deadline: None });
        let mut limits = Limits::default();
        limits.memory = None;
        Ok(Self {
            about,
            line,
            replies,
            far_end,
            limits,
            ended: false,
            exiting: false,
            command: None,
        })
    }

    /// Its name, tier and language.
    pub fn about(&self) -> &About {
        &self.about
    }

    /// The way to interrupt it.
    pub fn interrupter(&self) -> Interrupter {
        self.line.clone()
    }

    /// Whether it still takes cells.
    pub fn is_alive(&self) -> bool {
        !self.ended && self.command.as_ref().is_none_or(|it| matches!(it.try_wait(), Ok(None)))
    }

    /// For a program that exits when the context ends: see
    /// [`Sandbox::finish_before_exit`](bulkhead_runtime::Sandbox::finish_before_exit).
    pub fn end_before_exit(&mut self) {
        self.exiting = true;
    }

    /// Runs a cell, and hands its output to `on_output` as it comes. An error in the code, or a
    /// limit, is in the outcome. After an `Err` the context lives on if [`Context::is_alive`].
    pub fn run(&mut self, cell: Cell, on_output: impl FnMut(Output)) -> Result<Outcome> {
        if self.ended {
            return refused("the context has ended");
        }
        cell.check(self.about.tier)?;
        let mut limits = self.limits.clone();
        (limits.timeout, limits.output, limits.fuel) = (cell.timeout, cell.max_output, cell.fuel);
        let last = cell.last;
        let answer = self.converse(cell, on_output);
        let FarEnd::Worker(held) = &mut self.far_end else {
            self.ended =
                answer.as_ref().map_or(true, |it| it.as_ref().is_ok_and(|it| it.verdict.fatal));
            return answer.step("hear from the interpreter")?;
        };

        let heard = answer.is_ok();
        let mut outcome =
            answer.unwrap_or_else(|silence| Ok(Outcome::of(Verdict::fatal(lost(&silence)))))?;
        let verdict = &mut outcome.verdict;
        verdict.fatal |= last;
        self.ended = verdict.fatal;
        if self.ended {
            self.line.hang_up();
        }
        let stopped = held.take_if(|_| self.ended).map(|held| held.stop(heard)).transpose()?;
        if let Some(exit) = stopped.as_ref().and_then(|it| it.exit)
            && verdict.exit == Exit::signal(SIGKILL)
            && (!heard || exit.reason == Reason::OutOfMemory)
            && exit.code != 0
        {
            verdict.exit = exit;
        }
        notes::explain(verdict, &limits, self.about.tier == Tier::Wasm);
        outcome.report = stopped.map(|it| it.finish(verdict, self.exiting)).transpose()?;
        Ok(outcome)
    }

    /// The outer error is that of a far end that has fallen silent or broken the rules.
    fn converse(
        &mut self,
        cell: Cell,
        mut on_output: impl FnMut(Output),
    ) -> io::Result<Result<Outcome>> {
        let guarded = matches!(self.far_end, FarEnd::Worker(_));
        let patience =
            cell.timeout.filter(|_| guarded).and_then(|it| it.checked_add(GRACE + SLACK));
        self.replies.get_mut().deadline = patience.and_then(|it| Instant::now().checked_add(it));
        self.line.0.0.set_write_timeout(patience)?;
        let (mut text_room, mut display_room) =
            (cell.max_output.unwrap_or(u64::MAX), MAX_DISPLAY_BYTES);
        // A worker that could not start has left its reason.
        if let Err(error) = self.line.send(&Request::Run(cell))
            && error.kind() == ErrorKind::WouldBlock
        {
            return Err(error);
        }
        loop {
            match wire::receive(&mut self.replies)? {
                Reply::Output(output) => {
                    let (room, size) = match &output {
                        Output::Stdout(bytes) | Output::Stderr(bytes) => {
                            (&mut text_room, bytes.len())
                        }
                        Output::Display(forms) => (
                            &mut display_room,
                            forms.iter().map(|(kind, data)| kind.len() + data.len()).sum(),
                        ),
                    };
                    *room = room.checked_sub(size.max(1) as u64).ok_or(ErrorKind::FileTooLarge)?;
                    on_output(output);
                }
                Reply::Done(outcome) if check_files(&outcome.files).is_ok() => {
                    return Ok(Ok(*outcome));
                }
                Reply::Failed(why) if guarded => return Ok(refused(shown(&why))),
                Reply::Failed(why) => return Ok(refused(why)),
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
    }

    /// Ends the interpreter, also a named one. There is a report if that ends a sandbox.
    pub fn close(mut self) -> Result<Option<Report>> {
        self.shut()
    }

    pub(super) fn shut(&mut self) -> Result<Option<Report>> {
        if std::mem::replace(&mut self.ended, true) {
            return Ok(None);
        }
        match &mut self.far_end {
            FarEnd::Worker(held) => {
                self.line.hang_up();
                let verdict = &mut Verdict::fatal(Exit::exited(0));
                held.take().map(|held| held.stop(false)?.finish(verdict, self.exiting)).transpose()
            }
            FarEnd::Relay => {
                let asked = self.line.send(&Request::Close);
                match asked
                    .and_then(|()| wire::receive(&mut self.replies))
                    .step("close the context")?
                {
                    Reply::Closed(report) => Ok(report),
                    Reply::Failed(why) => refused(why),
                    _ => Err(Error::Io("close the context".into(), ErrorKind::InvalidData.into())),
                }
            }
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        match self.far_end {
            FarEnd::Worker(_) => _ = self.shut(),
            FarEnd::Relay => self.line.hang_up(),
        }
    }
}

/// The end of a cell whose worker gave no verdict.
fn lost(silence: &io::Error) -> Exit {
    match silence.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => Exit::TIMEOUT,
        ErrorKind::FileTooLarge => Exit::because(Reason::OutputLimit),
        _ => Exit::signal(SIGKILL),
    }
}
