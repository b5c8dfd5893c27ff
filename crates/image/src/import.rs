//! Takes an image from an OCI layout, from `docker save`, or from an archive of a root filesystem.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, openat2, statat};
use serde::Deserialize;
use tar::EntryType;

use crate::compression::{Compression, decompress};
use crate::digest::Hashing;
use crate::error::{Result, Step, excerpt, refused};
use crate::intake::{Intake, own_name};
use crate::layer::{HEADER_BYTES, Rationed, parts};
use crate::limits::Budget;
use crate::oci::{self, Configuration, Descriptor, Document};
use crate::store::TMP;
use crate::{Digest, Image, Limits, Reference, Store};

const DOCKER: &str = "manifest.json";
const OCI: &str = "index.json";
const OCI_NAMES: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

/// One image in `docker save`'s list.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

/// A configuration, and each layer's file with its digest, if that is given.
type Contents = (Vec<u8>, Vec<(String, Option<Digest>)>);

impl Store {
    /// Stores the image in a folder, an archive or a stream as `name`. Of several images, it
    /// takes the one that the source calls `choice`, or else `name`.
    pub fn import(
        &self,
        source: File,
        name: &Reference,
        choice: Option<&str>,
        limits: Limits,
    ) -> Result<Image> {
        own_name(name)?;
        let intake = Intake::begin(self, limits)?;
        let source = Source::new(source, &intake)?;
        let (config, layers) = if source.has(OCI) && source.has("oci-layout") {
            source.oci_layout(name, choice)?
        } else if source.has(DOCKER) {
            source.docker_save(name, choice)?
        } else if let Source::Archive(archive, _) = &source {
            let layer = intake.add_layer(from(archive, 0).step("read it")?, None)?;
            return intake.finish(&Configuration::bare(&layer), name, None);
        } else {
            return Err(refused!("the folder has no {OCI} with oci-layout, and no {DOCKER}"));
        };
        let plain = Configuration::check(&config, layers.len())?.rootfs.diff_ids;
        for ((path, packed), plain) in layers.iter().zip(&plain) {
            let add = || {
                if let Some(packed) = packed {
                    packed.expect(&Hashing::new(source.open(path)?).finish().step("read it")?)?;
                }
                intake.add_layer(source.open(path)?, Some(plain))
            };
            if !intake.has_layer(plain) {
                add().map_err(|error| error.within(format_args!("layer {}", excerpt(path))))?;
            }
        }
        intake.finish(&config, name, None)
    }
}

enum Source {
    Folder(File),
    /// A plain archive, and where each of its files starts and how long it is.
    Archive(File, BTreeMap<Vec<u8>, (u64, u64)>),
}

impl Source {
    fn new(mut file: File, intake: &Intake) -> Result<Self> {
        let kind = file.metadata().step("read it")?.file_type();
        if kind.is_dir() {
            return Ok(Self::Folder(file));
        }
        let (compression, head) = Compression::sniff(&file).step("read it")?;
        if !kind.is_file() || compression != Compression::None {
            // The list of layers comes last in these archives, so they must be read twice.
            let (tmp, most) = (intake.store.path(TMP), intake.budget.limits.bytes);
            let mut copy = tempfile::tempfile_in(&tmp).step_on("write to", &tmp)?;
            let plain = decompress(head.chain(file)).step("read it")?;
            let size = io::copy(&mut plain.take(most.saturating_add(1)), &mut copy);
            Budget::new(intake.budget.limits).spend_bytes(size.step("unpack the archive")?)?;
            file = copy;
        }
        let members = index(&file, intake.budget.limits)?;
        Ok(Self::Archive(file, members))
    }

