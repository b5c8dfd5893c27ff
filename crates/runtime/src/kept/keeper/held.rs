//! Jobs that outlast their callers. The keeper has a copy of the outer end of each stream.

use std::os::fd::OwnedFd;

use super::Keeper;
use crate::error::{Error, Result};
use crate::kept::protocol::{Ends, HeldJob, Reply, unexpected};

/// Beyond this many ends that nobody has heard of, the oldest is forgotten.
const MAX_UNCLAIMED: usize = 256;

pub struct Held {
    label: String,
    ends: Ends,
    fds: Vec<OwnedFd>,
}

/// One that ended while nobody was attached.
pub struct Unclaimed {
    pub id: u32,
    pub pid: u32,
    pub held: Held,
    pub end: Reply,
}

impl Held {
    /// Takes the outer ends, which are the last of `fds`.
    pub fn take(label: String, ends: Ends, fds: &mut Vec<OwnedFd>) -> Result<Self> {
        let start = fds.len().checked_sub(ends.count()).ok_or_else(unexpected)?;
        Ok(Self { label, ends, fds: fds.split_off(start) })
    }

    fn greeting(&self, id: u32, pid: u32) -> Reply {
        Reply::Launched { id, pid, ends: Some(self.ends) }
    }
}

impl Keeper {
    pub(super) fn list_held(&self) -> Vec<HeldJob> {
        let ended = self.jobs.unclaimed.iter().map(|job| (job.id, job.pid, &job.held));
        let running = self.jobs.running.values();
        let running = running.filter_map(|job| Some((job.info.id, job.pid, job.held.as_ref()?)));
        let listed =
            |(id, pid, held): (_, _, &Held)| HeldJob { id, pid, label: held.label.clone() };
        ended.chain(running).map(listed).collect()
    }

    pub(super) fn attach(&mut self, caller: u64, id: u32) -> Result<()> {
        let ended = self.jobs.unclaimed.iter().position(|job| job.id == id);
        if let Some(job) = ended.and_then(|at| self.jobs.unclaimed.remove(at)) {
            self.reply(caller, &job.held.greeting(id, job.pid), &job.held.fds);
            self.reply(caller, &job.end, &[]);
            return Ok(());
        }
        let mut running = self.jobs.running.iter();
        let found = running.find(|(_, job)| job.info.id == id);
        let Some((&number, job, held)) =
            found.and_then(|(number, job)| Some((number, job, job.held.as_ref()?)))
        else {
            return Err(Error::Refused(format!("there is no command {id} to attach to")));
        };
        self.reply(caller, &held.greeting(id, job.pid), &held.fds);
        let earlier = self.jobs.running.get_mut(&number).and_then(|job| job.caller.replace(caller));
        earlier.and_then(|it| self.callers.remove(&it));
        Ok(())
    }

    /// Whether `caller`, who has left, had a held job. That goes on.
    pub(super) fn detach(&mut self, caller: u64) -> bool {
        let mut jobs = self.jobs.running.values_mut();
        let job = jobs.find(|job| job.caller == Some(caller) && job.held.is_some());
        job.map(|job| job.caller = None).is_some()
    }

    pub(super) fn close_input(&mut self, caller: u64) {
        let jobs = self.jobs.running.values_mut().filter(|job| job.caller == Some(caller));
        for held in jobs.flat_map(|job| &mut job.held) {
            if held.ends == Ends::InputAndOutputs {
                held.fds.remove(0);
                held.ends = Ends::Outputs;
            }
        }
    }

    pub(super) fn keep_unclaimed(&mut self, job: Unclaimed) {
        let all = &mut self.jobs.unclaimed;
        all.drain(..all.len().saturating_sub(MAX_UNCLAIMED - 1));
        all.push_back(job);
    }
}
