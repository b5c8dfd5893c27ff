//! Shows, applies and discards what a sandbox has changed in a workspace under review.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bulkhead_store::review::{Change, Review};
use bulkhead_store::{Kind, Pins, Stacks};

use super::Kept;
use super::hold::Held;
use crate::error::{Error, Result, shown};
use crate::watch;

/// The changes that wait for review.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pending {
    /// The workspace.
    pub workspace: PathBuf,
    /// Reads and shows the changes.
    pub review: Review,
    /// Each folder comes before what is in it.
    pub changes: Vec<Change>,
    /// The paths among them that programs on the host run by themselves.
    pub run_by_host: BTreeSet<PathBuf>,
}

impl Pending {
    /// The changes at or beneath any of `paths`, which start at the workspace. With none, all.
    pub fn select(&self, paths: &[PathBuf]) -> Result<Vec<&Change>> {
        let is_under = |change: &Change, path: &PathBuf| change.path.starts_with(path);
        if let Some(path) =
            paths.iter().find(|path| !self.changes.iter().any(|it| is_under(it, path)))
        {
            return Err(Error::Refused(format!(
                "nothing has changed at {}",
                shown(self.workspace.join(path))
            )));
        }
        let is_named =
            |change: &&Change| paths.is_empty() || paths.iter().any(|path| is_under(change, path));
        Ok(self.changes.iter().filter(is_named).collect())
    }

    fn all_but(&self, these: &[&Change]) -> Vec<&Change> {
        let paths: BTreeSet<_> = these.iter().map(|change| &change.path).collect();
        self.changes.iter().filter(|change| !paths.contains(&change.path)).collect()
    }
}

/// What to do about a path that the host has changed too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnConflict {
    /// Apply nothing.
    #[default]
    Stop,
    /// Apply the other paths.
    Skip,
    /// Replace the host's version.
    Overwrite,
}

/// What [`Kept::apply`] did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Applied {
    /// The paths that were written or removed.
    pub paths: Vec<PathBuf>,
    /// Those among them that programs on the host run by themselves.
    pub run_by_host: Vec<PathBuf>,
    /// The paths that were not, because the host has changed them too.
    pub conflicts: Vec<PathBuf>,
}

impl Kept {
    /// What it has changed, as of one moment.
    pub fn pending(&self) -> Result<Pending> {
        let turn = self.place.turn()?;
        self.hold(&turn).and_then(|_held| self.look())
    }

    /// Writes its changes at or beneath `paths` to the workspace. With no paths, all.
    pub fn apply(&self, paths: &[PathBuf], on_conflict: OnConflict) -> Result<Applied> {
        let turn = self.place.turn()?;
        let held = self.hold(&turn)?;
        let mut pending = self.look()?;
        let chosen = with_new_folders(&pending.changes, &pending.select(paths)?);
        let conflicts =
            chosen.iter().filter(|it| it.conflict && on_conflict != OnConflict::Overwrite);
        let conflicts: BTreeSet<_> = conflicts.map(|change| &*change.path).collect();
        let mut applied = Applied {
            conflicts: conflicts.iter().map(PathBuf::from).collect(),
            ..Applied::default()
        };
        if on_conflict == OnConflict::Stop && !conflicts.is_empty() {
            return Ok(applied);
        }
        // What is in or around a path that stays cannot be changed either.
        let around: BTreeSet<_> = conflicts.iter().flat_map(|path| path.ancestors()).collect();
        let is_free = |it: &&Change| {
            !it.path.ancestors().any(|up| conflicts.contains(up))
                && (!around.contains(&*it.path) || is_new_folder(it))
        };
        let chosen: Vec<_> = chosen.into_iter().filter(is_free).collect();
        pending.review.apply(&chosen)?;
        applied.paths = chosen.iter().map(|change| change.path.clone()).collect();
        applied.run_by_host =
            applied.paths.iter().filter(|it| pending.run_by_host.contains(*it)).cloned().collect();

        // A stack that is not rewritten still holds what was applied, which must no longer count.
        let kept = pending.all_but(&chosen);
        if !held.idle || self.keep_only(&held, Some((&pending, &kept))).is_err() {
            let paths: Vec<_> =
                chosen.iter().map(|it| (it.path.clone(), it.new.is_none())).collect();
            pending.review.accept(&paths)?;
        }
        drop(pending);
        held.release(format!("apply {} paths", applied.paths.len()))?;
        drop(turn);
        self.remove_if_spent().map(|_| applied)
    }

