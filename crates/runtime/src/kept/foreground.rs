//! The record that keeps the review of a `run`, for as long as it has changes.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bulkhead_plan::Plan;
use bulkhead_store::Stacks;

use super::place::Place;
use super::record::{Record, Running, State};
use super::{Kept, Traffic};
use crate::error::{Error, Result, Step};
use crate::{Home, Launcher};

#[derive(Debug)]
pub struct Foreground {
    kept: Kept,
    life: Option<File>,
}

impl Foreground {
    pub fn begin(
        home: &Home,
        name: &str,
        plan: &Plan,
        workspace: &Path,
        folder: &Path,
    ) -> Result<Self> {
        let kept = Kept { place: Place::new(home.clone(), name)?, launcher: Launcher::default() };
        // An earlier run of this name may have been killed before it had changed anything.
        if kept.place.record().is_ok_and(|it| it.from_run) {
            kept.remove_if_spent().and_then(|removed| match removed {
                true => Ok(()),
                false => Err(Error::Refused(format!(
                    "an earlier run as {name} is under review; choose another --name, or see `bulkhead diff {name}`"
                ))),
            })?;
        }
        let mut record = Record::new(plan)?;
        record.plan.workspace.iter_mut().for_each(|it| it.path = workspace.into());
        (record.plan.name, record.folder, record.from_run) =
            (Some(name.into()), folder.into(), true);
        record.plan.network.unlisted = Default::default();
        let turn = kept.place.add(&record, Stacks::default(), false)?;
        let life = Some(kept.place.await_end(&turn, false)?);
        let said = kept.place.say(&Running {
            pid: std::process::id(),
            state: State::Foreground,
            ..Running::default()
        });
        drop(turn);
        let foreground = Self { kept, life };
        said.map(|()| foreground)
    }

    /// The layers to mount. A run's home stays in memory.
    pub fn stacks(&self) -> Result<Stacks> {
        let mut stacks = self.kept.place.store.stacks(self.kept.name())?;
        stacks.own.clear();
        Ok(stacks)
    }

    pub fn traffic(&self) -> Result<Arc<Traffic>> {
        Traffic::new(self.kept.place.clone()).map(Arc::new).step("watch the sandbox's traffic")
    }

    /// Returns what the user should be told.
    pub fn end(self) -> Option<String> {
        let kept = self.kept.clone();
        drop(self);
        let name = kept.name();
        kept.exists().then(|| {
            format!("changes to the workspace wait for review: `bulkhead diff {name}`, then `apply` or `discard`")
        })
    }
}

impl Drop for Foreground {
    fn drop(&mut self) {
        self.kept.place.say_nothing();
        self.life = None;
        _ = self.kept.remove_if_spent();
    }
}

impl Kept {
    /// Removes a sandbox that `run` made, if it has no changes and has not been used since.
    pub(super) fn remove_if_spent(&self) -> Result<bool> {
        let (turn, store) = (self.place.turn()?, &self.place.store);
        let is_unused =
            |own: &[String]| matches!(own, [top] if store.is_empty(top).is_ok_and(|it| it));
        let is_spent = self.place.record()?.from_run
            && self.place.running().is_none()
            && is_unused(&store.stacks(self.name())?.own)
            && self.refuse_unapplied().is_ok();
        is_spent.then(|| self.place.delete(&turn)).transpose().map(|_| is_spent)
    }
}
