//! Answers a keeper's callers.

use std::env;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use bulkhead_jail::Control;
use rustix::fs::OFlags;

use super::held::Held;
use super::memory::DOES_NOT_FIT;
use super::{Ending, Keeper};
use crate::Sandbox;
use crate::error::{Error, Result, Step};
use crate::kept::protocol::{Peer, Reply, Request, Stats, unexpected};
use crate::kept::record::State;
use crate::steward::Steward;

/// What to send now. `None` when the answer comes later, or there is none.
type Answer = Option<(Reply, Vec<OwnedFd>)>;

impl Keeper {
    pub(super) fn serve(&mut self, caller: u64) {
        let Some(Ok((request, fds))) = self.callers.get(&caller).map(Peer::receive) else {
            self.callers.remove(&caller);
            if !self.detach(caller) {
                self.control(caller, Control::Kill);
            }
            return;
        };
        match self.obey(caller, request, fds) {
            Ok(Some((reply, fds))) => self.reply(caller, &reply, &fds),
            Ok(None) => {}
            Err(error) => {
                self.reply(caller, &Reply::Refused(error.to_string()), &[]);
                if matches!(error, Error::Jail(_)) {
                    self.rebuild();
                }
            }
        }
    }

    fn obey(&mut self, caller: u64, request: Request, mut fds: Vec<OwnedFd>) -> Result<Answer> {
        let reply = match request {
            Request::Prepare => {
                self.awake()?;
                Reply::Writable(
                    self.watch.iter().flat_map(|it| &it.roots).map(Into::into).collect(),
                )
            }
            Request::OpenTerminal => {
                self.awake()?.init.jail.open_terminal()?;
                self.terminals.push_back(caller);
                return Ok(None);
            }
            Request::Run(launch, streams) => {
                return self.start(caller, launch, Some((streams, fds))).map(|_| None);
            }
            Request::Launch(launch, streams, held) => {
                let held =
                    held.map(|(label, ends)| Held::take(label, ends, &mut fds)).transpose()?;
                let job = self.start(caller, launch, Some((streams, fds)))?;
                (job.held, job.launched) = (held, true);
                return Ok(None);
            }
            Request::ListHeld => Reply::HeldJobs(self.list_held()),
            Request::Attach(id) => return self.attach(caller, id).map(|()| None),
            Request::CloseInput => {
                self.close_input(caller);
                return Ok(None);
            }
            Request::Note(record) => {
                self.carried.audit.iter().try_for_each(|audit| audit.require(&record))?;
                Reply::Done
            }
            Request::Rules(changes) => {
                let rules = self.sandbox.as_mut().ok_or_else(unexpected)?.change_rules(&changes);
                self.save_rules().and(rules).map(Reply::Rules)?
            }
            Request::Spawn(launch) => return self.start(caller, launch, None).map(|_| None),
            Request::Control(control) => {
                self.control(caller, control);
                return Ok(None);
            }
            Request::Adopt => {
                fds.into_iter().for_each(|pipe| self.jobs.adopt(pipe));
                return Ok(None);
            }
            Request::Stats => Reply::Stats(self.stats(Steward::used)),
            Request::Glance => Reply::Stats(self.stats(Steward::roughly_used)),
            Request::Room => Reply::Room(self.steward().map_or(0, Steward::room)),
            Request::Denials => {
                Reply::Denials(self.carried.audit.iter().flat_map(|it| it.denials.take()).collect())
            }
            Request::Pause => self.set_state(State::Paused).map(|()| Reply::Done)?,
            Request::Resume => self.set_state(State::Running).map(|()| Reply::Done)?,
            Request::Wake => self.wake().map(|()| Reply::Done)?,
            Request::OpenRoot(purpose) => {
                self.note(&purpose);
                let (sandbox, root) =
                    self.sandbox.as_ref().zip(self.root()).ok_or_else(unexpected)?;
                let [folder, home] = [".", "~"].map(|path| root.absolute(path.as_ref()).into());
                let reply = Reply::Root { stranger: sandbox.init.jail.stranger(), folder, home };
                return Ok(Some((
                    reply,
                    vec![root.as_fd().try_clone_to_owned().step("open the sandbox's root")?],
                )));
            }
            Request::Hold => {
                if let Some(peer) = self.callers.remove(&caller) {
                    self.be_held(peer);
                }
                return Ok(None);
            }
            Request::Quit => {
                self.ending = self.callers.remove(&caller).map(Ending::Asked);
                return Ok(None);
            }
            Request::Variables
            | Request::SaveMemory(_)
            | Request::Unmount { .. }
            | Request::Release(_) => {
                return Err(unexpected());
            }
        };
        Ok(Some((reply, Vec::new())))
    }

