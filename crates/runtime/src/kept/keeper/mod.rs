//! The process that holds one long-lived sandbox, and serves the callers of its socket.
//!
//! It runs one loop on one thread. It never waits for the sandbox there, and for a caller only
//! briefly, but for one that holds the sandbox still.

mod held;
mod jobs;
mod memory;
mod requests;
mod rest;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};
use std::{env, io, process};

use bulkhead_plan::Report;
use bulkhead_plan::Tier;
use bulkhead_plan::report::Exit;
use bulkhead_store::Pins;
use bulkhead_sys::signal::Signals;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::jobs::Jobs;
use self::rest::Rest;
use super::place::Place;
use super::protocol::{Appointment, Peer, Reply};
use super::record::{Record, Running, State};
use super::{Kept, Traffic};
use crate::attach::{Link, input, wait};
use crate::error::{Result, Step};
use crate::rules::Rules;
use crate::stored::Carried;
use crate::tier::Purpose;
use crate::watch::Watch;
use crate::{Home, Options, Sandbox, image};

/// The zeroth argument that turns a program into a keeper.
pub const NAME: &str = "bulkhead-keeper";
/// How long a caller may take over a message.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_CALLERS: usize = 1024;

static CAN_BE_US: AtomicBool = AtomicBool::new(false);

pub fn can_be_us() -> bool {
    CAN_BE_US.load(Ordering::Relaxed)
}

pub fn keep_if_asked() {
    if env::args_os().next().is_some_and(|name| name == NAME) {
        process::exit(i32::from(bulkhead_sys::deferred::near_gate(main).is_err()));
    }
    CAN_BE_US.store(true, Ordering::Relaxed);
}

