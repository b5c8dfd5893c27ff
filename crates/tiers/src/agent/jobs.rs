//! Gives each job its pipes and terminal in the guest, and passes on what init says of it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use bulkhead_jail::monitor::Request;
use bulkhead_jail::{Channel, Control, Ending, GID, Job, Notice, Stream, UID};
use rustix::fs::{Gid, Mode, OFlags, Uid, fchown, open};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Signal;
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

use super::{Wire, gvisor, machine};
use crate::Step;
use crate::protocol::{StreamId, ToHost};
use crate::streams::{Kind, Streams};
use crate::terminal::{Modes, Size};

struct Running {
    /// The bridge's number for it. Init has another, which outlasts a snapshot.
    id: u32,
    last: bool,
    streams: Vec<StreamId>,
    /// Held so that the master reports no hang-up while the job has closed its terminal.
    slave: Option<OwnedFd>,
}

#[derive(Default)]
pub struct Jobs {
    all: BTreeMap<u32, Running>,
    started: u32,
    /// The end of the last job, which waits until init has killed the rest and files are whole.
    held: Option<(Running, Ending)>,
    counted_before: (u64, u64),
}

impl Jobs {
    /// For a copy of this machine. The jobs so far run on, and nobody hears of them.
    pub fn successor(&self) -> Self {
        Self { started: self.started, counted_before: machine::counters(), ..Self::default() }
    }

    pub fn counted_before(&self) -> (u64, u64) {
        self.counted_before
    }

    pub fn start(
        &mut self,
        mut job: Job,
        ids: &[StreamId],
        terminal: Option<(Modes, Size)>,
        streams: &mut Streams,
        init: &Channel,
    ) -> io::Result<()> {
        let (mut ends, mut rest, mut slave) = (BTreeMap::new(), ids.iter().copied(), None);
        if let Some(((modes, size), id)) = terminal.and_then(|it| Some((it, rest.next()?))) {
            let (master, end) = open_terminal().step("open a terminal")?;
            modes.apply(&end).step("set the terminal's modes")?;
            size.apply(&master);
            streams.add(id, master, Kind::Terminal)?;
            slave = Some(end.try_clone()?);
            ends.insert(id, end);
        }
        for (number, id) in (0..3).filter(|number| job.stdio[*number] == Stream::Pipe).zip(rest) {
            if ends.contains_key(&id) {
                continue;
            }
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            let (ours, kind, end) = match number {
                0 => (writer, Kind::Sink, reader),
                _ => (reader, Kind::Source, writer),
            };
            streams.add(id, ours, kind)?;
            ends.insert(id, end);
        }
        // Opening `/dev/stdout` takes the owner's rights. In gVisor we are that user already.
        if super::in_machine() {
            let (user, group) = (Some(Uid::from_raw(UID)), Some(Gid::from_raw(GID)));
            ends.values().try_for_each(|end| fchown(end, user, group))?;
        }
        self.started += 1;
        let id = std::mem::replace(&mut job.id, self.started);
        self.all.insert(job.id, Running { id, last: job.last, streams: ids.into(), slave });
        let fds: Vec<_> = ids.iter().filter_map(|id| ends.get(id)).map(AsFd::as_fd).collect();
        init.send(&Request::Start(job), &fds)
    }

    pub fn control(&self, id: u32, control: Control, init: &Channel) {
        if let Some((own, _)) = self.all.iter().find(|(_, job)| job.id == id) {
            _ = init.send(&Request::Control(*own, control), &[]);
        }
    }

    /// Sends the signal that Linux's terminal would send, and gVisor's does not.
    pub fn signal_for(&self, terminal: StreamId, signal: Signal, init: &Channel) {
        let mut jobs =
            self.all.values().filter(|job| job.slave.is_some() && job.streams[0] == terminal);
        if let Some(job) = jobs.next().filter(|_| !super::in_machine()) {
            self.control(job.id, Control::SignalGroup(signal.as_raw()), init);
        }
    }

    pub fn hear(&mut self, notice: Notice, streams: &mut Streams, wire: &mut Wire) {
        let known = |own| self.all.get(&own).map(|job| job.id);
        let mut over = None;
        match notice {
            Notice::Started(own) => {
                known(own).into_iter().for_each(|id| wire.send(ToHost::Started(id)))
            }
            Notice::Pid(own, pid) => {
                known(own).into_iter().for_each(|id| wire.send(ToHost::Pid(id, pid)));
            }
            Notice::Stopped(own, signal) => {
                known(own).into_iter().for_each(|id| wire.send(ToHost::Stopped(id, signal)));
            }
            Notice::Used(own, totals) => {
                known(own).into_iter().for_each(|id| wire.send(ToHost::Used(id, totals)));
            }
            Notice::Ended(own, ending) => match self.all.remove(&own) {
                Some(job) if job.last => self.held = Some((job, ending)),
                job => over = job.map(|job| (job, ending)),
            },
            Notice::Down(_) => over = self.held.take(),
            _ => {}
        }
        if let Some((job, ending)) = over {
            job.streams.iter().for_each(|id| streams.finish(*id, wire));
            wire.send(ToHost::Ended(job.id, ending));
        }
    }
}

/// gVisor cannot give the slave by way of the master.
fn open_terminal() -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    unlockpt(&master)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let name = ptsname(&master, Vec::new())?;
    gvisor::follow_terminal(OsStr::from_bytes(name.as_bytes()));
    open(name, flags, Mode::empty()).map(|slave| (master, slave))
}
