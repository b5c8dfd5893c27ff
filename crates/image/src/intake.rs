//! The one way into the store, which a pull, an import and a build share.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

use crate::disk::Scratch;
use crate::error::{Result, Step, refused};
use crate::limits::{Budget, Limits};
use crate::oci::Configuration;
use crate::reference::Version;
use crate::store::{CONFIG, IMAGES, LAYERS, NAMES, ROOT, SIZE, TMP};
use crate::tree::{Files, Tree};
use crate::{Digest, Image, Reference, Store, layer};

/// One image on its way in. Nothing is collected meanwhile.
#[derive(Debug)]
pub(crate) struct Intake {
    pub store: Store,
    pub budget: Budget,
    writing: File,
}

impl Intake {
    pub fn begin(store: &Store, limits: Limits) -> Result<Self> {
        // Old litter is no reason to turn an image away. `image prune` reports what will not go.
        _ = store.tidy();
        let writing = store.begin_writing()?;
        Ok(Self { store: store.clone(), budget: Budget::new(limits), writing })
    }

    pub fn scratch(&self) -> Result<Scratch> {
        Scratch::new(&self.store.path(TMP))
    }

    pub fn has_layer(&self, digest: &Digest) -> bool {
        self.store.path_of(LAYERS, digest).is_dir()
    }

    /// Stores a layer under the digest that it turns out to have, unless that is unexpected.
    pub fn add_layer(&self, archive: impl Read, expected: Option<&Digest>) -> Result<Digest> {
        let scratch = self.scratch()?;
        let digest = layer::unpack(archive, scratch.path(), &self.budget)?;
        expected.map_or(Ok(()), |expected| expected.expect(&digest))?;
        scratch.publish(&self.store.path_of(LAYERS, &digest)).map(|()| digest)
    }

    pub fn layers_of(&self, configuration: &Configuration) -> Vec<PathBuf> {
        configuration.rootfs.diff_ids.iter().map(|it| self.store.path_of(LAYERS, it)).collect()
    }

    /// Makes and names the image of a configuration whose layers are stored.
    pub fn finish(self, config: &[u8], name: &Reference, digest: Option<Digest>) -> Result<Image> {
        let id = Digest::of(config);
        let folder = self.store.path_of(IMAGES, &id);
        if !folder.is_dir() {
            let layers = self.layers_of(&crate::oci::parse("configuration", config)?);
            let (tree, scratch) = (Tree::of(&layers, self.budget.limits)?, self.scratch()?);
            let size = tree.write(&scratch.path().join(ROOT), Files::Shared)?;
            fs::write(scratch.path().join(CONFIG), config)
                .and_then(|()| fs::write(scratch.path().join(SIZE), format!("{size}\n")))
                .step_on("write to", scratch.path())?;
            scratch.publish(&folder)?;
        }
        let image = self.store.open(&id)?.ok_or_else(|| refused!("{id} has vanished"))?;
        self.store.write(NAMES, &name.to_string(), &id, digest)?;
        drop(self.writing);
        // The image is stored, whether or not the one that had its name can be removed.
        _ = self.store.collect();
        Ok(image)
    }
}

/// A name that an image made here may take. A digest in a name is a registry's word for its
/// content, so nothing else may claim one.
pub(crate) fn own_name(name: &Reference) -> Result<()> {
    match name.version {
        Version::Tag(_) => Ok(()),
        Version::Digest(_) => Err(refused!("name it with a tag, and not with a digest")),
    }
}
