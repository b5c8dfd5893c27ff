//! A writable copy of an image, and the layer that its changes become.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, Seek};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use crate::disk::{Scratch, names_in};
use crate::error::{Result, Step, refused};
use crate::intake::{Intake, own_name};
use crate::layer::WHITEOUT;
use crate::limits::{self, Budget};
use crate::oci::{self, Configuration};
use crate::store::{CONFIG, ROOT};
use crate::tree::{Files, Tree};
use crate::{Digest, Image, Limits, Reference, Store};

/// An image in the making. Dropping it discards the changes.
#[derive(Debug)]
pub struct Draft {
    scratch: Scratch,
    intake: Intake,
    name: Reference,
    base_config: Vec<u8>,
    base_layers: usize,
    before: Seen,
}

/// What a build changes in an image's settings.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Amendments {
    /// Variables to add or replace.
    pub env: BTreeMap<String, String>,
    /// The working directory.
    pub workdir: Option<String>,
}

/// A file as it was before the build.
#[derive(Debug, Default)]
struct Seen {
    stamp: Stamp,
    children: BTreeMap<OsString, Seen>,
}

/// The time of the last change is in it, which no program can set.
type Stamp = (u64, i64, i64, u64);

fn stamp(found: &Metadata) -> Stamp {
    (found.ino(), found.ctime(), found.ctime_nsec(), found.len())
}

impl Store {
    /// Copies `base`, to be changed and then saved as `name`.
    pub fn draft(&self, base: &Image, name: &Reference, limits: Limits) -> Result<Draft> {
        own_name(name)?;
        let intake = Intake::begin(self, limits)?;
        let base_config = fs::read(base.folder.join(CONFIG)).step_on("read", &base.folder)?;
        let (scratch, layers) = (intake.scratch()?, intake.layers_of(&base.configuration));
        Tree::of(&layers, limits)?.write(&scratch.path().join(ROOT), Files::Copied)?;
        let (name, base_layers, before) = (name.clone(), layers.len(), Seen::default());
        Ok(Draft { scratch, intake, name, base_config, base_layers, before })
    }
}

impl Draft {
    /// Its files.
    pub fn root(&self) -> PathBuf {
        self.scratch.path().join(ROOT)
    }

    /// Notes how its files are now. Only later changes are saved.
    pub fn mark(&mut self) -> Result<()> {
        self.before = survey(&self.root())?;
        // A filesystem's clock moves in ticks. A change must not share one with the copy.
        let probe = self.scratch.path().join("clock");
        let now = || {
            fs::write(&probe, "now").and_then(|()| fs::metadata(&probe)).step_on("write", &probe)
        };
        let marked = stamp(&now()?);
        while stamp(&now()?) == marked {
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Saves the changes as a layer, but for those at or beneath the relative paths in `left_out`.
    /// Nothing may be writing to the files any more.
    pub fn commit(self, amendments: &Amendments, left_out: &[&str]) -> Result<Image> {
        let root = self.root();
        let budget = Budget::new(self.intake.budget.limits);
        let mut comparison = Comparison { root: &root, left_out, budget, changes: Vec::new() };
        comparison.compare(Path::new(""), Some(&self.before))?;
        let archive = tempfile::tempfile_in(self.scratch.path())
            .and_then(|file| pack(&root, &comparison.changes, file))
            .step("pack the changes")?;
        let Self { scratch, intake, name, base_config, base_layers, .. } = self;
        drop(scratch);
        let config = amend(&base_config, &intake.add_layer(archive, None)?, amendments)?;
        Configuration::check(&config, base_layers + 1)?;
        intake.finish(&config, &name, None)
    }
}

fn survey(path: &Path) -> Result<Seen> {
    let found = fs::symlink_metadata(path).step_on("read", path)?;
    let names = if found.is_dir() { names_in(path)? } else { Vec::new() };
    let children = names.into_iter().map(|name| survey(&path.join(&name)).map(|seen| (name, seen)));
    Ok(Seen { stamp: stamp(&found), children: children.collect::<Result<_>>()? })
}

struct Comparison<'a> {
    root: &'a Path,
    left_out: &'a [&'a str],
    budget: Budget,
    /// Relative paths, parents first. A whiteout has no metadata.
    changes: Vec<(PathBuf, Option<Metadata>)>,
}

