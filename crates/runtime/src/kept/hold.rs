//! Reaches a sandbox's keeper, starts one where there is none, and holds a sandbox still.

use std::env;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};

use bulkhead_store::Pins;

use super::place::Turn;
use super::protocol::{Appointment, Peer, Reply, Request, Variables, unexpected};
use super::{Kept, State, keeper};
use crate::Launcher;
use crate::error::{Error, Result, Step};

impl Kept {
    /// Asks its keeper, which is started if need be.
    pub(super) fn keeper(&self, request: &Request) -> Result<(Peer, Reply, Vec<OwnedFd>)> {
        let ask = || {
            let keeper = self.place.connect()?;
            match keeper.tell(request, &[]).and_then(|()| keeper.reply()) {
                // A keeper that is ending leaves its last callers without an answer.
                Err(Error::Io { .. }) => None,
                reply => Some(reply.map(|(reply, fds)| (keeper, reply, fds))),
            }
        };
        if let Some(answer) = ask() {
            return answer;
        }
        let turn = self.place.turn()?;
        ask().unwrap_or_else(|| {
            self.start(&turn, None).and_then(|_| ask().ok_or_else(unexpected)?)
        })
    }

    /// Starts a keeper, with these variables or else ours. Returns its notes for the user.
    pub(super) fn start(&self, turn: &Turn, variables: Option<Variables>) -> Result<Vec<String>> {
        let (record, name) = (self.place.record()?, self.name());
        if record.has_expired() {
            return Err(Error::Refused(format!(
                "the lifetime of {name} is over; `bulkhead rm {name}` removes it"
            )));
        }
        let program = match &self.launcher {
            Launcher::Binary(path) => path,
            _ if keeper::can_be_us() => Path::new("/proc/self/exe"),
            _ => {
                return Err(Error::Refused(
                    "this program cannot keep a sandbox: call `launch_if_asked()` first in its \
                     `main`, or name the `bulkhead` binary as the launcher"
                        .into(),
                ));
            }
        };
        let life = self.place.await_end(turn, false)?;
        let listener = self.place.listen(turn)?;

        let mut command = process::Command::new(program);
        command.arg0(keeper::NAME).arg(name).stdout(Stdio::null()).stderr(Stdio::null());
        command.env_clear().envs(variables.unwrap_or_else(|| env::vars_os().collect()));
        for (name, value) in &record.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let spawn = || {
            let (ours, theirs) = UnixStream::pair()?;
            let (ours, home) = (Peer::new(ours), self.place.home.path().into());
            ours.send(&Appointment { home, name: name.into() }, &[life.as_fd(), listener.as_fd()])?;
            command.stdin(OwnedFd::from(theirs)).spawn().map(|child| (ours, child))
        };
        let (keeper, mut child) = { spawn }().step_on("start", program)?;
        drop((command, life, listener));
        // It only forks the keeper, which is then no child of ours.
        _ = child.wait();
        match keeper.reply()?.0 {
            Reply::Notes(notes) => Ok(notes),
            _ => Err(unexpected()),
        }
    }

    /// Freezes the sandbox if it runs, until the result is released or dropped.
    pub(super) fn hold<'a>(&'a self, turn: &'a Turn) -> Result<Held<'a>> {
        let held = |keeper, idle| Held { kept: self, keeper, idle, memory: false };
        if let Some(keeper) = self.place.connect()
            && let Ok(Reply::Held { idle, memory }) = keeper.ask(&Request::Hold)
        {
            return Ok(Held { memory, ..held(Some(keeper), idle) });
        }
        if self.place.running().is_some_and(|it| it.state == State::Foreground) {
            return Ok(held(None, false));
        }
        self.place.await_end(turn, false).map(|_life| held(None, true))
    }
}

/// A sandbox that nothing else starts or changes.
pub(super) struct Held<'a> {
    kept: &'a Kept,
    keeper: Option<Peer>,
    /// Whether unmounting it would lose nothing.
    pub idle: bool,
    pub memory: bool,
}

impl Held<'_> {
    /// One that is running under `bulkhead run` is neither frozen nor idle.
    pub fn refuse_foreground(&self) -> Result<()> {
        match self.keeper.is_none() && !self.idle {
            true => Err(Error::Refused(format!(
                "a `bulkhead run` has {}; wait for its end",
                self.kept.name()
            ))),
            false => Ok(()),
        }
    }

    /// Kills its processes, after which its layers may be changed. With `abandon`, its top layers
    /// must never be mounted again.
    pub fn unmount(&self, abandon: bool) -> Result<()> {
        self.refuse_foreground()?;
        self.keeper.iter().try_for_each(|it| it.ask(&Request::Unmount { abandon }).map(drop))
    }

    /// A new layer with its memory, if it is a running virtual machine that can be saved.
    pub fn save_memory(&self, pins: &mut Pins) -> Result<Option<String>> {
        let Some(keeper) = self.keeper.as_ref().filter(|_| self.memory) else { return Ok(None) };
        let layer = self.kept.place.store.new_layer(pins)?;
        keeper.ask(&Request::SaveMemory(layer.clone())).map(|_| Some(layer))
    }

    pub fn variables(&self) -> Option<Variables> {
        match self.keeper.as_ref()?.ask(&Request::Variables) {
            Ok(Reply::Variables(variables)) => Some(variables),
            _ => None,
        }
    }

    /// Lets it go on, and has `what` was done recorded. Layers that it has lost are collected.
    pub fn release(self, what: String) -> Result<()> {
        self.release_for_notes(what).map(drop)
    }

    /// The same, and returns what the user should be told of a new start.
    pub fn release_for_notes(self, what: String) -> Result<Vec<String>> {
        match self.keeper.as_ref().map(|it| it.ask(&Request::Release(what))).transpose()? {
            Some(Reply::Notes(notes)) => Ok(notes),
            Some(_) => Ok(Vec::new()),
            None => Ok(self.kept.place.store.collect().map(|()| Vec::new())?),
        }
    }

    pub fn quit(self) -> Vec<PathBuf> {
        self.keeper.as_ref().map(Peer::quit).unwrap_or_default()
    }
}
