//! Commands whose pipes or terminal the caller takes, for a program that serves many at once.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use bulkhead_jail::{Control, Job, Stream};
use bulkhead_plan::Report;
use bulkhead_plan::sync::lock;
use rustix::fs::{Mode, fchmod};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::termios::{Winsize, tcsetwinsize};

use super::Kept;
use super::protocol::{Ends, HeldJob, Launch, Peer, Reply, Request, unexpected};
use crate::Command;
use crate::attach::readable;
use crate::error::{Error, Result, Step};

/// What a launched command reads and writes. Those of its [`Command`] are not used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Streams {
    /// A pipe for each output.
    Pipes {
        /// Whether its input is a pipe too, and not empty.
        stdin: bool,
    },
    /// One terminal for all three.
    Terminal {
        /// Its width.
        columns: u16,
        /// Its height.
        rows: u16,
    },
}

/// A launched command. What it leaves running may keep its outputs open after its end.
#[derive(Debug)]
#[non_exhaustive]
pub struct Process {
    /// Its number, counted from the keeper's start.
    pub id: u32,
    /// Its process id inside, or 0 if it could not start. A guest kernel may lie about it.
    pub pid: u32,
    /// Its input, or its terminal's master.
    pub stdin: Option<OwnedFd>,
    /// Its output, or its terminal's master.
    pub stdout: OwnedFd,
    /// Its errors, unless it has a terminal.
    pub stderr: Option<OwnedFd>,
    /// The way to signal it and to hear of its end.
    pub handle: Handle,
}

/// Controls one launched command. It is readable when [`Handle::try_wait`] may have news.
#[derive(Debug)]
pub struct Handle {
    keeper: Peer,
    sending: Mutex<()>,
    end: Mutex<Option<Report>>,
}

impl Kept {
    /// Starts a command, and returns once it runs or has failed to start. Without a label, it is
    /// killed when its handle is dropped. With one, the keeper holds its streams meanwhile, and
    /// [`Kept::attach`] takes it up again: until then it runs as far as its pipes have room.
    pub fn launch(
        &self,
        command: &Command,
        streams: Streams,
        label: Option<&str>,
    ) -> Result<Process> {
        let (keeper, ..) = self.keeper(&Request::Prepare)?;
        let mut job = Job::default();
        let (theirs, ours, ends) = match streams {
            Streams::Pipes { stdin } => pipes(stdin, &mut job).step("make a pipe")?,
            Streams::Terminal { columns, rows } => {
                keeper.tell(&Request::OpenTerminal, &[])?;
                let [master, slave] = keeper.reply()?.1.try_into().map_err(|_| unexpected())?;
                resize(&master, columns, rows).step("size the terminal")?;
                (job.stdio, job.foreground) = ([Stream::Terminal; 3], true);
                (vec![slave], vec![master], Ends::Terminal)
            }
        };
        let held = label.map(|label| (label.to_owned(), ends));
        let copies = ours.iter().filter(|_| held.is_some());
        let fds: Vec<_> = theirs.iter().chain(copies).map(AsFd::as_fd).collect();
        keeper.tell(&Request::Launch(Launch::of(command), job, held), &fds)?;
        drop(theirs);
        match keeper.reply()?.0 {
            Reply::Launched { id, pid, .. } => Process::new(keeper, id, pid, ends, ours, None),
            Reply::Ended { report, .. } => Process::new(keeper, 0, 0, ends, ours, Some(*report)),
            _ => Err(unexpected()),
        }
    }

    /// The commands that were launched with a label, and whose end nobody has heard of. This
    /// neither starts nor wakes the sandbox.
    pub fn held(&self) -> Result<Vec<HeldJob>> {
        match self.place.connect().map(|keeper| keeper.ask(&Request::ListHeld)).transpose()? {
            Some(Reply::HeldJobs(jobs)) => Ok(jobs),
            Some(_) => Err(unexpected()),
            None => Ok(Vec::new()),
        }
    }

