//! The commands that run in a kept sandbox, and the output of those that nobody waits for.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::path::Path;

use bulkhead_jail::{Control, Ending, Job, Notice, Stream, Totals};
use bulkhead_plan::Report;
use rustix::fs::{Mode, fchmod};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::pipe::{PipeFlags, pipe_with};
use serde_json::json;

use super::Keeper;
use super::held::{Held, Unclaimed};
use crate::error::{Error, Result, Step};
use crate::kept::output::Writer;
use crate::kept::protocol::{JobInfo, Launch, Reply, connect};
use crate::outcome::TRACING_NOTE;
use crate::sandbox::{Begun, KILLED};

/// Beyond this many, the writer of a further pipe gets `SIGPIPE`.
const MAX_PIPES: usize = 1024;
const MAX_ENDED: usize = 32;
const SHOWN_CHARACTERS: usize = 200;

pub struct Running {
    pub info: JobInfo,
    pub pid: u32,
    begun: Begun,
    /// Who waits for its end, or for a background job's start.
    pub caller: Option<u64>,
    /// Whether its caller waits for its start too.
    pub launched: bool,
    pub held: Option<Held>,
    used: Option<Totals>,
}

pub struct Jobs {
    /// By their numbers in the present jail.
    pub running: BTreeMap<u32, Running>,
    ended: VecDeque<JobInfo>,
    pub unclaimed: VecDeque<Unclaimed>,
    count: u32,
    /// With a guest, whose processes cannot be seen from here: whether it has none.
    pub vacant: Option<bool>,
    pub pipes: Vec<OwnedFd>,
    output: Writer,
}

impl Jobs {
    pub fn new(folder: &Path) -> Self {
        let (running, ended, unclaimed, count, vacant, pipes) = Default::default();
        Self { running, ended, unclaimed, count, vacant, pipes, output: Writer::new(folder) }
    }

    pub fn list(&self) -> Vec<JobInfo> {
        self.ended.iter().chain(self.running.values().map(|job| &job.info)).cloned().collect()
    }

    pub fn has_attached(&self) -> bool {
        self.running.values().any(|job| !job.info.background)
    }

    pub fn adopt(&mut self, pipe: OwnedFd) {
        if self.pipes.len() < MAX_PIPES && ioctl_fionbio(&pipe, true).is_ok() {
            self.pipes.push(pipe);
        }
    }

    /// Takes what is in each pipe, but for those that are not `ready`. On a full disk it is lost.
    pub fn drain(&mut self, ready: &[bool]) {
        let (mut ready, mut chunk) = (ready.iter(), Vec::new());
        self.pipes.retain(|pipe| {
            if ready.next() == Some(&false) {
                return true;
            }
            chunk.resize(64 << 10, 0);
            match rustix::io::read(pipe, &mut chunk[..]) {
                Ok(count @ 1..) => _ = self.output.write(&chunk[..count]),
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => return false,
            }
            true
        });
    }

    fn background_streams(&mut self) -> rustix::io::Result<(Job, Vec<OwnedFd>)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        fchmod(&reader, Mode::from_raw_mode(0o666))?;
        self.adopt(reader);
        let mut streams = Job::default();
        streams.stdio = [Stream::Null, Stream::Pipe, Stream::Pipe];
        Ok((streams, vec![rustix::io::fcntl_dupfd_cloexec(&writer, 0)?, writer]))
    }
}

impl Keeper {
    /// Starts a job. One with no streams of its caller's runs in the background.
    pub(super) fn start(
        &mut self,
        caller: u64,
        launch: Launch,
        streams: Option<(Job, Vec<OwnedFd>)>,
    ) -> Result<&mut Running> {
        let (command, background) =
            (launch.command(self.record.plan.limits.timeout), streams.is_none());
        let (streams, fds) =
            streams.map_or_else(|| self.jobs.background_streams(), Ok).step("make a pipe")?;
        let sandbox = self.awake()?;
        sandbox.recount();
        let (mut job, begun) = sandbox.admit(&command)?;
        job.tracked = true;
        connect(&mut job, streams);
        let number = job.id;
        sandbox.init.jail.start(job, &fds)?;

        self.jobs.count += 1;
        let words = command.argv.iter().map(|word| word.to_string_lossy());
        let command = words.collect::<Vec<_>>().join(" ").chars().take(SHOWN_CHARACTERS).collect();
        let info = JobInfo { id: self.jobs.count, command, background, exit: None };
        let (pid, launched, held, used) = Default::default();
        let job = Running { info, pid, begun, caller: Some(caller), launched, held, used };
        Ok(self.jobs.running.entry(number).insert_entry(job).into_mut())
    }