    /// Drops its changes at or beneath `paths`, or with no paths all, and kills its processes.
    pub fn discard(&self, paths: &[PathBuf]) -> Result<()> {
        let turn = self.place.turn()?;
        self.workspace()?;
        let held = self.hold(&turn)?;
        if paths.is_empty() {
            self.keep_only(&held, None)?;
        } else {
            let pending = self.look()?;
            self.keep_only(&held, Some((&pending, &pending.all_but(&pending.select(paths)?))))?;
        }
        held.release("discard".into())?;
        drop(turn);
        self.remove_if_spent().map(drop)
    }

    fn keep_only(&self, held: &Held<'_>, kept: Option<(&Pending, &[&Change])>) -> Result<()> {
        held.unmount(false)?;
        let (store, mut pins) = (&self.place.store, Pins::default());
        let only =
            |(pending, kept): (&Pending, _)| pending.review.only(&pending.changes, kept, &mut pins);
        let finished = kept.map(only).transpose()?.unwrap_or_default();
        let mut stacks = store.stacks(self.name())?;
        stacks.project = store.on_top_of(finished, &mut pins)?;
        Ok(store.set_stacks(self.name(), &stacks)?)
    }

    /// The workspace that it has under review.
    pub fn workspace(&self) -> Result<PathBuf> {
        self.place.record()?.reviewed().cloned().ok_or_else(|| {
            Error::Refused(format!(
                "{} has no changes to review: it was not made with --workspace-mode review",
                self.name()
            ))
        })
    }

    pub(super) fn open_review(&self, stacks: &Stacks) -> Result<Option<Review>> {
        let open = || Ok(Review::open(&self.place.store, &stacks.project, &self.workspace()?)?);
        (!stacks.project.is_empty()).then(open).transpose()
    }

    fn look(&self) -> Result<Pending> {
        let (workspace, store) = (self.workspace()?, &self.place.store);
        let mut review = Review::open(store, &store.stacks(self.name())?.project, &workspace)?;
        let (changes, is_run) = (review.changes()?, watch::runs_by_itself(&workspace));
        let written = changes.iter().filter(|it| it.new.is_some() && !is_new_folder(it));
        let run_by_host = written.map(|it| it.path.clone()).filter(|path| is_run(path)).collect();
        drop(is_run);
        Ok(Pending { workspace, review, changes, run_by_host })
    }

    /// Fails if there are changes, or if it cannot be told.
    pub(super) fn refuse_unapplied(&self) -> Result<()> {
        let (name, store) = (self.name(), &self.place.store);
        let count = || match &store.stacks(name)?.project[..] {
            [] => Ok(0),
            [top] if store.is_empty(top)? => Ok(0),
            _ => self.look().map(|pending| pending.changes.len()),
        };
        match count() {
            Ok(0) => Ok(()),
            Ok(_) => Err(Error::Refused(format!(
                "{name} has changes that were not applied; see `bulkhead diff {name}`, then `apply` \
                 or `discard` them, or add --force to lose them"
            ))),
            Err(cause) => Err(Error::Refused(format!(
                "{cause}; add --force to remove {name} with any changes"
            ))),
        }
    }
}

fn is_new_folder(change: &Change) -> bool {
    change.new.as_ref().is_some_and(|new| new.kind == Kind::Folder)
}

/// `chosen`, with the new folders that they are in.
fn with_new_folders<'a>(all: &'a [Change], chosen: &[&Change]) -> Vec<&'a Change> {
    let needed: BTreeSet<&Path> =
        chosen.iter().flat_map(|change| change.path.ancestors()).collect();
    let named: BTreeSet<&Path> = chosen.iter().map(|change| &*change.path).collect();
    all.iter()
        .filter(|it| named.contains(&*it.path) || is_new_folder(it) && needed.contains(&*it.path))
        .collect()
}
