//! The stored images, and the names and holds that keep them.
//!
//! | Path | Holds |
//! |---|---|
//! | `version` | The format's number |
//! | `layers/DIGEST` | One unpacked layer |
//! | `images/ID` | `config.json`, `size`, and `root`, a tree of hard links into the layers |
//! | `names/HASH`, `holds/HASH` | One [`Record`] each |
//! | `downloads/DIGEST` | A compressed layer, or its start |
//! | `tmp` | Unfinished work |
//!
//! Everything but a download appears and goes by one rename, so a kill leaves no half of anything.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::disk::{if_present, is_at, names_in, sync_parent};
use crate::error::{Result, Step, excerpt, refused};
use crate::oci::{self, Configuration, Settings};
use crate::reference::{Version, as_id};
use crate::{Digest, Reference};

const VERSION: &str = "1";
pub(crate) const LAYERS: &str = "layers";
pub(crate) const IMAGES: &str = "images";
pub(crate) const NAMES: &str = "names";
pub(crate) const HOLDS: &str = "holds";
pub(crate) const DOWNLOADS: &str = "downloads";
pub(crate) const TMP: &str = "tmp";
pub(crate) const CONFIG: &str = "config.json";
pub(crate) const SIZE: &str = "size";
pub(crate) const ROOT: &str = "root";

/// A folder of images.
#[derive(Clone, Debug)]
pub struct Store(PathBuf);

/// A stored image. Its files stay for as long as this lives, whatever happens to its names.
#[derive(Debug)]
pub struct Image {
    id: Digest,
    pub(crate) folder: PathBuf,
    pub(crate) configuration: Configuration,
    _pin: File,
}

/// A name or a hold.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    name: String,
    pub id: Digest,
    /// What the registry called the manifest or index.
    digest: Option<Digest>,
    added_unix: u64,
}

/// One line of [`Store::list`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Listed {
    /// An image that is only held has none.
    pub name: Option<String>,
    /// The digest of its configuration.
    pub id: Digest,
    /// The digest that pulls it, if it came from a registry.
    pub digest: Option<Digest>,
    /// The bytes in its files, which other images may share.
    pub size_bytes: u64,
    /// Its layers, from the bottom up.
    pub layers: Vec<Digest>,
    /// When it got this name.
    pub added_unix: u64,
    /// The owners that hold it.
    pub held_by: Vec<String>,
}

impl Image {
    /// The digest of its configuration, which fixes all that it holds.
    pub fn id(&self) -> &Digest {
        &self.id
    }

    /// How it asks to be run.
    pub fn settings(&self) -> &Settings {
        &self.configuration.config
    }

    /// Its files. Other images share them, so they must never be written to.
    pub fn root(&self) -> PathBuf {
        self.folder.join(ROOT)
    }
}

impl Store {
    /// The name of its folder among Bulkhead's state.
    pub const FOLDER: &str = "images";

