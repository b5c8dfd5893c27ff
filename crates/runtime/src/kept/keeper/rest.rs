//! Pauses a sandbox, when asked and when it is idle.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use bulkhead_jail::processes::{self, Process};
use bulkhead_store::{Root, Store};

use super::Keeper;
use crate::Sandbox;
use crate::error::{Error, Result};
use crate::kept::protocol::unexpected;
use crate::kept::record::State;
use crate::steward::Steward;

/// A sandbox that uses less than one part in this of a core is idle.
const IDLE_SHARE: u32 = 100;
/// How long signalled processes get to stop.
const PATIENCE: Duration = Duration::from_secs(2);
/// After a job's end, the first and the last wait before another look for processes.
const LOOKS: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(6)];

pub struct Rest {
    /// Running, paused or idle.
    pub state: State,
    frozen: bool,
    /// When it was last seen to be busy, with its CPU time and its count of events then.
    busy: (Instant, Duration, u64),
    /// When to look again whether the last job has left processes, and the wait before that.
    next_look: Option<(Instant, Duration)>,
    /// Mounts whose closing is left to the keeper's exit.
    pub abandoned: Vec<OwnedFd>,
}

impl Rest {
    pub fn new() -> Self {
        Self {
            state: State::Running,
            frozen: false,
            busy: (Instant::now(), Duration::ZERO, 0),
            next_look: None,
            abandoned: Vec::new(),
        }
    }

    /// Removes unused layers without keeping anyone waiting. Another collection finishes the job
    /// if the keeper ends first.
    pub fn collect(&self, store: Store, abandoned: Vec<OwnedFd>) {
        _ = thread::Builder::new().name("collector".into()).spawn(move || {
            _ = store.collect();
            drop(abandoned);
        });
    }
}

impl Keeper {
    pub(super) fn steward(&self) -> Option<&Steward> {
        self.sandbox.as_ref()?.stored.as_ref().map(|stored| stored.steward())
    }

    pub(super) fn root(&self) -> Option<&Root> {
        self.steward()?.root()
    }

    /// Its processes, with init.
    pub(super) fn processes(&self) -> Option<Vec<Process>> {
        self.root()?.processes().ok().map(processes::list)
    }

    pub(super) fn cpu(&self) -> Duration {
        let nested = self.sandbox.as_ref().map_or(Duration::ZERO, |it| it.init.nested_cpu());
        self.earlier_cpu
            + nested
            + self.processes().iter().flatten().map(|it| it.cpu).sum::<Duration>()
    }

    /// The sandbox, ready for a command.
    pub(super) fn awake(&mut self) -> Result<&mut Sandbox> {
        self.wake()?;
        if self.rest.state == State::Paused {
            let name = &self.place.name;
            return Err(Error::Refused(format!(
                "{name} is paused; `bulkhead resume {name}` lets it go on"
            )));
        }
        self.sandbox.as_mut().ok_or_else(unexpected)
    }

    pub(super) fn wake(&mut self) -> Result<()> {
        self.rest.busy.0 = Instant::now();
        if self.rest.state == State::Idle { self.set_state(State::Running) } else { Ok(()) }
    }

    pub(super) fn set_state(&mut self, state: State) -> Result<()> {
        self.rest.busy.0 = Instant::now();
        if self.rest.state != state {
            match state {
                State::Paused => self.stand_still(None)?,
                _ => self.go_on()?,
            }
            self.freeze(state != State::Running)?;
            self.rest.state = state;
            self.carried.traffic.wake.store(state == State::Idle, SeqCst);
            self.note(match state {
                State::Running => "resume",
                State::Idle => "pause when idle",
                _ => "pause",
            });
            // The sandbox works without this. Only `ls` would be out of date.
            _ = self.say(state);
        }
        Ok(())
    }

    /// Brings a new jail to the state that the last one had.
    pub(super) fn keep_resting(&mut self) -> Result<()> {
        (self.rest.frozen, self.stands_still) = (false, false);
        self.say(self.rest.state)?;
        self.freeze(self.rest.state != State::Running)
    }

    pub(super) fn freeze(&mut self, on: bool) -> Result<()> {
        let Some(sandbox) = self.sandbox.as_ref().filter(|_| on != self.rest.frozen) else {
            return Ok(());
        };
        if !on {
            self.steward().iter().for_each(|it| it.set_active(true));
        }
        let has_freezer = sandbox.init.jail.pause(on)?;
        let runs = |it: &Process| !it.stopped && !it.dead && !it.pid.is_init();
        let start = Instant::now();
        while on
            && !has_freezer
            && start.elapsed() < PATIENCE
            && self.processes().iter().flatten().any(runs)
        {
            sleep(Duration::from_micros(200).max(start.elapsed() / 4));
        }
        self.rest.frozen = on;
        // A timer's signal can continue a process that only a signal has stopped.
        self.watch_disk_unless(on && has_freezer);
        Ok(())
    }

    /// Says whether the disk is now watched.
    fn watch_disk_unless(&self, frozen: bool) -> bool {
        let is_empty =
            || self.jobs.running.is_empty() && self.processes().is_some_and(|all| all.len() == 1);
        let watched = !frozen && !is_empty();
        self.steward().iter().for_each(|it| it.set_active(watched));
        watched
    }

    /// A job's leader tells of the end before it has gone itself, so one look would often leave the
    /// disk watched for good. Says how soon to call again.
    pub(super) fn look_again(&mut self) -> Option<Duration> {
        let (at, wait) = self.rest.next_look?;
        if at <= Instant::now() {
            let lingers =
                self.jobs.running.is_empty() && !self.rest.frozen && self.watch_disk_unless(false);
            let next = (Instant::now() + wait * 2, wait * 2);
            self.rest.next_look = (lingers && next.1 <= LOOKS[1]).then_some(next);
        }
        self.rest.next_look.map(|(at, _)| at.saturating_duration_since(Instant::now()))
    }

    /// Call when a job has ended.
    pub(super) fn note_activity(&mut self) {
        self.rest.busy = (Instant::now(), self.cpu(), self.carried.traffic.events.load(SeqCst));
        let lingers = self.watch_disk_unless(false);
        self.rest.next_look = lingers.then(|| (Instant::now() + LOOKS[0], LOOKS[0]));
        self.wrote |= self.processes().is_none_or(|all| all.len() > 1);
    }

    /// Pauses it if it has been idle for long enough. Says how soon to call again.
    pub(super) fn rest_when_idle(&mut self) -> Option<Duration> {
        let limit = self.record.plan.limits.idle.filter(|_| self.rest.state == State::Running)?;
        let (since, cpu, events) = self.rest.busy;
        if let Some(left) = limit.checked_sub(since.elapsed()).filter(|left| !left.is_zero()) {
            return Some(left);
        }
        // From here on a connection rings the bell, so none slips in between the look and the pause.
        self.carried.traffic.wake.store(true, SeqCst);
        self.note_activity();
        let (_, cpu_now, events_now) = self.rest.busy;
        let is_idle = !self.jobs.has_attached()
            && !self.sandbox.as_ref().is_some_and(|it| it.init.has_agents())
            && events_now == events
            && cpu_now.saturating_sub(cpu) <= limit / IDLE_SHARE;
        if !is_idle || self.set_state(State::Idle).is_err() {
            self.carried.traffic.wake.store(false, SeqCst);
        }
        Some(limit)
    }
}
