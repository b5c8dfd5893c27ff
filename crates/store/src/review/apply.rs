//! Writes changes to the workspace, and takes them out of the stack.
//!
//! Each file is replaced in one step, and the stack is left alone until all are. After a kill, what
//! was written no longer counts as a change, and the rest still does.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Gid, Mode, Uid, chownat, fchmod, fchown};

use super::bases::{Base, State};
use super::{Change, MODE_BITS, Review, Source, Version, walk};
use crate::dir::{Dir, Kind, copy_contents, set_mode_and_time};
use crate::error::{Result, Step};
use crate::layers::Pins;
use crate::merged::share;

fn is_folder(state: Option<State>) -> bool {
    state.is_some_and(|it| it.kind == Kind::Folder)
}

impl Review {
    /// Makes the host's version of each path the sandbox's, whether or not it is in conflict.
    /// `changes` are in the order of [`Review::changes`], and include the new folders above them.
    pub fn apply(&self, changes: &[&Change]) -> Result<()> {
        let workspace = self.sides.host.own_meta().step("examine the workspace")?;
        // Root's sandbox acts as the workspace's owner.
        let owner = rustix::process::geteuid().is_root().then_some(workspace.owner);
        let (last, first): (Vec<&Change>, Vec<_>) =
            changes.iter().partition(|it| it.new.is_none() || is_folder(it.host));
        // Git's references go after the objects that they name.
        let is_reference = |it: &&Change| {
            it.is_gits_own()
                && !it.path.iter().any(|name| name == "objects")
                && it.new.as_ref().is_some_and(|new| new.kind != Kind::Folder)
        };
        let (references, first): (Vec<_>, Vec<_>) = first.into_iter().partition(is_reference);
        for change in first.iter().chain(&references).chain(last.iter().rev()) {
            self.write(change, owner).step_on("apply", &change.path)?;
        }
        for Change { path, new, .. } in first.iter().rev() {
            if let Some(Version { kind: Kind::Folder, mode, .. }) = new {
                let mode = Mode::from_raw_mode(mode & MODE_BITS);
                self.sides
                    .host
                    .descend(path)
                    .and_then(|it| Ok(fchmod(it, mode)?))
                    .step_on("apply", path)?;
            }
        }
        rustix::fs::syncfs(&self.sides.host).step("flush the workspace")
    }

    fn write(&self, change: &Change, owner: Option<(u32, u32)>) -> io::Result<()> {
        let (folder, name) = self.sides.host.holder(&change.path)?;
        // Replacing another name of a file moves its change time, so that is left out.
        let mark = |state: Option<State>| state.map(|it| State { changed: 0, ..it });
        let is_as_compared = || match State::of(folder.meta(name)?) {
            now if mark(now) == mark(change.host) || is_folder(now) && is_folder(change.host) => {
                Ok(())
            }
            _ => Err(io::Error::other("the host has just changed it; look at the diff again")),
        };
        is_as_compared()?;
        let kind = change.new.as_ref().map(|new| new.kind);
        match change.host.map(|host| host.kind) {
            Some(Kind::Folder) => match folder.remove_folder(name) {
                // What only the host has put in it stays.
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty && kind.is_none() => {}
                removed => removed?,
            },
            Some(_) if matches!(kind, None | Some(Kind::Folder)) => folder.remove(name)?,
            _ => {}
        }
        let Some(new @ Version { source: Source::Layer(layer), .. }) = &change.new else {
            return Ok(());
        };
        let (from, _) = self.sides.layers[*layer].holder(&change.path)?;
        let (user, group) =
            owner.map(|(user, group)| (Uid::from_raw(user), Gid::from_raw(group))).unzip();
        match new.kind {
            Kind::File => {
                let source = from.read(name)?;
                let allowed = MODE_BITS
                    | change
                        .host
                        .filter(|it| it.kind == Kind::File)
                        .map_or(0, |it| it.mode & 0o002);
                return folder.put(name, 0o600, |file| {
                    copy_contents(&source, file)?;
                    fchown(&file, user, group)?;
                    fchmod(&file, Mode::from_raw_mode(new.mode & allowed))?;
                    if is_folder(change.host) { Ok(()) } else { is_as_compared() }
                });
            }
            Kind::Link => folder.put_link(name, &from.target(name)?)?,
            _ => drop(folder.make_folder(name, new.mode & MODE_BITS)?),
        }
        Ok(chownat(&folder, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// After [`Review::apply`] to a stack that stays mounted: makes what was written the base.
    /// Each path comes with whether it was removed.
    pub fn accept(&mut self, paths: &[(PathBuf, bool)]) -> Result<()> {
        let _lock = self.bases.lock().step("lock the review")?;
        for (path, removed) in paths {
            let mut base = Base::default();
            if !removed && let Ok((folder, name)) = self.sides.host.holder(path) {
                base.state = State::of(folder.meta(name).step_on("examine", path)?);
                base.copy =
                    base.state.and_then(|state| walk::keep(&self.bases, &folder, path, state));
            }
            self.bases.set(path, base).step("note what was applied")?;
        }
        self.bases.save().step("note what was applied")
    }

    /// Finished layers with only the `kept` of `all` changes. The stack must not be mounted.
    pub fn only(&self, all: &[Change], kept: &[&Change], pins: &mut Pins) -> Result<Vec<String>> {
        if kept.is_empty() {
            return Ok(Vec::new());
        }
        let paths: BTreeSet<_> = kept.iter().map(|change| &*change.path).collect();
        let dropped = all.iter().map(|change| &*change.path).filter(|path| !paths.contains(path));
        let above_dropped: BTreeSet<_> = dropped.flat_map(Path::ancestors).collect();
        let id = self.store.new_layer(pins)?;
        let top = self.store.files(&id)?;
        let (mut folders, mut covered) = (BTreeSet::new(), None);
        for change in kept {
            let path = &*change.path;
            if covered.is_some_and(|top| path.starts_with(top))
                || change.new.is_none() && above_dropped.contains(path)
            {
                continue;
            }
            let is_folder = change.new.as_ref().is_some_and(|new| new.kind == Kind::Folder);
            covered = (!is_folder).then_some(path);
            folders.extend(path.ancestors().skip(usize::from(!is_folder)));
            self.place(change, &top).step_on("keep", path)?;
        }
        for path in folders.iter().rev().filter(|path| path.file_name().is_some()) {
            let mut sides = self.sides.layers.iter().chain([&self.sides.host]);
            let model = sides.find_map(|side| side.descend(path).and_then(|it| it.own_meta()).ok());
            let finish =
                |it: crate::Meta| set_mode_and_time(top.descend(path)?, it.mode, it.modified);
            model.map(finish).transpose().step_on("keep", path)?;
        }
        let wanted = |path: &Path| paths.contains(path) && !above_dropped.contains(path);
        self.bases.carry_to(&self.store.layer(&id), wanted).step("keep the review")?;
        Ok(vec![id])
    }

    fn place(&self, change: &Change, top: &Dir) -> io::Result<()> {
        let (parent, name) =
            change.path.parent().zip(change.path.file_name()).ok_or(ErrorKind::InvalidInput)?;
        let folder = parent
            .iter()
            .try_fold(top.descend("".as_ref())?, |up, name| up.make_folder(name, 0o700))?;
        match &change.new {
            Some(Version { kind: Kind::Folder, .. }) => folder.make_folder(name, 0o700).map(drop),
            Some(Version { source: Source::Layer(layer), .. }) => {
                share(&self.sides.layers[*layer].descend(parent)?, name, &folder)
            }
            _ => folder.put_whiteout(name),
        }
    }
}