    /// Takes up one of [`Kept::held`]. An earlier handle on it stops working.
    pub fn attach(&self, id: u32) -> Result<Process> {
        let stopped = || Error::Refused(format!("{} has stopped", self.name()));
        let keeper = self.place.connect().ok_or_else(stopped)?;
        keeper.tell(&Request::Attach(id), &[])?;
        match keeper.reply()? {
            (Reply::Launched { id, pid, ends: Some(ends) }, fds) => {
                Process::new(keeper, id, pid, ends, fds, None)
            }
            _ => Err(unexpected()),
        }
    }
}

/// The command's ends, and ours in the order of [`Ends`].
fn pipes(stdin: bool, job: &mut Job) -> rustix::io::Result<(Vec<OwnedFd>, Vec<OwnedFd>, Ends)> {
    let (mut theirs, mut ours) = (Vec::new(), Vec::new());
    for number in usize::from(!stdin)..3 {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        // The command may be another user on the host, and must be able to open `/dev/stdout`.
        fchmod(&reader, Mode::from_raw_mode(0o666))?;
        let (their, our) = if number == 0 { (reader, writer) } else { (writer, reader) };
        job.stdio[number] = Stream::Pipe;
        theirs.push(their);
        ours.push(our);
    }
    Ok((theirs, ours, if stdin { Ends::InputAndOutputs } else { Ends::Outputs }))
}

/// Sets the size of the terminal behind a [`Process::stdout`].
pub fn resize(master: impl AsFd, columns: u16, rows: u16) -> std::io::Result<()> {
    let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(master, size)?)
}

impl Process {
    fn new(
        keeper: Peer,
        id: u32,
        pid: u32,
        ends: Ends,
        mut fds: Vec<OwnedFd>,
        end: Option<Report>,
    ) -> Result<Self> {
        let stderr = (ends != Ends::Terminal).then(|| fds.pop()).flatten();
        let stdout = fds.pop().ok_or_else(unexpected)?;
        let stdin = match ends {
            Ends::Terminal => Some(stdout.try_clone().step("copy the terminal")?),
            _ => fds.pop(),
        };
        let handle = Handle { keeper, sending: Mutex::new(()), end: Mutex::new(end) };
        Ok(Self { id, pid, stdin, stdout, stderr, handle })
    }
}

impl Handle {
    /// Sends a signal to the command.
    pub fn signal(&self, number: i32) {
        self.tell(&Request::Control(Control::Signal(number)), &[]);
    }

    /// Sends a signal to its process group, as a terminal does.
    pub fn signal_group(&self, number: i32) {
        self.tell(&Request::Control(Control::SignalGroup(number)), &[]);
    }

    /// Kills it, with all that it has started.
    pub fn kill(&self) {
        self.tell(&Request::Control(Control::Kill), &[]);
    }

    /// Closes the keeper's copy of a held command's input. Drop [`Process::stdin`] too.
    pub fn close_stdin(&self) {
        self.tell(&Request::CloseInput, &[]);
    }

    /// After its end: gives its output pipes to the keeper, so that what it has left running can
    /// still write. That goes to [`Kept::output`].
    pub fn leave(&self, pipes: &[BorrowedFd<'_>]) {
        self.tell(&Request::Adopt, pipes);
    }

    /// A keeper that has gone is no error here: [`Handle::wait`] says so.
    fn tell(&self, request: &Request, fds: &[BorrowedFd<'_>]) {
        let _turn = lock(&self.sending);
        _ = self.keeper.tell(request, fds);
    }

    /// Waits for its end. All that it wrote is in its pipes by then.
    pub fn wait(&self) -> Result<Report> {
        self.hear(true)?.ok_or_else(unexpected)
    }

    /// Its report, if it has ended.
    pub fn try_wait(&self) -> Result<Option<Report>> {
        self.hear(false)
    }

    fn hear(&self, patient: bool) -> Result<Option<Report>> {
        let mut end = lock(&self.end);
        while end.is_none() && (patient || readable(&[&self.keeper], Duration::ZERO)?) {
            if let Reply::Ended { report, .. } = self.keeper.reply()?.0 {
                *end = Some(*report);
            }
        }
        Ok(end.clone())
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.keeper.as_fd()
    }
}