    /// The store in `folder`, which the first image creates.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self(folder.into())
    }

    /// The stored image with this name, id or start of an id.
    pub fn find(&self, text: &str) -> Result<Option<Image>> {
        loop {
            let Some(id) = self.id_of(text)? else { return Ok(None) };
            let image = self.open(&id)?;
            // The name may have moved on, and its old image been collected, since we read it.
            if image.is_some() || self.id_of(text)? == Some(id) {
                return Ok(image);
            }
        }
    }

    /// Every name, and every image that is only held.
    pub fn list(&self) -> Result<Vec<Listed>> {
        self.exists()?;
        let (names, holds) = (self.records(NAMES)?, self.records(HOLDS)?);
        let mut lines: Vec<Listed> = Vec::new();
        for (record, named) in
            names.iter().map(|it| (it, true)).chain(holds.iter().map(|it| (it, false)))
        {
            let wanted = named || lines.iter().all(|line| line.id != record.id);
            let Some(image) = self.open(&record.id)?.filter(|_| wanted) else { continue };
            let size =
                fs::read_to_string(image.folder.join(SIZE)).step_on("read", &image.folder)?;
            let holders = holds.iter().filter(|hold| hold.id == record.id);
            lines.push(Listed {
                name: named.then(|| record.name.clone()),
                id: image.id,
                digest: record.digest.clone(),
                size_bytes: size.trim().parse().unwrap_or_default(),
                layers: image.configuration.rootfs.diff_ids,
                added_unix: record.added_unix,
                held_by: holders.map(|hold| hold.name.clone()).collect(),
            });
        }
        Ok(lines)
    }

    /// Removes a name, or all the names of an id, and then what nothing uses any more. Returns
    /// the image's id.
    pub fn remove(&self, text: &str) -> Result<Digest> {
        let missing = || refused!("no image is named `{}`; see `bulkhead image ls`", excerpt(text));
        let id = self.id_of(text)?.ok_or_else(missing)?;
        let exact = text.parse::<Reference>().ok().map(|name| name.to_string());
        let mut names = self.records(NAMES)?;
        names.retain(|record| record.id == id);
        if names.iter().any(|record| Some(&record.name) == exact.as_ref()) {
            names.retain(|record| Some(&record.name) == exact.as_ref());
        }
        names.iter().try_for_each(|record| self.erase(NAMES, &record.name))?;
        self.collect().map(|_| id)
    }

    /// Keeps `image` for `owner` until [`release`](Self::release), in place of any earlier one.
    pub fn hold(&self, owner: &str, image: &Image) -> Result<()> {
        let _writing = self.begin_writing()?;
        self.write(HOLDS, owner, &image.id, None)
    }

    /// Ends the hold of `owner`, if there is one.
    pub fn release(&self, owner: &str) -> Result<()> {
        if self.exists()? && self.record_path(HOLDS, owner).exists() {
            self.erase(HOLDS, owner)?;
            self.collect()?;
        }
        Ok(())
    }

    /// Whether the store has been made. One of another version is refused.
    pub(crate) fn exists(&self) -> Result<bool> {
        let path = self.path("version");
        match if_present(fs::read_to_string(&path)).step_on("read", &path)? {
            Some(version) if version.trim() != VERSION => Err(refused!(
                "the images in {} are of format `{}`, not {VERSION}; upgrade Bulkhead",
                self.0.display(),
                excerpt(version.trim())
            )),
            version => Ok(version.is_some()),
        }
    }

    /// Makes the store if need be. Nothing is collected until the returned lock is dropped.
    pub(crate) fn begin_writing(&self) -> Result<File> {
        let exists = self.exists()?;
        for folder in [LAYERS, IMAGES, NAMES, HOLDS, DOWNLOADS, TMP].map(|name| self.path(name)) {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
            made.step_on("create", &folder)?;
        }
        let lock = self.lock()?;
        lock.lock_shared().step_on("lock", &self.0)?;
        if !exists {
            self.replace(&self.path("version"), format!("{VERSION}\n").as_bytes())?;
        }
        Ok(lock)
    }

    pub(crate) fn lock(&self) -> Result<File> {
        File::open(&self.0).step_on("open", &self.0)
    }

    pub(crate) fn path(&self, part: &str) -> PathBuf {
        self.0.join(part)
    }

    pub(crate) fn path_of(&self, part: &str, digest: &Digest) -> PathBuf {
        self.0.join(part).join(digest.hex())
    }

    fn id_of(&self, text: &str) -> Result<Option<Digest>> {
        let (hex, name) = (as_id(text), text.parse::<Reference>());
        let name = if hex.is_some() { name.ok() } else { Some(name?) };
        if !self.exists()? {
            return Ok(None);
        }
        if let Some(name) = name {
            if let Some(record) = read(&self.record_path(NAMES, &name.to_string()))? {
                return Ok(Some(record.id));
            }
            if let Version::Digest(digest) = &name.version {
                let is_it = |record: &Record| {
                    record.digest.as_ref() == Some(digest)
                        && record
                            .name
                            .parse()
                            .is_ok_and(|it: Reference| it.at(digest.clone()) == name)
                };
                return Ok(self.records(NAMES)?.into_iter().find(is_it).map(|record| record.id));
            }
        }
        let Some(hex) = hex else { return Ok(None) };
        let mut ids = names_in(&self.path(IMAGES))?;
        ids.retain(|id| id.as_encoded_bytes().starts_with(hex.as_bytes()));
        match &ids[..] {
            [] => Ok(None),
            [id] => format!("sha256:{}", id.display()).parse().map(Some),
            _ => Err(refused!("several images have an id that starts with {hex}; give more of it")),
        }
    }

    pub(crate) fn open(&self, id: &Digest) -> Result<Option<Image>> {
        let folder = self.path_of(IMAGES, id);
        let pin = || {
            let Some(pin) = if_present(File::open(&folder))? else { return Ok(None) };
            pin.lock_shared()?;
            is_at(&pin, &folder).map(|stays| stays.then_some(pin))
        };
        let Some(pin) = pin().step_on("open", &folder)? else { return Ok(None) };
        let configuration = configuration_in(&folder)?;
        Ok(Some(Image { id: id.clone(), folder, configuration, _pin: pin }))
    }

    pub(crate) fn records(&self, part: &str) -> Result<Vec<Record>> {
        let folder = self.path(part);
        let files = names_in(&folder)?.into_iter().map(|name| read(&folder.join(name)));
        let mut records = files.filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
        records.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(records)
    }

    pub(crate) fn write(
        &self,
        part: &str,
        name: &str,
        id: &Digest,
        digest: Option<Digest>,
    ) -> Result<()> {
        let added_unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let record = Record { name: name.into(), id: id.clone(), digest, added_unix };
        let text = serde_json::to_vec(&record).step("describe an image")?;
        self.replace(&self.record_path(part, name), &text)
    }

    fn erase(&self, part: &str, name: &str) -> Result<()> {
        let path = self.record_path(part, name);
        if_present(fs::remove_file(&path)).and_then(|_| sync_parent(&path)).step_on("remove", &path)
    }

    fn record_path(&self, part: &str, name: &str) -> PathBuf {
        self.path_of(part, &Digest::of(name.as_bytes()))
    }

    fn replace(&self, path: &Path, contents: &[u8]) -> Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(self.path(TMP))?;
            file.write_all(contents)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            sync_parent(path)
        };
        write().step_on("write", path)
    }
}

pub(crate) fn configuration_in(image: &Path) -> Result<Configuration> {
    let path = image.join(CONFIG);
    let bytes = fs::read(&path).step_on("read", &path)?;
    oci::parse("content", &bytes).map_err(|error| error.within(path.display()))
}

fn read(path: &Path) -> Result<Option<Record>> {
    let bytes = if_present(fs::read(path)).step_on("read", path)?;
    let record = bytes.map(|bytes| oci::parse("content", &bytes)).transpose();
    record.map_err(|error| error.within(path.display()))
}
