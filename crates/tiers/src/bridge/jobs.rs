//! The jobs that run in the guest. It can speak only of these, and of each only as init would.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use bulkhead_jail::{Channel, Control, Ending, Job, Notice, Stream, Totals};
use rustix::fs::fstat;
use rustix::process::Signal;

use super::Wire;
use crate::protocol::{StreamId, ToGuest};
use crate::streams::{Kind, Streams};
use crate::terminal::{Modes, Size};
use crate::wire::broken;

/// How long the last output of a job that was killed may wait for a reader.
const PATIENCE: Duration = Duration::from_secs(1);
const LAST_TRAFFIC: Duration = Duration::from_secs(10);
/// Only a terminal's foreground hears of a new size, so the bridge looks.
const SIZE_CHECK: Duration = Duration::from_millis(100);
const STOPS: [Signal; 4] = [Signal::STOP, Signal::TSTP, Signal::TTIN, Signal::TTOU];
/// More than any honest job uses, and little enough to add up.
const MOST_CPU: Duration = Duration::from_secs(1 << 32);

#[derive(Default)]
struct Running {
    input: Option<StreamId>,
    outputs: Vec<StreamId>,
    terminal: Option<(StreamId, Size)>,
    last: bool,
    /// After the last job, how long what the guest has sent may take to reach the gateway.
    traffic_until: Option<Instant>,
    pid: Option<u32>,
    told_of_start: bool,
    told_of_stop: bool,
    used: Option<Totals>,
    /// Told once its output has been passed on, or at the time.
    ending: Option<(Ending, Option<Instant>)>,
}

#[derive(Default)]
pub struct Jobs {
    all: BTreeMap<u32, Running>,
    last_end: Option<Instant>,
    /// What the guest's cgroup has counted, until the next job ends.
    pub counted: Option<(u64, u64)>,
    /// What the guest has said of itself since the last job was started.
    pub vacant: bool,
}

impl Jobs {
    pub fn idle_for(&self) -> Duration {
        match self.all.is_empty() {
            true => self.last_end.map_or(Duration::MAX, |at| at.elapsed()),
            false => Duration::ZERO,
        }
    }

    pub fn start(
        &mut self,
        job: Job,
        fds: Vec<OwnedFd>,
        streams: &mut Streams,
        wire: &mut Wire,
    ) -> io::Result<()> {
        let (mut running, mut fds, mut ids) = (Running::default(), fds.into_iter(), Vec::new());
        let mut next = || fds.next().ok_or(io::ErrorKind::InvalidInput);
        let mut terminal = None;
        if job.stdio.contains(&Stream::Terminal) {
            let (slave, id) = (next()?, streams.new_id());
            let size = Size::of(&slave).unwrap_or_default();
            terminal = Some((Modes::take(&slave)?, size));
            streams.add(id, slave, Kind::Terminal)?;
            running.terminal = Some((id, size));
            running.outputs.push(id);
            ids.push(id);
        }
        let mut pipes = BTreeMap::new();
        for number in (0..3).filter(|number| job.stdio[*number] == Stream::Pipe) {
            let (pipe, new) = (next()?, streams.new_id());
            // Output and errors may share a pipe, which keeps their order.
            let id = *pipes.entry(fstat(&pipe)?.st_ino).or_insert(new);
            ids.push(id);
            if number == 0 {
                running.input = Some(id);
                streams.add(id, pipe, Kind::Input)?;
            } else if id == new {
                running.outputs.push(id);
                streams.add(id, pipe, Kind::Sink)?;
            }
        }
        self.vacant = false;
        self.all.insert(job.id, Running { last: job.last, ..running });
        wire.send(ToGuest::Start(job, ids, terminal));
        Ok(())
    }

    pub fn control(&mut self, id: u32, control: Control, streams: &Streams, wire: &mut Wire) {
        self.pass_sizes(streams, wire);
        let Some(job) = self.all.get_mut(&id) else { return };
        match (control, &mut job.ending) {
            (Control::Resume { .. }, _) => job.told_of_stop = false,
            (_, Some((_, at))) => *at = Some(Instant::now()),
            _ => {}
        }
        wire.send(ToGuest::Control(id, control));
    }

