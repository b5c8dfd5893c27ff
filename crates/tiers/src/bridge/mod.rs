//! The jail's side of a guest. It starts the monitor, and carries jobs, traffic and files.
//!
//! The guest is hostile. Whatever it sends is bounded and checked here, and anything out of turn
//! ends the sandbox. Should it take the bridge over, it has what a native command has.

mod files;
#[doc(hidden)]
pub mod fuzzing;
mod jobs;
mod network;
mod snapshot;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use bulkhead_jail::monitor::{CACHE_TIME, Request};
use bulkhead_jail::{Channel, Notice};
use rustix::event::PollFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use self::files::Files;
pub use self::files::serve_virtiofs;
use self::jobs::Jobs;
use self::network::Network;
pub use self::snapshot::Snapshot;
use crate::Step;
use crate::monitors::{Log, Monitor, Running, Started};
use crate::protocol::{Fresh, Orders, StreamId, ToGuest, ToHost};
use crate::streams::Streams;
use crate::waits::Waits;
use crate::wire::broken;

/// An emulated boot on a busy host takes seconds.
pub const BOOT_TIME: Duration = Duration::from_secs(120);

pub type Wire = crate::wire::Wire<ToGuest, ToHost>;

/// What the supervisor tells the bridge.
#[derive(Debug, Serialize, Deserialize)]
pub struct Brief {
    pub monitor: Monitor,
    /// Without any, the guest only warms up, to be saved.
    pub orders: Option<Orders>,
}

/// Init's channel is the standard input.
pub fn main() -> io::Result<()> {
    let init = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut log, output) = Log::new()?;
    let outcome = Bridge::start(&init, output).and_then(|mut bridge| bridge.run(&mut log));
    let Err(error) = outcome else { return Ok(()) };
    let why = match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            "the guest or its monitor has ended".into()
        }
        _ => error.to_string(),
    };
    init.send(&Notice::Failed(why + &log.last_words()), &[])
}

fn guest_says(why: &str) -> io::Error {
    io::Error::other(format!("the guest says: {why}"))
}

struct Bridge<'a> {
    init: &'a Channel,
    wire: Wire,
    streams: Streams,
    jobs: Jobs,
    /// A gVisor guest uses the jail's network by itself, and one that only warms up has none.
    network: Option<Network>,
    files: Option<Files>,
    machine: Option<Running>,
    /// For init to hold, once the guest has booted.
    memory: Option<File>,
    /// Until the guest has booted.
    deadline: Option<Instant>,
    told_of_tracer: bool,
}

#[derive(Clone, Copy)]
enum Event {
    Request,
    Frames,
    Room,
    Log,
    Files,
    Stream(StreamId),
    Network(network::Event),
}

impl<'a> Bridge<'a> {
    fn start(init: &'a Channel, output: io::PipeWriter) -> io::Result<Self> {
        let (brief, _) = init.receive::<Vec<u8>>()?;
        let Brief { monitor, orders } = postcard::from_bytes(&brief).map_err(io::Error::other)?;
        // A file server holds a descriptor for each file that the guest remembers.
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;

        let mut snapshot = monitor.resumes().then(Snapshot::open).transpose()?;
        let Started { wire, files, machine, memory } = monitor.start(output, snapshot.as_mut())?;
        let served = snapshot.and_then(Snapshot::into_files);
        let files = files.map(|wire| Files::new(wire, served.as_deref()));
        let mut bridge = Self::new(init, wire);
        (bridge.machine, bridge.memory) = (machine, memory);
        bridge.files = files.transpose().step("start the file server")?;
        let Some(orders) = orders else {
            bridge.wire.send(ToGuest::WarmUp);
            return Ok(bridge);
        };
        if !matches!(monitor, Monitor::Gvisor { .. }) {
            bridge.network = Some(Network::new(&orders).step("listen for published ports")?);
        }
        let fresh = Fresh::now()?;
        bridge.files.iter_mut().for_each(|files| files.thaw(fresh));
        bridge.wire.send(match served {
            Some(_) => ToGuest::Wake(fresh),
            None => ToGuest::Orders(orders.into(), fresh),
        });
        Ok(bridge)
    }

    fn new(init: &'a Channel, wire: Wire) -> Self {
        let (streams, jobs, network, files, machine, memory, told_of_tracer) = Default::default();
        let deadline = Some(Instant::now() + BOOT_TIME);
        Self {
            init,
            wire,
            streams,
            jobs,
            network,
            files,
            machine,
            memory,
            deadline,
            told_of_tracer,
        }
    }

    fn run(&mut self, log: &mut Log) -> io::Result<()> {
        loop {
            self.turn(log)?;
        }
    }

