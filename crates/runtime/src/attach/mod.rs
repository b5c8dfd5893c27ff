//! Runs one job and relays its input, output and signals, in one loop on the calling thread.
//!
//! No descriptor of the caller's enters the sandbox. Through `/proc/self/fd` a command could open
//! it again with other rights, and a folder or a socket would lead further still.

mod input;
mod output;
mod signals;
mod streams;
mod terminal;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use bulkhead_jail::{Control, Ending, Job, Notice};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::Signal;

use self::signals::StandIn;
use self::streams::Streams;
use crate::ask::Prompter;
use crate::command::Command;
use crate::error::{Result, Step};

/// How long the last output of a command that was killed may wait for a reader.
const PATIENCE: Duration = Duration::from_secs(2);

/// The way to a sandbox's init. It is readable when a notice waits.
pub trait Link: AsFd {
    /// The master and the slave of a new terminal inside.
    fn open_terminal(&mut self) -> Result<[OwnedFd; 2]>;
    fn start(&mut self, job: Job, fds: &[OwnedFd]) -> Result<()>;
    fn control(&mut self, job: u32, control: Control) -> Result<()>;
    fn receive(&mut self) -> Result<Notice>;
    /// Further descriptors, on which input is a reason to call [`Link::attend`].
    fn callers(&self) -> Vec<BorrowedFd<'_>>;
    fn attend(&mut self) -> Result<()>;
    /// Does timed work, and says how soon to call again.
    fn tick(&mut self) -> Option<Duration>;
    /// Takes the output pipes that are still held by processes which the job has left behind.
    fn adopt(&mut self, _pipes: Vec<OwnedFd>) {}
}

/// A descriptor, and what it is awaited for.
pub type Wait<'a> = Option<(BorrowedFd<'a>, PollFlags)>;

pub fn run<'a>(
    link: &'a mut dyn Link,
    prompter: Option<&'a mut Prompter>,
    command: &'a Command,
    mut job: Job,
) -> Result<Ending> {
    let stand_in = command.stands_in.then(StandIn::new).transpose()?;
    let (streams, fds) = Streams::open(link, command.outer(), &mut job)?;
    let mut attached = Attached { id: job.id, link, streams, stand_in, prompter };
    attached.link.start(job, &fds)?;
    drop(fds);
    let ending = attached.relay();
    let killed = !matches!(ending, Ok(Ending::Exited(_)));
    let lingering = attached.streams.lingering();
    attached.drain(killed.then_some(PATIENCE))?;
    attached.link.adopt(lingering);
    ending
}

struct Attached<'a> {
    id: u32,
    link: &'a mut dyn Link,
    streams: Streams<'a>,
    stand_in: Option<StandIn>,
    prompter: Option<&'a mut Prompter>,
}

