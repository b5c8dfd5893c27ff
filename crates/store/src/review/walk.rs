//! Goes through the paths that a stack touches: takes their bases, and judges each.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::bases::{Base, Bases, State};
use super::{Change, Sides, Source, Version};
use crate::dir::{Dir, Kind, copy_contents};
use crate::error::{Result, Step};
use crate::merged::{Entry, Merged};
use crate::tree::check_depth;

/// A larger file's base is known only by its inode and times.
const MAX_COPY: u64 = 16 << 20;

pub(super) struct Walk<'a> {
    pub sides: &'a Sides,
    pub bases: &'a mut Bases,
    pub since: i64,
    /// `None` when only the bases are wanted.
    pub changes: Option<Vec<Change>>,
    /// The paths that have a base, and that the walk has not come to.
    pub unseen: BTreeSet<PathBuf>,
}

/// A folder on both sides.
#[derive(Clone, Copy)]
struct Place<'a> {
    path: &'a Path,
    host: Option<&'a Dir>,
    /// Whether the sandbox has replaced it, or a folder above, and so removed the host's entries.
    replaced: bool,
    /// Whether the host lacked it, or a folder above, when the sandbox made it.
    new: bool,
}

impl Walk<'_> {
    pub fn top(&mut self, mine: &Merged) -> Result<()> {
        let host = Some(&self.sides.host);
        self.folder(mine, Place { path: Path::new(""), host, replaced: false, new: false })?;
        // A killed apply may have removed these, with their folder. They are then gone from both
        // sides, and one that comes back as it was is a change.
        for path in std::mem::take(&mut self.unseen) {
            let is_gone = match self.sides.host.holder(&path).and_then(|(at, name)| at.meta(name)) {
                Ok(found) => found.is_none(),
                Err(error) => {
                    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
                }
            };
            if is_gone {
                self.bases.set(&path, Base::default()).step_on("compare", &path)?;
            }
        }
        Ok(())
    }

    fn folder(&mut self, mine: &Merged, place: Place<'_>) -> Result<()> {
        let entries =
            check_depth(place.path).and_then(|()| mine.entries()).step_on("compare", place.path)?;
        for entry in &entries {
            self.entry(mine, entry, place)?;
        }
        if let Some(host) = place.host.filter(|_| place.replaced && !place.new) {
            let kept = entries.iter().map(|entry| &*entry.name).collect();
            self.removed_from(host, place.path, &kept)?;
        }
        Ok(())
    }

    fn entry(&mut self, mine: &Merged, entry: &Entry<'_>, place: Place<'_>) -> Result<()> {
        let (name, path) = (&*entry.name, &place.path.join(&entry.name));
        self.unseen.remove(path);
        let is_settled = |base: &Base| base.copy.is_some() || base.state.is_none();
        if self.changes.is_none()
            && entry.kind != Kind::Folder
            && self.bases.get(path).is_some_and(is_settled)
        {
            return Ok(());
        }
        let look = |folder: &Dir| folder.meta(name).map(State::of).step_on("compare", path);
        let ours = look(entry.folder)?.map(|state| Version::of(state, Source::Layer(entry.layer)));
        let theirs = place.host.map(look).transpose()?.flatten();
        let host = place.host.filter(|_| theirs.is_some_and(|it| it.kind == Kind::Folder));
        let host = host.map(|host| host.folder(name)).transpose().step_on("compare", path)?;

        if ours.as_ref().is_none_or(|it| it.kind != Kind::Folder) {
            let is_new = place.new || self.bases.get(path).is_some_and(|it| it.state.is_none());
            let listed =
                host.filter(|_| !is_new).map(|it| self.removed_from(&it, path, &BTreeSet::new()));
            let has_more = listed.transpose()?.unwrap_or(false);
            return self.judge(place, name, ours, theirs, has_more).step_on("compare", path);
        }
        if host.is_none() {
            self.judge(place, name, ours, theirs, false).step_on("compare", path)?;
            if self.changes.is_none() {
                return Ok(());
            }
        }
        let inner = mine.folder(name).step_on("compare", path)?;
        let was_folder = |base: &Base| base.state.is_some_and(|it| it.kind == Kind::Folder);
        let new = self.bases.get(path).map_or(place.new, |base| !was_folder(base));
        let was_file = new && self.bases.get(path).is_some_and(|base| base.state.is_some());
        let before = self.changes.as_ref().map_or(0, Vec::len);
        self.folder(
            &inner,
            Place { path, host: host.as_ref(), replaced: place.replaced || inner.opaque, new },
        )?;
        // Both sides have made a file a folder, as after a killed apply. That is now the base.
        let agree = |changes: &Vec<Change>| changes[before..].iter().all(|it| !it.conflict);
        if was_file && host.is_some() && self.changes.as_ref().is_some_and(agree) {
            let base = Base { state: theirs, ..Base::default() };
            self.bases.set(path, base).step_on("compare", path)?;
        }
        Ok(())
    }

    /// Judges the entries of a host folder that the sandbox has removed. Returns whether the host
    /// has since put more in it.
    fn removed_from(&mut self, host: &Dir, path: &Path, kept: &BTreeSet<&OsStr>) -> Result<bool> {
        let listed = self.bases.get(path).is_some();
        if listed && self.changes.is_none() {
            return Ok(false);
        }
        let mut has_more = false;
        let entries = check_depth(path).and_then(|()| host.list()).step_on("compare", path)?;
        for (name, kind) in entries.iter().filter(|(name, _)| !kept.contains(&**name)) {
            let inner = &path.join(name);
            if self.bases.get(inner).map_or(listed, |base| base.state.is_none()) {
                has_more = true;
                continue;
            }
            if *kind == Kind::Folder {
                has_more |= self.removed_from(
                    &host.folder(name).step_on("compare", inner)?,
                    inner,
                    &BTreeSet::new(),
                )?;
            }
            let place = Place { path, host: Some(host), replaced: true, new: false };
            let theirs = host.meta(name).map(State::of);
            theirs
                .and_then(|theirs| self.judge(place, name, None, theirs, false))
                .step_on("compare", inner)?;
        }
        if !listed {
            let noted =
                host.own_meta().map(|it| Base { state: State::of(Some(it)), ..Base::default() });
            noted.and_then(|base| self.bases.set(path, base)).step_on("compare", path)?;
        }
        Ok(has_more)
    }

    fn judge(
        &mut self,
        place: Place<'_>,
        name: &OsStr,
        new: Option<Version>,
        host: Option<State>,
        has_more: bool,
    ) -> io::Result<()> {
        let path = place.path.join(name);
        self.unseen.remove(&path);
        let base = self.base(place, &path, host, new.is_some())?;
        let Some(changes) = &mut self.changes else { return Ok(()) };

        let same = |one: &Option<Version>, other: &Option<Version>| {
            self.sides.same(&path, one.as_ref(), other.as_ref())
        };
        let theirs = host.map(|state| Version::of(state, Source::Host));
        let is_folder = |state: Option<State>| state.is_some_and(|it| it.kind == Kind::Folder);
        let (old, host_is_base) = match (base.state, base.copy) {
            (Some(state), Some(copy)) => {
                let old = Some(Version::of(state, Source::Copy(copy)));
                (old.clone(), same(&old, &theirs)?)
            }
            (None, _) => (None, host.is_none()),
            (state, None) => (theirs.clone(), state == host || is_folder(state) && is_folder(host)),
        };
        if same(&new, &theirs)? {
            if host_is_base || is_folder(host) {
                return Ok(());
            }
            // Both sides have the same change, as after a killed apply. Later ones start from it.
            let copy = place.host.zip(host).and_then(|(at, it)| keep(self.bases, at, &path, it));
            return self.bases.set(&path, Base { state: host, late: false, copy });
        }
        if same(&new, &old)? {
            return Ok(());
        }
        // An apply that was killed may have removed the old kind, and not yet made the new one.
        let is_half_done = host.is_none()
            && is_folder(base.state) != new.as_ref().is_some_and(|it| it.kind == Kind::Folder);
        let conflict = !is_half_done && (base.late || !host_is_base || has_more && new.is_some());
        changes.push(Change { path, old, new, conflict, host });
        Ok(())
    }

    /// The base of a path, which is taken now if it has none. With `whole`, so are its contents.
    fn base(
        &mut self,
        place: Place<'_>,
        path: &Path,
        host: Option<State>,
        whole: bool,
    ) -> io::Result<Base> {
        let known = self.bases.get(path).cloned();
        if known.is_none() && (place.new || place.host.is_none()) {
            return Ok(Base::default());
        }
        let late = host.is_some_and(|it| it.changed > self.since);
        let mut base = known.clone().unwrap_or(Base { state: host, late, copy: None });
        let lacks_copy = whole && base.copy.is_none() && base.state == host;
        let copy = place
            .host
            .zip(host)
            .filter(|_| lacks_copy)
            .and_then(|(at, state)| keep(self.bases, at, path, state));
        if known.is_none() || copy.is_some() {
            base.copy = copy;
            self.bases.set(path, base.clone())?;
        }
        Ok(base)
    }
}

/// Copies a file or a link of the host's, unless that fails or it changes meanwhile.
pub(super) fn keep(bases: &Bases, folder: &Dir, path: &Path, state: State) -> Option<PathBuf> {
    let name = path.file_name().filter(|_| state.kind != Kind::Folder && state.len <= MAX_COPY)?;
    let copy = bases.keep(|file| {
        match state.kind {
            Kind::Link => file.write_all(folder.target(name)?.as_bytes())?,
            _ => copy_contents(&folder.read(name)?, file)?,
        }
        let unchanged = State::of(folder.meta(name)?) == Some(state);
        unchanged.then_some(()).ok_or_else(|| io::ErrorKind::Interrupted.into())
    });
    copy.ok()
}
