//! What the supervisor and init say to each other. Each message names the descriptors that
//! travel with it.

use std::ffi::CString;
use std::time::Duration;

use bulkhead_plan::endpoint::Endpoint;
use serde::{Deserialize, Serialize};

use crate::layout::Layout;

/// The second message to init, after the plan's network.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub layout: Layout,
    pub root_caller: bool,
    pub landlock: bool,
    /// The profile that commands start under.
    pub apparmor: Option<String>,
    pub tracing: bool,
    /// Whether it can start siblings, which a lack of memory must kill before its own commands.
    pub has_siblings: bool,
    pub timeout: Option<Duration>,
}

/// The third. With it: one `tasks` file for each v1 cgroup, then, from a root caller, one tree for
/// each grant.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Handles {
    pub v1_cgroups: usize,
}

/// Every later message to init.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Request {
    /// Answered by [`Notice::Terminal`].
    OpenTerminal,
    /// With it: the terminal if the job has one, then one pipe for each [`Stream::Pipe`].
    Start(Job),
    /// For the job with this id.
    Control(u32, Control),
    /// Kill everything. Answered by [`Notice::Down`].
    Shutdown,
    /// Answered by [`Notice::Root`].
    OpenRoot,
    /// Stop every process, or continue them. For hosts that give no freezer.
    Suspend(bool),
    /// Stop a virtual machine. With it: a file for its memory, or none. Answered by [`Notice::MemorySaved`].
    SaveMemory,
    /// Lets the machine run again after that.
    GoOn,
}

/// A command for init to start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Job {
    /// Names it in later messages.
    pub id: u32,
    /// The program, which is looked up in the job's `PATH`, and its arguments.
    pub argv: Vec<CString>,
    /// Its whole environment, as `NAME=VALUE`.
    pub envp: Vec<CString>,
    /// Its working directory.
    pub folder: CString,
    /// Its standard input, output and error.
    pub stdio: [Stream; 3],
    /// Whether it starts in its terminal's foreground.
    pub foreground: bool,
    /// Whether the sandbox ends with it.
    pub last: bool,
    /// Whether its descendants are kept track of, for [`Control::Kill`] and [`Notice::Used`].
    pub tracked: bool,
    /// The time after which it is killed, with all its descendants.
    pub timeout: Option<Duration>,
    /// Whether it is kept from writing to files. It can still remove them.
    pub no_writes: bool,
}

impl Job {
    pub(crate) fn has_terminal(&self) -> bool {
        self.stdio.contains(&Stream::Terminal)
    }

    pub(crate) fn needs_leader(&self) -> bool {
        self.has_terminal() || self.tracked || self.timeout.is_some() || self.no_writes
    }
}

/// What one of a job's standard descriptors is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Stream {
    /// The sandbox's own `/dev/null`.
    #[default]
    Null,
    /// A pipe from the supervisor.
    Pipe,
    /// The job's terminal.
    Terminal,
}

/// Something to do to a running job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Control {
    /// Send this signal to the command.
    Signal(i32),
    /// Send this signal to its process group, as a terminal does.
    SignalGroup(i32),
    /// Continue it.
    Resume {
        /// Whether it gets its terminal's foreground.
        foreground: bool,
    },
    /// Kill it, and if it is tracked, all its descendants.
    Kill,
}

/// A message from init.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Notice {
    /// The jail stands. With it: one socket for each endpoint, then the channel for a
    /// [`SocketSource`](crate::SocketSource) if any port is published.
    Ready(Vec<Endpoint>),
    /// Init has given up.
    Failed(String),
    /// Init has given up, because it was refused its namespaces with this `errno`.
    NoNamespaces(i32),
    /// With it: the master and the slave of a new terminal.
    Terminal,
    /// A job with a terminal was stopped by this signal. Not repeated until it is resumed.
    Stopped(u32, i32),
    /// A job is over.
    Ended(u32, Ending),
    /// A process tried to trace another. Sent once.
    TracingRefused,
    /// Only init is left, and it is about to exit.
    Down(Totals),
    /// With it: the sandbox's root folder.
    Root,
    /// A tracked job's program is running.
    Started(u32),
    /// What a tracked job used. Its end follows.
    Used(u32, Totals),
    /// How many processes a guest's own cgroup has killed for memory, and forks it has refused.
    Counted(u64, u64),
    /// Either way, the machine stands still until it is told to go on.
    MemorySaved(Result<(), String>),
    /// A tracked job's process id inside. [`Notice::Started`] follows.
    Pid(u32, u32),
    /// Whether the job whose end follows leaves a guest with no process, and nothing in `/dev/shm`.
    Vacant(bool),
}

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Ending {
    /// With this status.
    Exited(u8),
    /// By this signal.
    Signal(u8),
    /// With its own or the sandbox's wall time.
    Timeout,
    /// There is no such program.
    NotFound,
    /// The program could not be executed, with this `errno`.
    NotExecuted(i32),
    /// Its working directory could not be entered, with this `errno`.
    NoFolder(i32),
}

/// What all of a sandbox's processes used, as init counted it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Totals {
    /// User and system time.
    pub cpu: Duration,
    /// The largest resident size of any one process.
    pub peak_bytes: u64,
    /// Whether any process wrote to a file on a disk.
    pub wrote_to_disk: bool,
}

impl Totals {
    pub(crate) fn of_children() -> Self {
        let used = bulkhead_sys::process::child_usage();
        Self { cpu: used.cpu, peak_bytes: used.peak_bytes, wrote_to_disk: used.wrote_to_disk }
    }
}