    /// Serves one caller while the sandbox stands still. If that caller is killed, the sandbox
    /// goes on with whichever layers are on record.
    fn be_held(&mut self, peer: Peer) {
        let frozen =
            self.freeze(true).and_then(|()| peer.be_impatient(None).step("wait for a caller"));
        let mut reply =
            frozen.map(|()| Reply::Held { idle: self.is_idle(), memory: self.fits.is_some() });
        let mut abandoned = Vec::new();
        let done = loop {
            let said =
                peer.send(&reply.unwrap_or_else(|error| Reply::Refused(error.to_string())), &[]);
            reply = match said.and_then(|()| peer.receive()) {
                Ok((Request::Variables, _)) => Ok(Reply::Variables(env::vars_os().collect())),
                Ok((Request::SaveMemory(layer), _)) => {
                    self.save_memory(&layer).map(|()| Reply::Done)
                }
                Ok((Request::Unmount { abandon }, _)) => {
                    abandoned.extend(abandon.then(|| self.mounts()).into_iter().flatten());
                    self.take_down("the sandbox's files were replaced, which ended its processes");
                    Ok(Reply::Done)
                }
                Ok((Request::Quit, _)) => {
                    self.rest.abandoned = abandoned;
                    self.ending = Some(Ending::Asked(peer));
                    return;
                }
                Ok((Request::Release(what), _)) => break Some(what),
                _ => break None,
            };
        };
        done.iter().for_each(|what| self.note(what));
        let may_have_lost_layers = self.sandbox.is_none() && done.is_some();
        let released = match self.sandbox {
            Some(_) if self.rest.state == State::Paused => Ok(Reply::Done),
            Some(_) => self
                .go_on()
                .and_then(|()| self.freeze(self.rest.state != State::Running))
                .map(|()| Reply::Done),
            None => {
                // The caller did not get to replace those layers, and they must not be mounted twice.
                if done.is_none() {
                    abandoned.clear();
                }
                let lost_memory =
                    |it: &mut Sandbox| it.notes().iter().any(|note| note == DOES_NOT_FIT);
                self.build().map(lost_memory).map(|lost| {
                    if lost { Reply::Notes(vec![DOES_NOT_FIT.into()]) } else { Reply::Done }
                })
            }
        };
        if released.is_err() {
            self.ending = Some(Ending::Broken);
        }
        _ = peer.send(&released.unwrap_or_else(|error| Reply::Refused(error.to_string())), &[]);
        if may_have_lost_layers {
            self.rest.collect(self.place.store.clone(), abandoned);
        }
    }

    /// Handles on the stored folders. The last to close one waits for the whole disk to be flushed.
    fn mounts(&self) -> Vec<OwnedFd> {
        let folders = [Path::new("/var/tmp"), Path::new("/tmp")]
            .into_iter()
            .chain(self.record.reviewed().map(|it| &**it));
        folders
            .filter_map(|it| self.root()?.open(it, OFlags::PATH, 0).ok())
            .map(Into::into)
            .collect()
    }

    fn is_idle(&self) -> bool {
        let is_empty = |folder: &str| {
            let entries = self
                .root()
                .and_then(|root| root.folder(folder.as_ref()).and_then(|it| it.list()).ok());
            entries.is_some_and(|entries| entries.iter().all(|(name, _)| name == "home"))
        };
        let has_only_init = || self.processes().is_some_and(|all| all.len() == 1);
        self.jobs.running.is_empty()
            && self.jobs.vacant.unwrap_or_else(has_only_init)
            && is_empty("/run")
            && is_empty("/dev/shm")
    }

    fn stats(&self, disk: fn(&Steward) -> u64) -> Stats {
        let (processes, traffic) = (self.processes().unwrap_or_default(), &self.carried.traffic);
        let counted = self.sandbox.as_ref().and_then(|it| it.init.jail.memory_bytes());
        Stats {
            state: self.rest.state,
            uptime_ms: self.started.elapsed().as_millis() as u64,
            cpu_ms: self.cpu().as_millis() as u64,
            memory_bytes: counted
                .unwrap_or_else(|| processes.iter().map(|it| it.resident_bytes).sum()),
            processes: processes.iter().filter(|it| !it.dead && !it.pid.is_init()).count() as u32,
            disk_bytes: self.steward().map_or(0, disk),
            sent_bytes: traffic.sent.load(SeqCst),
            received_bytes: traffic.received.load(SeqCst),
            jobs: self.jobs.list(),
        }
    }
}
