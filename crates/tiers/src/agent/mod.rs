//! The guest's first process, and the bridge's other half. It starts an init, in a PID namespace
//! from which the agent cannot be seen, and carries that init's jobs.

mod files;
mod gvisor;
mod init;
mod jobs;
mod machine;
mod network;

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use bulkhead_jail::net::Routed;
use bulkhead_jail::{Channel, Notice};
use rustix::event::PollFlags;
use rustix::process::Signal;

pub use self::gvisor::PRELOAD_LIST;
use self::jobs::Jobs;
use self::network::Network;
use crate::Step;
use crate::protocol::{Flow, Fresh, Orders, StreamId, ToGuest, ToHost};
use crate::streams::Streams;
use crate::waits::Waits;

/// The agent's path, and so its zeroth argument, in each kind of guest.
pub const IN_GVISOR: &str = "/dev/.bulkhead-agent";
pub const IN_MACHINE: &str = "/bulkhead-agent";
pub const VSOCK_PORT: u32 = 1;

type Wire = crate::wire::Wire<ToHost, ToGuest>;

pub fn main() -> io::Result<()> {
    // Outside a guest, this would take a host's mounts and clock for its own.
    if !rustix::process::getpid().is_init() {
        return Err(io::Error::other("Bulkhead's agent runs only as a guest's first process"));
    }
    let wire = if in_machine() { machine::boot()? } else { gvisor::wire()? };
    let (init, routed, network, frozen, jobs) = Default::default();
    let streams = Streams::of_agent();
    let mut agent = Agent { wire, streams, jobs, init, routed, network, frozen };
    let mut outcome = agent.prepare();
    loop {
        if let Err(error) = outcome {
            return fail(&mut agent.wire, &error);
        }
        outcome = agent.turn();
    }
}

fn fail(wire: &mut Wire, error: &io::Error) -> io::Result<()> {
    wire.send(ToHost::Failed(error.to_string().chars().take(1000).collect()));
    wire.drain()
}

fn dial_bridge() -> io::Result<Wire> {
    Wire::over(bulkhead_sys::guest::dial_host(VSOCK_PORT).step("connect to the bridge")?)
}

fn in_machine() -> bool {
    std::env::args().next().is_some_and(|name| name == IN_MACHINE)
}

struct Agent {
    wire: Wire,
    streams: Streams,
    jobs: Jobs,
    init: Option<Channel>,
    /// A machine's, until it has its orders.
    routed: Option<Routed>,
    network: Option<Network>,
    frozen: bool,
}

#[derive(Clone, Copy)]
enum Event {
    Frames,
    Room,
    Notice,
    Stream(StreamId),
    Network(usize),
}

impl Agent {
    /// What needs no orders is done before them, and so is already in a warm snapshot.
    fn prepare(&mut self) -> io::Result<()> {
        self.init = Some(init::start()?);
        self.routed = in_machine().then(Routed::new).transpose().map_err(io::Error::other)?;
        Ok(())
    }

    fn turn(&mut self) -> io::Result<()> {
        self.obey_all()?;
        let timeout = if self.frozen { None } else { self.streams.tick(&mut self.wire) };
        self.wire.flush()?;
        let (mut waits, congested) = (Waits::default(), self.wire.congested());
        self.wire.blocked().into_iter().for_each(|fd| waits.add(Event::Room, fd, PollFlags::OUT));
        if !self.frozen {
            self.streams.waits(&mut waits, Event::Stream, congested);
        }
        if !self.frozen && !congested {
            self.network.iter().for_each(|network| network.waits(&mut waits, Event::Network));
            self.init.iter().for_each(|init| waits.input(Event::Notice, init.as_fd()));
        }
        waits.input(Event::Frames, self.wire.input());
        for (event, flags) in waits.wait(timeout)? {
            match event {
                Event::Frames => self.wire.fill()?,
                Event::Room => {}
                Event::Notice => self.hear_init()?,
                Event::Stream(id) => self.streams.advance(id, flags, &mut self.wire),
                Event::Network(index) => {
                    let Some(network) = &self.network else { continue };
                    network.advance(index, &mut self.streams, &mut self.wire)?;
                }
            }
        }
        Ok(())
    }

