//! What the bridge and the agent say to each other.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use bulkhead_jail::monitor::Confinement;
use bulkhead_jail::{Control, Ending, Job, Totals};
use bulkhead_plan::Network;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::terminal::{Modes, Size};
use crate::wire::Incoming;

/// Names a stream. The bridge chooses even numbers, and the agent odd ones.
pub type StreamId = u32;

/// From the bridge, which the agent trusts.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    /// Answered by [`ToHost::Booted`] once all that any sandbox needs is done.
    WarmUp,
    /// Become this sandbox. Answered by [`ToHost::Booted`].
    Orders(Box<Orders>, Fresh),
    /// One stream stands for each descriptor that the job is started with.
    Start(Job, Vec<StreamId>, Option<(Modes, Size)>),
    Control(u32, Control),
    Resize(StreamId, Size),
    /// A connection for a published port.
    Dial(StreamId, u16),
    /// With it: a name server's answer for this client.
    Answer(SocketAddr),
    /// With it: a reply of the file server's. The wire for files carries only this, `Freeze` and
    /// `Thaw`.
    Files,
    /// Stop all processes, and from now on only answer. Answered by [`ToHost::Frozen`].
    Freeze,
    /// Go on as before.
    Thaw(Fresh),
    /// Go on as a copy, with a new bridge. Answered by [`ToHost::Booted`].
    Wake(Fresh),
    Flow(Flow),
}

/// From the agent. A guest may have taken it over, so none of this is trusted.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    Booted,
    Failed(String),
    Started(u32),
    Stopped(u32, i32),
    Used(u32, Totals),
    Ended(u32, Ending),
    TracingRefused,
    /// Processes killed for memory and forks refused, so far.
    Counted(u64, u64),
    Dial(StreamId, Target),
    /// With it: a query for the name server, from this client.
    Query(SocketAddr),
    /// The guest's kernel refused a connection or a datagram.
    Refused {
        to: SocketAddr,
        datagram: bool,
    },
    /// With it: a request for the file server.
    Files,
    Frozen,
    Flow(Flow),
    Pid(u32, u32),
    Vacant(bool),
}

/// About one stream, in either direction.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Flow {
    /// With it: bytes.
    Data(StreamId),
    /// With it: bytes that are credited only as the command reads them.
    Loan(StreamId),
    /// So many bytes have been passed on, and as many more may be sent.
    Credit(StreamId, u32),
    /// Its job has ended, and wrote no more than has been sent. What it left running may go on.
    Mark(StreamId),
    /// No more bytes will come.
    End { id: StreamId, reset: bool },
    /// No more bytes are wanted.
    Gone(StreamId),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Target {
    /// An address in the jail's network, where only the gateway answers.
    Tcp(SocketAddr),
    /// One of [`Orders::sockets`].
    Socket(usize),
}

/// The part of a plan that is enforced inside the guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Orders {
    pub confinement: Confinement,
    pub network: Network,
    /// The granted Unix sockets, by their paths inside.
    pub sockets: Vec<PathBuf>,
    pub memory: Option<u64>,
    pub pids: Option<u32>,
    pub scratch_bytes: u64,
    /// The files of `/sys/fs/cgroup`, where limits are revealed.
    pub revealed: Vec<(String, String)>,
    pub umask: u32,
    /// The soft and the hard limit on open files.
    pub open_files: (Option<u64>, Option<u64>),
    /// Whether a virtual machine has a virtiofs device. Without one, files have a wire of their own.
    pub virtiofs: bool,
}

/// What no two guests may share, though they began as one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fresh {
    pub time: Duration,
    pub seed: [u8; 32],
}

impl Fresh {
    pub fn now() -> std::io::Result<Self> {
        let mut seed = [0; 32];
        getrandom(&mut seed, GetRandomFlags::empty())?;
        Ok(Self { time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), seed })
    }
}

impl Incoming for ToGuest {
    const MAX_BYTES: usize = 65 << 20;
}

impl Incoming for ToHost {
    const MAX_BYTES: usize = 4096;
}

impl From<Flow> for ToGuest {
    fn from(flow: Flow) -> Self {
        Self::Flow(flow)
    }
}

impl From<Flow> for ToHost {
    fn from(flow: Flow) -> Self {
        Self::Flow(flow)
    }
}
