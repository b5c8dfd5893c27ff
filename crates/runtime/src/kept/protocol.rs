//! What a keeper and its callers say to each other. It is JSON, so that a keeper which has outlived
//! an upgrade still understands. Each message names the descriptors that travel with it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use bulkhead_jail::{Channel, Control, Ending, Job};
use bulkhead_plan::Report;
use bulkhead_plan::report::{Denied, Exit};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::record::State;
use crate::Command;
use crate::error::{Error, Result, Step};
use crate::rules::{Change, Rules};

/// How long a keeper may take over a request to end, before it is taken for stuck.
const QUIT_PATIENCE: Duration = Duration::from_secs(30);

pub type Variables = Vec<(OsString, OsString)>;

/// The first message to a new keeper, with the sandbox's life and its listening socket. It is
/// answered by [`Reply::Notes`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Appointment {
    pub home: OsString,
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Wakes the sandbox for a command. Answered by [`Reply::Writable`].
    Prepare,
    /// Answered by [`Reply::Terminal`].
    OpenTerminal,
    /// With it: the descriptors of the job, which says only what its streams are. Answered by
    /// [`Reply::Ended`].
    Run(Launch, Job),
    /// Answered by [`Reply::Started`], or by [`Reply::Ended`] if it could not start.
    Spawn(Launch),
    /// For the caller's job. It has no answer.
    Control(Control),
    /// With it: pipes whose output goes to the log from now on. It has no answer.
    Adopt,
    Stats,
    /// Answered by [`Reply::Denials`].
    Denials,
    Pause,
    Resume,
    /// Ends a pause for idleness, but not one that was asked for.
    Wake,
    /// Answered by [`Reply::Root`]. The text is for the audit log.
    OpenRoot(String),
    /// The keeper's own environment, which a fork's secrets may come from.
    Variables,
    /// Freezes the sandbox, and serves only this caller until it releases the sandbox or leaves.
    /// Answered by [`Reply::Held`].
    Hold,
    /// While held: kills the processes and unmounts the layers. `abandon` says that the top ones
    /// will be thrown away, so nothing need wait for them to reach the disk.
    Unmount {
        abandon: bool,
    },
    /// While held: saves a virtual machine's memory in this new layer.
    SaveMemory(String),
    /// While held: goes on, with the layers that are now on record. The text is for the audit log.
    Release(String),
    /// Answered by [`Reply::Gone`].
    Quit,
    /// As `Run`, but first answered by [`Reply::Launched`] if it starts. With a label, the outer
    /// ends follow the job's descriptors, and the job outlasts its caller.
    Launch(Launch, Job, Option<(String, Ends)>),
    /// Answered by [`Reply::HeldJobs`].
    ListHeld,
    /// Makes a held job the caller's. Answered as `Launch` is.
    Attach(u32),
    /// For the caller's held job. It has no answer.
    CloseInput,
    /// A record for the audit log.
    Note(serde_json::Value),
    /// Answered by [`Reply::Rules`].
    Rules(Vec<Change>),
    /// As `Stats`, without a fresh count of the disk.
    Glance,
    /// Answered by [`Reply::Room`].
    Room,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Refused(String),
    Notes(Vec<String>),
    /// The host paths that the sandbox can change.
    Writable(Vec<OsString>),
    /// With it: the master and the slave.
    Terminal,
    Started(u32),
    Stopped(i32),
    Ended {
        ending: Ending,
        report: Box<Report>,
        wrote: bool,
    },
    Stats(Stats),
    Denials(Vec<Denied>),
    /// With it: the root folder.
    Root {
        stranger: Option<u32>,
        folder: OsString,
        home: OsString,
    },
    Variables(Variables),
    /// `idle` says that unmounting would lose nothing: there is no process, and no file in memory.
    Held {
        idle: bool,
        /// Whether its memory can be saved.
        #[serde(default)]
        memory: bool,
    },
    /// The host's files that were changed, and that the host may run by itself.
    Gone(Vec<OsString>),
    /// With it, if `ends` is given: those.
    Launched {
        id: u32,
        pid: u32,
        ends: Option<Ends>,
    },
    HeldJobs(Vec<HeldJob>),
    Rules(Rules),
    Room(u64),
}

/// The outer ends of a job's streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ends {
    Terminal,
    Outputs,
    InputAndOutputs,
}

impl Ends {
    pub fn count(self) -> usize {
        match self {
            Self::Terminal => 1,
            Self::Outputs => 2,
            Self::InputAndOutputs => 3,
        }
    }
}

