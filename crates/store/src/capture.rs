//! Snapshots a top layer that stays mounted, by copying what has changed since the last copy.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::dir::{Dir, Kind, Meta, copy_contents, set_mode_and_time};
use crate::error::{Result, Step};
use crate::layers::{Pins, Stacks, Store};
use crate::review::Bases;
use crate::tree::check_depth;

/// In a top layer: what its last copy held. It only saves work, so another format is ignored.
const LAST_COPY: &str = "last-copy.1";

#[derive(Default, Serialize, Deserialize)]
struct LastCopy {
    /// The layers beneath the top when it was made, and those that then stood for all.
    below: Vec<String>,
    layers: Vec<String>,
    seen: Listing,
}

type Listing = BTreeMap<OsString, Seen>;

#[derive(Serialize, Deserialize)]
struct Seen {
    /// An inode's number and birth, which tell it from a later one with that number.
    inode: (u64, Option<i64>),
    /// `None` if a further change within the clock's tick could leave it as it is.
    changed: Option<i64>,
    inner: Listing,
}

impl Store {
    /// Finished layers with the same files as `stack`, whose sandbox must be paused.
    pub fn capture(&self, stack: &[String], pins: &mut Pins) -> Result<Vec<String>> {
        let Some((top, below)) = stack.split_first() else { return Ok(Vec::new()) };
        if self.is_empty(top)? {
            return Ok(below.into());
        }
        let note = self.layer(top).join(LAST_COPY);
        let last = fs::read(&note).ok().and_then(|it| postcard::from_bytes::<LastCopy>(&it).ok());
        let is_usable = |last: &LastCopy| {
            let stacks = Stacks { own: last.layers.clone(), ..Stacks::default() };
            last.below == below && self.pin(&stacks, pins).is_ok()
        };
        let fresh = || LastCopy { below: below.into(), layers: below.into(), seen: Listing::new() };
        let mut last = last.filter(is_usable).unwrap_or_else(fresh);

        let (from, id) = (self.files(top)?, self.new_layer(pins)?);
        // Once a mapped page has been written out, the next store to it changes the file's time.
        rustix::fs::syncfs(&from).step("flush the sandbox's files")?;
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let (to, now) = (self.files(&id)?, now.tv_sec * 1_000_000_000 + now.tv_nsec);
        let mut copier = Copier { top: &to, now, linked: HashMap::new() };
        let copied = copier.folder(&from, Path::new(""), &last.seen, &mut Target::top(&to));
        last.seen = copied.step("copy the sandbox's files")?;
        Bases::load(self, &stack[..1])?
            .carry_to(&self.layer(&id), |_| true)
            .step("copy a review")?;

        last.layers = self.lowered([vec![id], last.layers].concat(), pins)?;
        let spare = note.with_extension("new");
        let noted = postcard::to_allocvec(&last).map_err(io::Error::other);
        _ = noted
            .and_then(|bytes| fs::write(&spare, bytes))
            .and_then(|()| fs::rename(&spare, note));
        Ok(last.layers)
    }
}

/// A folder of the copy, which is made only once something goes into it.
struct Target<'a> {
    top: &'a Dir,
    path: PathBuf,
    made: Option<Dir>,
}

impl<'a> Target<'a> {
    fn top(top: &'a Dir) -> Self {
        Self { top, path: PathBuf::new(), made: None }
    }

    fn open(&mut self) -> io::Result<&Dir> {
        let made = match self.made.take() {
            Some(made) => made,
            None => self
                .path
                .iter()
                .try_fold(self.top.descend("".as_ref())?, |up, name| up.make_folder(name, 0o700))?,
        };
        Ok(self.made.insert(made))
    }
}

struct Copier<'a> {
    top: &'a Dir,
    now: i64,
    /// Where each file with several names was first copied to.
    linked: HashMap<u64, PathBuf>,
}

impl Copier<'_> {
    fn folder(
        &mut self,
        from: &Dir,
        path: &Path,
        before: &Listing,
        to: &mut Target<'_>,
    ) -> io::Result<Listing> {
        check_depth(path)?;
        let mut now = Listing::new();
        for (name, _) in from.list()? {
            let Some(meta) = from.meta(&name)? else { continue };
            let changed = Some(meta.changed).filter(|time| *time < self.now);
            let mut seen =
                Seen { inode: (meta.identity.1, meta.born), changed, inner: Listing::new() };
            let earlier = before.get(&name);
            let known = earlier.filter(|it| {
                it.inode == seen.inode && (meta.born.is_some() || it.changed == changed)
            });
            let is_same = known.is_some_and(|it| it.changed.is_some() && it.changed == changed);
            if meta.kind == Kind::Folder {
                let (inner, path) = (from.folder(&name)?, path.join(&name));
                let mut target = Target { top: to.top, path: path.clone(), made: None };
                let none = Listing::new();
                seen.inner =
                    self.folder(&inner, &path, known.map_or(&none, |it| &it.inner), &mut target)?;
                if target.made.is_some() || !is_same {
                    // A folder that has taken another's place shows none of the old one's files.
                    if known.is_none() && (earlier.is_some() || inner.is_opaque()) {
                        target.open()?.set_opaque()?;
                    }
                    set_mode_and_time(target.open()?, meta.mode, meta.modified)?;
                    to.open()?;
                }
            } else if !is_same {
                self.entry(from, &name, &meta, path, to.open()?)?;
            }
            now.insert(name, seen);
        }
        for name in before.keys().filter(|name| !now.contains_key(*name)) {
            to.open()?.put_whiteout(name)?;
        }
        Ok(now)
    }

    fn entry(
        &mut self,
        from: &Dir,
        name: &OsStr,
        meta: &Meta,
        path: &Path,
        to: &Dir,
    ) -> io::Result<()> {
        match (meta.kind, self.linked.get(&meta.identity.1)) {
            (Kind::File, Some(first)) => {
                self.top.holder(first).and_then(|(folder, first)| to.put_same(name, &folder, first))
            }
            (Kind::File, None) => {
                self.linked.extend((meta.links > 1).then(|| (meta.identity.1, path.join(name))));
                let mut file = to.create(name, 0o600)?;
                copy_contents(&from.read(name)?, &mut file)?;
                set_mode_and_time(&file, meta.mode, meta.modified)
            }
            (Kind::Link, _) => to.put_link(name, &from.target(name)?),
            // A socket or a FIFO is not kept, but still hides what was there.
            _ => to.put_whiteout(name),
        }
    }
}