fn main() -> io::Result<()> {
    bulkhead_sys::fork::detach()?;
    bulkhead_sys::signal::reset_actions();
    bulkhead_sys::signal::ignore_broken_pipes();
    Signals::of([]).restore();
    let maker = Peer::new(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let (Appointment { home, name }, fds) = maker.receive()?;
    let [life, listener] = fds.try_into().map_err(|_| io::ErrorKind::InvalidData)?;

    let (mut keeper, notes) = match Keeper::new(Home::at(home), &name, life, listener.into()) {
        Ok(started) => started,
        Err(error) => return maker.send(&Reply::Refused(error.to_string()), &[]),
    };
    // The sandbox lives on, whether or not its maker is still there to hear of it.
    _ = maker.send(&Reply::Notes(notes), &[]);
    drop(maker);
    while keeper.ending.is_none() && keeper.turn().is_ok() {}
    keeper.end();
    Ok(())
}

/// Why a keeper is ending.
enum Ending {
    Asked(Peer),
    Expired,
    /// Its jail could not be rebuilt. The next command gets a new keeper, and hears why.
    Broken,
}

struct Keeper {
    place: Place,
    record: Record,
    /// Absent only for a moment, and while a caller holds it unmounted.
    sandbox: Option<Sandbox>,
    carried: Carried,
    listener: UnixListener,
    callers: BTreeMap<u64, Peer>,
    calls: u64,
    /// The callers that wait for a terminal, in order.
    terminals: VecDeque<u64>,
    jobs: Jobs,
    rest: Rest,
    started: Instant,
    /// From the jails that it has had before this one.
    earlier_cpu: Duration,
    /// The host's files at its first start, and whether it may have written to them since.
    watch: Option<Watch>,
    wrote: bool,
    /// What a sandbox gets, which is less than the keeper takes.
    descriptors: Rlimit,
    /// What another sandbox must be like to go on from this one's memory, if that can be saved.
    fits: Option<Vec<u8>>,
    stands_still: bool,
    ending: Option<Ending>,
    life: OwnedFd,
}

impl Keeper {
    fn new(
        home: Home,
        name: &str,
        life: OwnedFd,
        listener: UnixListener,
    ) -> Result<(Self, Vec<String>)> {
        let place = Place::new(home, name)?;
        let record = place.record()?;
        if let Some(image) = image::resolve(&record.plan, &place.home, &|_| {})? {
            place.home.images().hold(name, &image)?;
        }
        listener.set_nonblocking(true).step("listen for commands")?;
        let traffic = Arc::new(Traffic::new(place.clone()).step("watch the sandbox's traffic")?);
        let (stacks, private, full, audit, leases) = Default::default();
        let (sandbox, callers, calls, terminals, earlier_cpu, watch, wrote, ending) =
            Default::default();
        let mut keeper = Self {
            jobs: Jobs::new(&place.folder),
            place,
            record,
            sandbox,
            carried: Carried { stacks, traffic, private, full, audit, leases },
            listener,
            callers,
            calls,
            terminals,
            rest: Rest::new(),
            started: Instant::now(),
            earlier_cpu,
            watch,
            wrote,
            descriptors: getrlimit(Resource::Nofile),
            fits: None,
            stands_still: false,
            ending,
            life,
        };
        let notes = keeper.build()?.notes().into();
        Ok((keeper, notes))
    }

    /// Starts the jail, with the layers that are on record.
    fn build(&mut self) -> Result<&mut Sandbox> {
        let mut plan = self.record.plan.clone();
        plan.limits.timeout = None;
        self.carried.stacks = self.place.store.stacks(&self.place.name)?;
        self.carried.private |= self.place.is_private();
        let mut options = Options { home: Some(self.place.home.clone()), ..Options::default() };
        let (had_memory, mut pins) = (self.carried.stacks.memory.is_some(), Pins::default());
        options.purpose = self.purpose(&plan, &options, &mut pins)?;
        options.carried = Some(self.carried.clone());

        _ = env::set_current_dir(&self.record.folder);
        _ = setrlimit(Resource::Nofile, self.descriptors);
        let sandbox = Sandbox::start_with(&plan, &options);
        _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: self.descriptors.maximum, ..self.descriptors },
        );
        _ = env::set_current_dir("/");

        let mut sandbox = sandbox?;
        let has_guest = matches!(plan.tier, Tier::Gvisor | Tier::Microvm);
        self.jobs.vacant = has_guest.then_some(options.purpose == Purpose::Saving);
        if had_memory && options.purpose == Purpose::Saving {
            sandbox.report.notes.push(memory::DOES_NOT_FIT.into());
        }
        self.watch.get_or_insert(std::mem::take(&mut sandbox.watch));
        self.carried.audit = Some(sandbox.init.audit.clone());
        self.carried.leases = sandbox.init.network.leases.clone();
        self.sandbox = Some(sandbox);
        self.keep_resting()?;
        self.sandbox.as_mut().ok_or_else(super::protocol::unexpected)
    }

    /// Kills the processes and unmounts the layers. Running jobs end with `note`.
    fn take_down(&mut self, note: &str) {
        self.earlier_cpu = self.cpu();
        if let Some(sandbox) = &mut self.sandbox {
            sandbox.init.jail.kill();
        }
        self.end_all_jobs(note);
        let Some(sandbox) = self.sandbox.take() else { return };
        self.carried.full = sandbox.stored.as_ref().is_some_and(|it| it.steward().is_full());
        _ = sandbox.take_down();
        for caller in std::mem::take(&mut self.terminals) {
            self.reply(caller, &Reply::Refused(note.into()), &[]);
        }
    }

    /// For a jail that has ended by itself, or no longer listens.
    fn rebuild(&mut self) {
        self.take_down("the sandbox's init was lost, and its processes with it");
        if self.build().is_err() {
            self.ending.get_or_insert(Ending::Broken);
        }
    }

    fn say(&self, state: State) -> Result<()> {
        let remains = self.sandbox.as_ref().map(|it| it.init.jail.remains()).unwrap_or_default();
        self.place.say(&Running { pid: process::id(), state, remains })
    }

    fn turn(&mut self) -> Result<()> {
        let lifetime = self
            .record
            .expires()
            .map(|end| end.duration_since(SystemTime::now()).unwrap_or_default());
        if lifetime == Some(Duration::ZERO) {
            self.ending = Some(Ending::Expired);
            return Ok(());
        }
        // The wait does not count the time that a machine sleeps, and the lifetime does.
        let lifetime = lifetime.map(|left| left.min(Duration::from_secs(60)));
        let (idle, look) = (self.rest_when_idle(), self.look_again());
        let sandbox = self.sandbox.as_mut().ok_or_else(super::protocol::unexpected)?;
        let timeout = [lifetime, idle, look, sandbox.init.tick()].into_iter().flatten().min();

        let listener = Some(&self.listener).filter(|_| self.callers.len() < MAX_CALLERS);
        let mut waits = vec![
            input(sandbox.init.as_fd()),
            input(self.carried.traffic.as_fd()),
            listener.and_then(|it| input(it.as_fd())),
        ];
        let (callers, pipes) =
            (self.callers.keys().copied().collect::<Vec<_>>(), self.jobs.pipes.len());
        waits.extend(
            self.callers
                .values()
                .map(AsFd::as_fd)
                .chain(self.jobs.pipes.iter().map(AsFd::as_fd))
                .map(input),
        );
        waits.extend(sandbox.init.callers().into_iter().map(input));
        let ready = wait(waits.into_iter(), timeout)?;
        let (of_callers, rest) = ready[3..].split_at(callers.len());

        if rest[pipes..].contains(&true) {
            self.attend_gateway()?;
        }
        self.jobs.drain(&rest[..pipes]);
        if ready[0] && self.hear_init().is_err() {
            self.rebuild();
        }
        if ready[1] {
            self.carried.traffic.silence();
            _ = self.wake();
        }
        for (caller, _) in callers.iter().zip(of_callers).filter(|(_, ready)| **ready) {
            if self.ending.is_none() {
                self.serve(*caller);
            }
        }
        if ready[2]
            && let Ok((stream, _)) = self.listener.accept()
        {
            self.calls += 1;
            let caller = Peer::new(stream);
            caller.be_impatient(Some(PATIENCE)).step("listen for commands")?;
            self.callers.insert(self.calls, caller);
        }
        Ok(())
    }

    /// Starts the gateway or changes its rules. A change lasts, like the rest of the plan.
    fn attend_gateway(&mut self) -> Result<()> {
        let Some(sandbox) = &mut self.sandbox else { return Ok(()) };
        sandbox.init.attend()?;
        self.save_rules()
    }

    fn save_rules(&mut self) -> Result<()> {
        let Some(sandbox) = &mut self.sandbox else { return Ok(()) };
        let (now, planned) = (sandbox.change_rules(&[])?, &mut self.record.plan.network);
        if (&now.allow, &now.deny) != (&planned.allow, &planned.deny) {
            _ = self.place.save_rules(&now);
            Rules { allow: planned.allow, deny: planned.deny } = now;
        }
        Ok(())
    }

    /// A caller that cannot be answered is dropped when it is next heard from.
    fn reply(&self, caller: u64, reply: &Reply, fds: &[OwnedFd]) {
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        if let Some(peer) = self.callers.get(&caller)
            && peer.send(reply, &fds).is_err()
        {
            _ = rustix::net::shutdown(peer, rustix::net::Shutdown::Both);
        }
    }

    fn note(&self, what: &str) {
        let record = serde_json::json!({"kind": "lifecycle", "change": what.chars().take(1024).collect::<String>()});
        self.carried.audit.iter().for_each(|audit| audit.note(&record));
    }

    fn end(mut self) {
        let expired = matches!(self.ending, Some(Ending::Expired));
        self.take_down(if expired {
            "the sandbox's lifetime is over"
        } else {
            "the sandbox was stopped"
        });
        self.note(if expired { "expire" } else { "stop" });
        let mut report = Report::new(&*self.place.name, self.record.plan.tier, Exit::exited(0));
        report.usage.wall_ms = self.started.elapsed().as_millis() as u64;
        report.usage.cpu_ms = self.earlier_cpu.as_millis() as u64;
        self.watch.unwrap_or_default().end(self.wrote).add_to(&mut report);
        self.carried.audit.iter().for_each(|audit| audit.end(&mut report));
        self.place.say_nothing();
        drop((self.listener, self.callers, self.carried));
        drop(self.life);
        match self.ending {
            Some(Ending::Asked(caller)) => {
                _ = caller
                    .send(&Reply::Gone(report.review.into_iter().map(Into::into).collect()), &[]);
            }
            // Changes that wait for review keep it.
            Some(Ending::Expired) => {
                _ = Kept { place: self.place, launcher: Default::default() }.remove_if_expired()
            }
            _ => {}
        }
    }
}

impl Kept {
    fn remove_if_expired(&self) -> Result<()> {
        let turn = self.place.turn()?;
        // Another sandbox may have this name by now.
        if self.place.record()?.has_expired() {
            self.refuse_unapplied()?;
            self.place.await_end(&turn, false)?;
            self.place.delete(&turn)?;
        }
        Ok(())
    }
}