    fn find(&mut self, id: u32) -> io::Result<&mut Running> {
        let job = self.all.get_mut(&id).filter(|job| job.ending.is_none());
        job.ok_or_else(|| broken("news of a job that does not run"))
    }

    pub fn started(&mut self, id: u32, init: &Channel) -> io::Result<()> {
        let job = self.find(id)?;
        if std::mem::replace(&mut job.told_of_start, true) {
            return Err(broken("a second start"));
        }
        job.pid.iter().try_for_each(|pid| init.send(&Notice::Pid(id, *pid), &[]))?;
        init.send(&Notice::Started(id), &[])
    }

    pub fn has_pid(&mut self, id: u32, pid: u32) -> io::Result<()> {
        self.find(id).map(|job| job.pid = Some(pid))
    }

    pub fn stopped(&mut self, id: u32, signal: i32, init: &Channel) -> io::Result<()> {
        let job = self.find(id)?;
        if job.terminal.is_none() || !STOPS.map(Signal::as_raw).contains(&signal) {
            return Err(broken("a stop that cannot have happened"));
        }
        match std::mem::replace(&mut job.told_of_stop, true) {
            false => init.send(&Notice::Stopped(id, signal), &[]),
            true => Ok(()),
        }
    }

    pub fn used(&mut self, id: u32, mut totals: Totals) -> io::Result<()> {
        totals.cpu = totals.cpu.min(MOST_CPU);
        self.find(id).map(|job| job.used = Some(totals))
    }

    pub fn ended(&mut self, id: u32, ending: Ending) -> io::Result<()> {
        if matches!(ending, Ending::Signal(0 | 65..)) {
            return Err(broken("a signal that does not exist"));
        }
        let at = (!matches!(ending, Ending::Exited(_))).then(|| Instant::now() + PATIENCE);
        let job = self.find(id)?;
        job.traffic_until = job.last.then(|| Instant::now() + LAST_TRAFFIC);
        job.ending = Some((ending, at));
        Ok(())
    }

    pub fn pass_sizes(&mut self, streams: &Streams, wire: &mut Wire) {
        for (id, known) in self.all.values_mut().filter_map(|job| job.terminal.as_mut()) {
            if let Some(size) = streams.get(*id).and_then(Size::of).filter(|size| size != known) {
                *known = size;
                wire.send(ToGuest::Resize(*id, size));
            }
        }
    }

    /// Tells init of the jobs that are over, and says how soon to call again.
    pub fn tick(
        &mut self,
        streams: &mut Streams,
        wire: &mut Wire,
        init: &Channel,
    ) -> io::Result<Option<Duration>> {
        self.pass_sizes(streams, wire);
        let now = Instant::now();
        let is_over = |_: &u32, job: &mut Running| {
            let delivered = job.outputs.iter().all(|id| streams.delivered(*id));
            job.traffic_until =
                job.traffic_until.filter(|at| now < *at && streams.expects_traffic());
            let due = |(_, at): (_, Option<Instant>)| delivered || at.is_some_and(|at| at <= now);
            job.traffic_until.is_none() && job.ending.is_some_and(due)
        };
        let over: Vec<_> = self.all.extract_if(.., is_over).collect();
        for (id, job) in over {
            let terminal = job.terminal.map(|(id, _)| id);
            terminal.into_iter().chain(job.input).for_each(|it| streams.close(it, wire));
            let counted = self.counted.take().map(|it| Notice::Counted(it.0, it.1));
            let used = job.used.map(|totals| Notice::Used(id, totals));
            let ended = job.ending.map(|(ending, _)| Notice::Ended(id, ending));
            let vacant = (!job.last).then_some(Notice::Vacant(self.vacant));
            [counted, vacant, used, ended]
                .iter()
                .flatten()
                .try_for_each(|it| init.send(it, &[]))?;
            self.last_end = Some(now);
        }
        let wait = |job: &Running| match job.ending {
            Some((_, at)) => job.traffic_until.or(at).map(|at| at - now),
            None => job.terminal.map(|_| SIZE_CHECK),
        };
        Ok(self.all.values().filter_map(wait).min())
    }
}