impl Attached<'_> {
    fn relay(&mut self) -> Result<Ending> {
        loop {
            let timeout = self.link.tick();
            let question = self.prompter.as_ref().and_then(|it| input(it.as_fd()));
            let mut waits = vec![input(self.link.as_fd()), self.signals(), question];
            waits.extend(self.link.callers().into_iter().map(input));
            let streams = waits.len();
            let ready = wait(waits.into_iter().chain(self.streams.waits()), timeout)?;
            if ready[3..streams].contains(&true) {
                self.link.attend()?;
            }
            if self.streams.advance(&ready[streams..]) {
                self.resume()?;
            }
            if ready[0] {
                match self.link.receive()? {
                    Notice::Ended(id, ending) if id == self.id => return Ok(ending),
                    Notice::Stopped(id, signal) if id == self.id => self.stopped(signal)?,
                    _ => {}
                }
            }
            if ready[1] {
                self.pass_signal()?;
            }
            if ready[2] && !ready[0] && !ready[1] {
                self.prompt();
            }
        }
    }

    /// Relays nothing until the user has answered, the job has news, or a signal comes.
    fn prompt(&mut self) {
        let Self { link, stand_in, prompter: Some(prompter), .. } = self else { return };
        prompter.prompt(|terminal| {
            loop {
                let timeout = link.tick();
                let signals = stand_in.as_ref().and_then(|it| input(it.as_fd()));
                match wait([input(terminal), input(link.as_fd()), signals].into_iter(), timeout)
                    .as_deref()
                {
                    Ok([false, false, false]) => {}
                    ready => return ready.is_ok_and(|ready| ready[0]),
                }
            }
        });
    }

    /// Delivers the output that is still on its way. A signal that would end us cuts this short.
    fn drain(&mut self, patience: Option<Duration>) -> Result<()> {
        self.streams.close();
        while !self.streams.flush() {
            let ready = wait([self.signals()].into_iter().chain(self.streams.waits()), patience)?;
            let signalled = self.stand_in.as_ref().is_some_and(StandIn::told_to_end);
            if signalled || !ready.contains(&true) {
                break;
            }
            self.streams.advance(&ready[1..]);
        }
        self.streams.check()
    }

    fn signals(&self) -> Wait<'_> {
        self.stand_in.as_ref().and_then(|stand_in| input(stand_in.as_fd()))
    }

    fn pass_signal(&mut self) -> Result<()> {
        let Some(received) = self.stand_in.as_ref().and_then(StandIn::next) else { return Ok(()) };
        let number = received.signal.as_raw();
        let control = match (received.signal, &mut self.streams.terminal) {
            (Signal::WINCH, Some(terminal)) => {
                terminal.copy_size();
                return Ok(());
            }
            (Signal::CONT, _) => return self.resume(),
            // Only a job with a terminal reports that it has stopped.
            (Signal::TSTP, None) => {
                self.link.control(self.id, Control::SignalGroup(number))?;
                signals::suspend(Signal::TSTP, false);
                return self.resume();
            }
            (Signal::TSTP, _) => Control::SignalGroup(number),
            _ if received.from_terminal => Control::SignalGroup(number),
            _ => Control::Signal(number),
        };
        self.link.control(self.id, control)
    }

    fn stopped(&mut self, number: i32) -> Result<()> {
        let Some(terminal) = &mut self.streams.terminal else { return Ok(()) };
        let signal = Signal::from_named_raw(number);
        let wants_terminal = signal.filter(|it| [Signal::TTIN, Signal::TTOU].contains(it));
        if wants_terminal.is_some() && terminal.claim() {
            return self.resume();
        }
        let by_keyboard = terminal.release();
        let stop = wants_terminal.unwrap_or(Signal::TSTP);
        let stayed = self.stand_in.is_none() || !signals::suspend(stop, by_keyboard);
        // No shell is left to give us the terminal, and the job would only stop again.
        if stayed && wants_terminal.is_some() {
            terminal.hang_up();
        }
        self.resume()
    }

    fn resume(&mut self) -> Result<()> {
        let foreground = self.streams.terminal.as_mut().is_some_and(|it| it.follow_foreground());
        self.link.control(self.id, Control::Resume { foreground })
    }
}

pub fn input(fd: BorrowedFd<'_>) -> Wait<'_> {
    Some((fd, PollFlags::IN))
}

/// Waits, and says which of `waits` are ready.
pub fn wait<'a>(
    waits: impl Iterator<Item = Wait<'a>>,
    timeout: Option<Duration>,
) -> Result<Vec<bool>> {
    let waits: Vec<_> = waits.collect();
    let mut polled: Vec<_> =
        waits.iter().flatten().map(|(fd, flags)| PollFd::from_borrowed_fd(*fd, *flags)).collect();
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    retry_on_intr(|| poll(&mut polled, timeout.as_ref())).step("wait for the sandbox")?;
    let mut events = polled.iter().map(|fd| !fd.revents().is_empty());
    Ok(waits.iter().map(|wait| wait.is_some() && events.next() == Some(true)).collect())
}

/// Whether any of `fds` becomes readable within `timeout`.
pub fn readable(fds: &[impl AsFd], timeout: Duration) -> Result<bool> {
    let waits = fds.iter().map(|fd| input(fd.as_fd()));
    wait(waits, Some(timeout)).map(|ready| ready.contains(&true))
}
