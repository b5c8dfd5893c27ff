//! Reads a stack of layers as an overlay would show it, and writes that as one layer.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use crate::dir::{Dir, Kind, copy_contents, set_mode_and_time};
use crate::error::{Result, Step};
use crate::layers::{Pins, Store};
use crate::review::Bases;
use crate::tree::check_depth;

/// One folder, in each of the layers that add to it.
pub(crate) struct Merged {
    /// From the top down, each with its layer's place in the stack.
    parts: Vec<(usize, Dir)>,
    /// Whether it hides what lies beneath the stack.
    pub opaque: bool,
}

/// The topmost entry of one name.
pub(crate) struct Entry<'a> {
    pub name: OsString,
    pub kind: Kind,
    pub layer: usize,
    pub folder: &'a Dir,
}

impl Merged {
    pub fn open(store: &Store, stack: &[String]) -> Result<Self> {
        let parts = stack.iter().map(|id| store.files(id)).collect::<Result<Vec<_>>>()?;
        Ok(Self { parts: parts.into_iter().enumerate().collect(), opaque: false })
    }

    /// Whiteouts are among them.
    pub fn entries(&self) -> io::Result<Vec<Entry<'_>>> {
        let mut topmost = BTreeMap::new();
        for (layer, folder) in &self.parts {
            for (name, kind) in folder.list()? {
                topmost.entry(name).or_insert((kind, *layer, folder));
            }
        }
        let entry = |(name, (kind, layer, folder))| Entry { name, kind, layer, folder };
        Ok(topmost.into_iter().map(entry).collect())
    }

    pub fn folder(&self, name: &OsStr) -> io::Result<Self> {
        let mut inner = Self { parts: Vec::new(), opaque: false };
        for (layer, part) in &self.parts {
            match part.meta(name)?.map(|found| found.kind) {
                None => continue,
                Some(Kind::Folder) => {
                    inner.opaque = inner.parts.push_mut((*layer, part.folder(name)?)).1.is_opaque();
                }
                Some(_) => inner.opaque = true,
            }
            if inner.opaque {
                break;
            }
        }
        Ok(inner)
    }
}

impl Store {
    /// A new layer that stands for all of `stack`. It shares their files, so it is never a top.
    pub(crate) fn merge(&self, stack: &[String], pins: &mut Pins) -> Result<String> {
        let id = self.new_layer(pins)?;
        link_all(&Merged::open(self, stack)?, &self.files(&id)?, Path::new(""))
            .step("merge layers")?;
        Bases::load(self, stack)?.carry_to(&self.layer(&id), |_| true).step("merge layers")?;
        Ok(id)
    }
}

fn link_all(from: &Merged, to: &Dir, path: &Path) -> io::Result<()> {
    check_depth(path)?;
    for Entry { name, kind, folder, .. } in from.entries()? {
        match (kind, folder.meta(&name)?) {
            (Kind::Folder, Some(meta)) => {
                let (inner, made) = (from.folder(&name)?, to.make_folder(&name, 0o700)?);
                link_all(&inner, &made, &path.join(&name))?;
                if inner.opaque {
                    made.set_opaque()?;
                }
                set_mode_and_time(&made, meta.mode, meta.modified)?;
            }
            (Kind::File | Kind::Link, _) => share(folder, &name, to)?,
            _ => to.put_whiteout(&name)?,
        }
    }
    Ok(())
}

/// Puts a finished layer's file or link in another, without a copy where that is possible.
pub(crate) fn share(from: &Dir, name: &OsStr, to: &Dir) -> io::Result<()> {
    to.put_same(name, from, name).or_else(|_| {
        let source = from.read(name)?;
        let mut file = to.create(name, 0o600)?;
        copy_contents(&source, &mut file)?;
        set_mode_and_time(&file, source.1.mode, source.1.modified)
    })
}