    fn has(&self, name: &str) -> bool {
        match self {
            Self::Archive(_, members) => members.contains_key(name.as_bytes()),
            Self::Folder(folder) => statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).is_ok(),
        }
    }

    fn open(&self, path: &str) -> Result<Box<dyn Read + '_>> {
        let open = || -> io::Result<Box<dyn Read>> {
            match self {
                Self::Archive(file, members) => {
                    let found = members.get(&key(b"", path.as_bytes()));
                    let (start, size) = found.ok_or(io::ErrorKind::NotFound)?;
                    Ok(Box::new(from(file, *start)?.take(*size)))
                }
                Self::Folder(folder) => {
                    let flags =
                        OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                    let within = ResolveFlags::BENEATH;
                    let file = File::from(openat2(folder, path, flags, Mode::empty(), within)?);
                    match file.metadata()?.is_file() {
                        true => Ok(Box::new(file)),
                        false => Err(io::Error::other("it is not a regular file")),
                    }
                }
            }
        };
        open().step(format_args!("open {} within it", excerpt(path)))
    }

    fn document(&self, path: &str) -> Result<Vec<u8>> {
        oci::read(&excerpt(path), self.open(path)?)
    }

    fn oci_layout(&self, name: &Reference, choice: Option<&str>) -> Result<Contents> {
        let path = |blob: &Descriptor| format!("blobs/sha256/{}", blob.digest.hex());
        let fetch = |blob: &Descriptor| {
            let bytes = self.document(&path(blob))?;
            blob.digest.expect(&Digest::of(&bytes)).map(|()| bytes)
        };
        let mut index: Document = oci::parse(OCI, &self.document(OCI)?)?;
        let names = |image: &Descriptor| {
            OCI_NAMES.iter().filter_map(|key| image.annotations.get(*key).cloned()).collect()
        };
        index.manifests = Some(select(index.manifests.unwrap_or_default(), names, name, choice)?);
        let (config, layers) = index.descend(fetch)?;
        Ok((fetch(&config)?, layers.into_iter().map(|it| (path(&it), Some(it.digest))).collect()))
    }

    fn docker_save(&self, name: &Reference, choice: Option<&str>) -> Result<Contents> {
        let all: Vec<Saved> = oci::parse(DOCKER, &self.document(DOCKER)?)?;
        let names = |image: &Saved| image.repo_tags.clone().unwrap_or_default();
        let Ok([image]) = <[_; 1]>::try_from(select(all, names, name, choice)?) else {
            return Err(refused!("it holds several images with no name; save one alone"));
        };
        let config = self.document(&image.config)?;
        // Docker names a configuration after its digest.
        let stem = Path::new(&image.config).file_stem().unwrap_or_default();
        if let Ok(digest) = format!("sha256:{}", stem.display()).parse::<Digest>() {
            digest.expect(&Digest::of(&config))?;
        }
        Ok((config, image.layers.into_iter().map(|path| (path, None)).collect()))
    }
}

/// The entries for the image that is meant. Several remain if they differ only in platform.
fn select<T>(
    mut all: Vec<T>,
    names: impl Fn(&T) -> Vec<String>,
    name: &Reference,
    choice: Option<&str>,
) -> Result<Vec<T>> {
    let first = all.first().map(&names).ok_or_else(|| refused!("it holds no image"))?;
    if choice.is_none() && all.iter().all(|image| names(image) == first) {
        return Ok(all);
    }
    let offered: Vec<_> = all.iter().flat_map(&names).take(16).map(excerpt).collect();
    let own = name.to_string();
    let wanted = choice.or(own.rsplit(':').next()).unwrap_or_default();
    let full = choice.map_or(Some(name.clone()), |choice| choice.parse().ok());
    let by_name =
        |image: &T| full.is_some() && names(image).iter().any(|it| it.parse().ok() == full);
    match all.iter().any(by_name) {
        true => all.retain(by_name),
        false => all.retain(|image| names(image).iter().any(|it| it == wanted)),
    }
    if all.is_empty() {
        return Err(refused!("choose one of its images with --select: {}", offered.join(", ")));
    }
    Ok(all)
}

fn from(mut file: &File, start: u64) -> io::Result<&File> {
    file.seek(SeekFrom::Start(start)).map(|_| file)
}

/// Older versions of Docker save a repeated layer as a link to the first.
fn index(file: &File, limits: Limits) -> Result<BTreeMap<Vec<u8>, (u64, u64)>> {
    const STEP: &str = "read it as a tar archive";
    let allowance = Cell::new(HEADER_BYTES);
    let mut archive = tar::Archive::new(Rationed(from(file, 0).step(STEP)?, &allowance));
    let (mut members, mut links, budget) = (BTreeMap::new(), Vec::new(), Budget::new(limits));
    for member in archive.entries_with_seek().step(STEP)? {
        let member = member.step(STEP)?;
        allowance.set(HEADER_BYTES);
        let (path, target) = (member.path_bytes(), member.link_name_bytes().unwrap_or_default());
        budget.spend_file(path.len() + target.len())?;
        budget.spend_bytes(member.size())?;
        let own = key(b"", &path);
        match member.header().entry_type() {
            EntryType::Symlink => links.push((own, key(&[&path, &b"/.."[..]].concat(), &target))),
            EntryType::Link => links.push((own, key(b"", &target))),
            _ => _ = members.insert(own, (member.raw_file_position(), member.size())),
        }
    }
    if members.is_empty() {
        return Err(refused!("it is empty"));
    }
    for (link, target) in links {
        members.extend(members.get(&target).map(|place| (link, *place)));
    }
    Ok(members)
}

/// One spelling for `path`, as seen from the folder `base`.
fn key(base: &[u8], path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for part in parts(base).chain(parts(path)) {
        match part {
            b".." => _ = names.pop(),
            name => names.push(name),
        }
    }
    names.join(&b'/')
}