impl Comparison<'_> {
    fn compare(&mut self, path: &Path, before: Option<&Seen>) -> Result<()> {
        let full = self.root.join(path);
        let found = fs::symlink_metadata(&full).step_on("read", &full)?;
        let changed = before.is_none_or(|before| before.stamp != stamp(&found));
        let is_saved = found.is_dir() || changed && (found.is_file() || found.is_symlink());
        if !is_saved || self.left_out.iter().any(|left| path == Path::new(left)) {
            return Ok(());
        }
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        if name.starts_with(WHITEOUT) || path.components().count() > limits::DEPTH {
            return Err(refused!("a layer cannot hold the path /{}", path.display()));
        }
        if changed {
            self.budget.spend_file(path.as_os_str().len())?;
            self.budget.spend_bytes(if found.is_file() { found.len() } else { 0 })?;
        }
        let needed = if found.is_dir() { 0o700 } else { 0o400 };
        if !found.is_symlink() && found.mode() & needed != needed {
            let opened = Permissions::from_mode(found.mode() & 0o777 | needed);
            fs::set_permissions(&full, opened).step_on("open", &full)?;
        }
        let (place, is_folder) = (self.changes.len(), found.is_dir());
        self.changes.push((path.into(), Some(found)));
        if !is_folder {
            return Ok(());
        }
        let names = names_in(&full)?;
        for old in before.iter().flat_map(|before| before.children.keys()) {
            if names.binary_search(old).is_err() {
                let whiteout = [OsStr::new(".wh."), old].join(OsStr::new(""));
                self.changes.push((path.join(whiteout), None));
            }
        }
        for name in names {
            self.compare(&path.join(&name), before.and_then(|before| before.children.get(&name)))?;
        }
        if !changed && self.changes.len() == place + 1 {
            self.changes.pop();
        }
        Ok(())
    }
}

fn pack(root: &Path, changes: &[(PathBuf, Option<Metadata>)], file: File) -> io::Result<File> {
    let mut archive = Builder::new(BufWriter::new(file));
    let mut first_names = HashMap::new();
    for (path, found) in changes.iter().filter(|(path, _)| !path.as_os_str().is_empty()) {
        let mut header = Header::new_gnu();
        header.set_size(0);
        let Some(found) = found else {
            archive.append_data(&mut header, path, io::empty())?;
            continue;
        };
        header.set_mode(found.mode() & 0o1777);
        header.set_mtime(found.mtime().try_into().unwrap_or_default());
        if found.is_dir() {
            header.set_entry_type(EntryType::Directory);
            archive.append_data(&mut header, path, io::empty())?;
        } else if found.is_symlink() {
            header.set_entry_type(EntryType::Symlink);
            archive.append_link(&mut header, path, fs::read_link(root.join(path))?)?;
        } else if let Some(first) = first_names.get(&found.ino()) {
            header.set_entry_type(EntryType::Link);
            archive.append_link(&mut header, path, first)?;
        } else {
            first_names.insert(found.ino(), path);
            header.set_size(found.len());
            archive.append_data(&mut header, path, File::open(root.join(path))?)?;
        }
    }
    let mut file = archive.into_inner()?.into_inner()?;
    file.rewind().map(|()| file)
}

fn amend(base: &[u8], layer: &Digest, amendments: &Amendments) -> Result<Vec<u8>> {
    let Configuration { config, rootfs, .. } = oci::parse("configuration", base)?;
    let mut all: serde_json::Map<String, Value> = oci::parse("configuration", base)?;
    let mut settings = all.remove("config").filter(Value::is_object).unwrap_or_default();
    let mut env = config.env;
    env.retain(|old| {
        old.split_once('=').is_none_or(|(name, _)| !amendments.env.contains_key(name))
    });
    env.extend(amendments.env.iter().map(|(name, value)| format!("{name}={value}")));
    settings["Env"] = json!(env);
    settings["WorkingDir"] = json!(amendments.workdir.as_ref().unwrap_or(&config.working_dir));
    // The commands are not recorded, since one may hold a password.
    let mut history = all.get("history").and_then(Value::as_array).cloned().unwrap_or_default();
    history.push(json!({"created_by": "bulkhead image build"}));
    let layers = [rootfs.diff_ids, vec![layer.clone()]].concat();
    all.insert("config".into(), settings);
    all.insert("history".into(), history.into());
    all.insert("rootfs".into(), json!({"type": "layers", "diff_ids": layers}));
    Ok(Value::Object(all).to_string().into())
}