    /// Acts on the job that `caller` is attached to.
    pub(super) fn control(&mut self, caller: u64, control: Control) {
        let mut jobs = self.jobs.running.iter();
        let job = jobs.find(|(_, job)| job.caller == Some(caller) && !job.info.background);
        if let Some((number, sandbox)) = job.map(|(number, _)| *number).zip(self.sandbox.as_mut())
            && sandbox.init.jail.control(number, control).is_err()
        {
            self.rebuild();
        }
    }

    /// An error means that the jail is lost.
    pub(super) fn hear_init(&mut self) -> Result<()> {
        let Some(sandbox) = &mut self.sandbox else { return Ok(()) };
        let (notice, fds) = sandbox.init.hear()?;
        self.heed(notice, fds)
    }

    pub(super) fn heed(&mut self, notice: Notice, fds: Vec<OwnedFd>) -> Result<()> {
        match (notice, fds) {
            (Notice::Terminal, fds) => {
                if let Some(caller) = self.terminals.pop_front() {
                    self.reply(caller, &Reply::Terminal, &fds);
                }
            }
            (Notice::Pid(number, pid), _) => {
                self.jobs.running.entry(number).and_modify(|job| job.pid = pid);
            }
            (Notice::Started(number), _) => {
                if let Some(job) = self.jobs.running.get(&number).filter(|job| job.launched) {
                    let started = Reply::Launched { id: job.info.id, pid: job.pid, ends: None };
                    job.caller.iter().for_each(|caller| self.reply(*caller, &started, &[]));
                }
                let job = self.jobs.running.get_mut(&number).filter(|job| job.info.background);
                if let Some((id, caller)) =
                    job.and_then(|job| Some((job.info.id, job.caller.take()?)))
                {
                    self.reply(caller, &Reply::Started(id), &[]);
                }
            }
            (Notice::Stopped(number, signal), _) => {
                if let Some(caller) = self.jobs.running.get(&number).and_then(|job| job.caller) {
                    self.reply(caller, &Reply::Stopped(signal), &[]);
                }
            }
            (Notice::Vacant(vacant), _) => self.jobs.vacant = Some(vacant),
            (Notice::Used(number, totals), _) => {
                self.jobs.running.entry(number).and_modify(|job| job.used = Some(totals));
            }
            (Notice::Ended(number, ending), _) => {
                self.end_job(number, ending, None);
                self.note_activity();
            }
            _ => {}
        }
        match self.sandbox.as_ref().is_some_and(|sandbox| sandbox.init.ending) {
            true => Err(Error::Jail(bulkhead_jail::Error::InitLost)),
            false => Ok(()),
        }
    }

    pub(super) fn end_all_jobs(&mut self, note: &str) {
        while let Some(number) = self.jobs.running.keys().next().copied() {
            self.end_job(number, KILLED, Some(note));
        }
        self.jobs.drain(&[]);
    }

    fn end_job(&mut self, number: u32, ending: Ending, note: Option<&str>) {
        let (Some(job), Some(sandbox)) = (self.jobs.running.remove(&number), &mut self.sandbox)
        else {
            return;
        };
        let Running { mut info, pid, begun, caller, held, used, .. } = job;
        let wrote = used.is_none_or(|it| it.wrote_to_disk) || sandbox.init.has_nested();
        self.wrote |= wrote;
        let Ok((exit, notes)) = sandbox.conclude(&begun, Ok(ending), wrote) else { return };
        let mut report = Report::new(&*self.place.name, sandbox.report.tier, exit);
        (report.layers, report.notes) = (sandbox.report.layers.clone(), notes);
        report.caveats = sandbox.report.caveats.clone();
        if report.notes.is_empty() {
            report.notes.extend(note.map(String::from));
        }
        report.notes.extend(std::mem::take(&mut sandbox.init.traced).then(|| TRACING_NOTE.into()));
        report.usage.wall_ms = begun.at.elapsed().as_millis() as u64;
        report.usage.cpu_ms = used.unwrap_or_default().cpu.as_millis() as u64;
        report.usage.peak_memory_bytes = used.unwrap_or_default().peak_bytes;
        let audit = &sandbox.init.audit;
        audit.note(&json!({"kind": "ended", "job": info.id, "exit": exit, "usage": report.usage}));

        if let Some(caller) = caller {
            report.denied = audit.denials.take();
            self.reply(caller, &Reply::Ended { ending, report: report.into(), wrote }, &[]);
        } else if let Some(held) = held {
            let end = Reply::Ended { ending, report: report.into(), wrote };
            self.keep_unclaimed(Unclaimed { id: info.id, pid, held, end });
        }
        if info.background {
            self.jobs.drain(&[]);
            info.exit = Some(exit);
            self.jobs.ended.drain(..self.jobs.ended.len().saturating_sub(MAX_ENDED - 1));
            self.jobs.ended.push_back(info);
        }
    }
}