    fn obey_all(&mut self) -> io::Result<()> {
        while let Some((message, payload)) = self.wire.next()? {
            self.obey(message, payload)?;
        }
        Ok(())
    }

    fn obey(&mut self, message: ToGuest, mut payload: Vec<u8>) -> io::Result<()> {
        let Self { wire, streams, jobs, init, network, .. } = self;
        match message {
            ToGuest::WarmUp => wire.send(ToHost::Booted),
            ToGuest::Orders(orders, fresh) => self.become_sandbox(&orders, fresh)?,
            ToGuest::Start(job, ids, terminal) => {
                let init = init.as_ref().ok_or(ErrorKind::NotConnected)?;
                jobs.start(job, &ids, terminal, streams, init)?;
            }
            ToGuest::Control(id, control) => {
                init.iter().for_each(|it| jobs.control(id, control, it))
            }
            ToGuest::Resize(id, size) => {
                streams.get(id).into_iter().for_each(|master| size.apply(master));
                init.iter().for_each(|init| jobs.signal_for(id, Signal::WINCH, init));
            }
            ToGuest::Dial(id, port) => network::dial(id, port, streams, wire)?,
            ToGuest::Answer(client) => network.iter().for_each(|it| it.answer(client, &payload)),
            ToGuest::Files => return Err(ErrorKind::InvalidInput.into()),
            ToGuest::Flow(flow) => {
                match (flow, init) {
                    (Flow::End { id, .. }, Some(init)) => jobs.signal_for(id, Signal::HUP, init),
                    (Flow::Data(id), Some(init)) => {
                        let signals =
                            streams.get(id).map(|it| gvisor::take_signals(it, &mut payload));
                        for signal in signals.into_iter().flatten() {
                            wire.send(Flow::Credit(id, 1));
                            jobs.signal_for(id, signal, init);
                        }
                    }
                    _ => {}
                }
                streams.obey(flow, &payload, wire)?;
            }
            ToGuest::Freeze => {
                self.frozen = true;
                machine::freeze(true).map(|()| wire.send(ToHost::Frozen))?;
            }
            ToGuest::Thaw(fresh) => self.thaw(fresh)?,
            ToGuest::Wake(fresh) => {
                *jobs = jobs.successor();
                streams.orphan_all()?;
                self.thaw(fresh)?;
                self.wire.send(ToHost::Booted);
            }
        }
        Ok(())
    }

    fn thaw(&mut self, fresh: Fresh) -> io::Result<()> {
        self.frozen = false;
        machine::refresh(fresh).and_then(|()| machine::freeze(false))
    }

    fn become_sandbox(&mut self, orders: &Orders, fresh: Fresh) -> io::Result<()> {
        if let Some(routed) = self.routed.take() {
            self.thaw(fresh)?;
            machine::furnish(orders)?;
            self.network = Some(Network::new(orders, routed)?);
        }
        self.init.as_ref().ok_or(ErrorKind::NotConnected)?.send(orders, &[])
    }

    fn hear_init(&mut self) -> io::Result<()> {
        let Some(init) = &self.init else { return Ok(()) };
        let (notice, _) = init.receive().map_err(|_| io::Error::other("its init was killed"))?;
        match notice {
            Notice::Ready(_) => self.wire.send(ToHost::Booted),
            Notice::Failed(why) => return Err(io::Error::other(why)),
            Notice::Vacant(vacant) => self.wire.send(ToHost::Vacant(vacant)),
            Notice::TracingRefused => self.wire.send(ToHost::TracingRefused),
            notice => {
                if matches!(notice, Notice::Down(_)) {
                    self.init = None;
                }
                if in_machine() && matches!(notice, Notice::Ended(..)) {
                    // What the job was refused belongs in the report of its run.
                    self.network.iter().for_each(|it| it.pass_refusals(&mut self.wire));
                    let (killed, refused) = machine::counters();
                    let (before, wire) = (self.jobs.counted_before(), &mut self.wire);
                    wire.send(ToHost::Counted(killed - before.0, refused - before.1));
                }
                self.jobs.hear(notice, &mut self.streams, &mut self.wire);
            }
        }
        Ok(())
    }
}