    fn turn(&mut self, log: &mut Log) -> io::Result<()> {
        let streams = self.streams.tick(&mut self.wire);
        let jobs = self.jobs.tick(&mut self.streams, &mut self.wire, self.init)?;
        let boot = self.deadline.map(|at| at.saturating_duration_since(Instant::now()));
        if boot.is_some_and(|left| left.is_zero()) {
            return Err(io::Error::other(format!("the guest did not start within {BOOT_TIME:?}")));
        }
        self.wire.flush()?;
        // What was put off while the wire was full comes first.
        if self.hear_all()? {
            return Ok(());
        }

        let (mut waits, congested) = (Waits::default(), self.wire.congested());
        if !congested {
            waits.input(Event::Frames, self.wire.input());
            self.network.iter().for_each(|network| network.waits(&mut waits, Event::Network));
        }
        self.wire.blocked().into_iter().for_each(|fd| waits.add(Event::Room, fd, PollFlags::OUT));
        self.files.iter().for_each(|files| files.waits(&mut waits, Event::Files));
        log.source().into_iter().for_each(|fd| waits.input(Event::Log, fd));
        self.streams.waits(&mut waits, Event::Stream, congested);
        waits.input(Event::Request, self.init.as_fd());
        for (event, flags) in waits.wait([streams, jobs, boot].into_iter().flatten().min())? {
            match event {
                // Saving reads the wire too, so the other events may be out of date.
                Event::Request => return self.obey(self.init.receive()?),
                Event::Frames => self.wire.fill().and_then(|()| self.hear_all()).map(drop)?,
                Event::Room => {}
                Event::Log => log.read(),
                Event::Files => self.files.iter_mut().try_for_each(Files::advance)?,
                Event::Stream(id) => {
                    self.jobs.pass_sizes(&self.streams, &mut self.wire);
                    self.streams.advance(id, flags, &mut self.wire);
                }
                Event::Network(event) => {
                    let Some(network) = &mut self.network else { continue };
                    network.advance(event, &mut self.streams, &mut self.wire)?;
                }
            }
        }
        Ok(())
    }

    fn obey(&mut self, (request, mut fds): (Request, Vec<OwnedFd>)) -> io::Result<()> {
        match request {
            Request::Start(job) => {
                if self.network.is_some() {
                    std::thread::sleep(CACHE_TIME.saturating_sub(self.jobs.idle_for()));
                }
                self.jobs.start(job, fds, &mut self.streams, &mut self.wire)
            }
            Request::Control(id, control) => {
                self.jobs.control(id, control, &self.streams, &mut self.wire);
                Ok(())
            }
            Request::SaveMemory => self.save(fds.pop()).and_then(|next| self.obey(next)),
            _ => Ok(()),
        }
    }

    /// Returns whether there was anything.
    fn hear_all(&mut self) -> io::Result<bool> {
        let mut any = false;
        while !self.wire.congested()
            && let Some((message, payload)) = self.wire.next()?
        {
            any = true;
            self.hear(message, &payload)?;
        }
        Ok(any)
    }

    fn hear(&mut self, message: ToHost, payload: &[u8]) -> io::Result<()> {
        let Self { init, wire, streams, jobs, network, .. } = self;
        match (message, network) {
            (ToHost::Booted, ..) if self.deadline.take().is_some() => {
                let memory = self.memory.take();
                init.send(&Notice::Ready(Vec::new()), memory.as_ref().map(AsFd::as_fd).as_slice())
            }
            (ToHost::Failed(why), ..) => Err(guest_says(&why)),
            (ToHost::Started(id), ..) => jobs.started(id, init),
            (ToHost::Pid(id, pid), ..) => jobs.has_pid(id, pid),
            (ToHost::Stopped(id, signal), ..) => jobs.stopped(id, signal, init),
            (ToHost::Used(id, totals), ..) => jobs.used(id, totals),
            (ToHost::Ended(id, ending), ..) => jobs.ended(id, ending),
            (ToHost::Counted(killed, refused), ..) => {
                jobs.counted = Some((killed, refused));
                Ok(())
            }
            (ToHost::Vacant(vacant), ..) => {
                jobs.vacant = vacant;
                Ok(())
            }
            (ToHost::TracingRefused, ..) => match std::mem::replace(&mut self.told_of_tracer, true)
            {
                false => init.send(&Notice::TracingRefused, &[]),
                true => Ok(()),
            },
            (ToHost::Flow(flow), ..) => streams.obey(flow, payload, wire),
            (ToHost::Dial(id, target), Some(network)) => network.dial(id, target, streams, wire),
            (ToHost::Query(client), Some(network)) => {
                network.query(client, payload);
                Ok(())
            }
            (ToHost::Refused { to, datagram }, Some(_)) => {
                network::repeat(to, datagram);
                Ok(())
            }
            _ => Err(broken("a message out of turn")),
        }
    }
}