/// A command that was launched with a label.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeldJob {
    /// Its number.
    pub id: u32,
    /// Its process id inside.
    pub pid: u32,
    /// What it was launched with.
    pub label: String,
}

/// A [`Command`] without its streams.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    argv: Vec<OsString>,
    env: BTreeMap<String, OsString>,
    folder: Option<OsString>,
    timeout: Option<Duration>,
}

impl Launch {
    pub fn of(command: &Command) -> Self {
        let (argv, env, folder) =
            (command.argv.clone(), command.env.clone(), command.folder.clone());
        Self { argv, env, folder: folder.map(Into::into), timeout: command.timeout }
    }

    /// `timeout` is for a command that has none of its own.
    pub fn command(self, timeout: Option<Duration>) -> Command {
        let mut command = Command::new(self.argv);
        (command.env, command.folder) = (self.env, self.folder.map(Into::into));
        command.timeout = self.timeout.or(timeout);
        command
    }
}

/// Gives `job` the streams that a caller has chosen.
pub fn connect(job: &mut Job, streams: Job) {
    (job.stdio, job.foreground) = (streams.stdio, streams.foreground);
    // These describe the caller's terminal, unless the plan says otherwise.
    for entry in streams.envp {
        let name = |entry: &[u8]| entry.split(|byte| *byte == b'=').next().map(<[u8]>::to_vec);
        if !job.envp.iter().any(|own| name(own.as_bytes()) == name(entry.as_bytes())) {
            job.envp.push(entry);
        }
    }
}

/// What a sandbox uses, and what it has used since its keeper started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// Whether it runs.
    pub state: State,
    /// The time since its keeper started.
    pub uptime_ms: u64,
    /// User and system time.
    pub cpu_ms: u64,
    /// Its cgroup's memory, or the sum of its processes' where there is no cgroup.
    pub memory_bytes: u64,
    /// Its processes, with one more for each command that runs.
    pub processes: u32,
    /// What counts against its disk limit.
    pub disk_bytes: u64,
    /// Bytes that it sent on connections that have closed.
    pub sent_bytes: u64,
    /// Bytes that it received on them.
    pub received_bytes: u64,
    /// Its running commands, and the last background ones that have ended.
    pub jobs: Vec<JobInfo>,
}

/// One command in a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobInfo {
    /// Its number, counted from the keeper's start.
    pub id: u32,
    /// The start of its command line.
    pub command: String,
    /// Whether nobody waits for it.
    pub background: bool,
    /// How it ended, if it has.
    pub exit: Option<Exit>,
}

/// One end of a conversation.
#[derive(Debug)]
pub struct Peer(Channel);

impl Peer {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self(socket.into().into())
    }

    pub fn be_impatient(&self, patience: Option<Duration>) -> io::Result<()> {
        Ok([Timeout::Send, Timeout::Recv]
            .into_iter()
            .try_for_each(|it| set_socket_timeout(self, it, patience))?)
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0.send(&serde_json::to_string(message)?, fds)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let (text, fds) = self.0.receive::<String>()?;
        Ok((serde_json::from_str(&text)?, fds))
    }

    /// The keeper's next message. A refusal becomes an error.
    pub fn reply(&self) -> Result<(Reply, Vec<OwnedFd>)> {
        match self.receive() {
            Ok((Reply::Refused(why), _)) => Err(Error::Refused(why)),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(io::Error::other("it has ended")).step("hear from the sandbox's keeper")
            }
            reply => reply.step("hear from the sandbox's keeper"),
        }
    }

    pub fn tell(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.send(request, fds).step("reach the sandbox's keeper")
    }

    pub fn ask(&self, request: &Request) -> Result<Reply> {
        self.tell(request, &[]).and_then(|()| self.reply()).map(|(reply, _)| reply)
    }

    /// Asks the keeper to end, and returns what [`Reply::Gone`] has.
    pub fn quit(&self) -> Vec<PathBuf> {
        _ = self.be_impatient(Some(QUIT_PATIENCE));
        match self.ask(&Request::Quit) {
            Ok(Reply::Gone(files)) => files.into_iter().map(Into::into).collect(),
            _ => Vec::new(),
        }
    }
}

impl AsFd for Peer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn unexpected() -> Error {
    Error::Refused("the sandbox's keeper is of another version; `bulkhead stop` ends it".into())
}
