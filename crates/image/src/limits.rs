//! How far an image may expand.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Result, refused};

pub(crate) const LAYERS: usize = 256;
/// Folders within folders.
pub(crate) const DEPTH: usize = 128;
/// A manifest, an index or a configuration.
pub(crate) const DOCUMENT_BYTES: u64 = 4 << 20;
/// The names in an image are held in memory, so they may be only this long on average.
const NAME_BYTES: u64 = 512;

/// What all the layers of one image may hold together.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of content, once unpacked.
    pub bytes: u64,
    /// Files, folders and links.
    pub files: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { bytes: 64 << 30, files: 1_000_000 }
    }
}

/// Counts against the limits, from any number of threads.
#[derive(Debug, Default)]
pub(crate) struct Budget {
    pub limits: Limits,
    bytes: AtomicU64,
    files: AtomicU64,
    names: AtomicU64,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    pub fn spend_bytes(&self, bytes: u64) -> Result<()> {
        let limit = self.limits.bytes;
        if exceeds(&self.bytes, bytes, limit) {
            return Err(refused!(
                "it expands past the limit of {limit} bytes; --max-size sets that"
            ));
        }
        Ok(())
    }

    /// One more file, whose name and link take `name_bytes`.
    pub fn spend_file(&self, name_bytes: usize) -> Result<()> {
        let limit = self.limits.files;
        if exceeds(&self.files, 1, limit)
            || exceeds(&self.names, name_bytes as u64, limit.saturating_mul(NAME_BYTES))
        {
            return Err(refused!(
                "it expands past the limit of {limit} files; --max-files sets that"
            ));
        }
        Ok(())
    }
}

fn exceeds(spent: &AtomicU64, more: u64, limit: u64) -> bool {
    let add = |spent: u64| spent.checked_add(more).filter(|sum| *sum <= limit);
    spent.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err()
}
