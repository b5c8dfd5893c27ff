//! The parts of OCI's and Docker's documents that are acted on.

use std::collections::BTreeMap;
use std::io::Read;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::error::{Result, Step, excerpt, refused};
use crate::{Digest, limits};

/// This machine's, by Go's name for it.
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
/// Indexes within indexes.
const NESTING: usize = 4;

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_empty")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == ARCHITECTURE
    }

    fn name(&self) -> String {
        excerpt(format!("{}/{}", self.os, self.architecture))
    }
}

/// An index or a manifest. They are told apart by their fields, since a media type is optional.
#[derive(Debug, Deserialize)]
pub(crate) struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    #[serde(default, deserialize_with = "or_empty")]
    layers: Vec<Descriptor>,
}

impl Document {
    /// Follows indexes to this machine's image, and returns its configuration and its layers.
    pub fn descend(
        mut self,
        fetch: impl Fn(&Descriptor) -> Result<Vec<u8>>,
    ) -> Result<(Descriptor, Vec<Descriptor>)> {
        for _ in 0..=NESTING {
            match (self.manifests, self.config) {
                (None, Some(config)) => return Ok((config, self.layers)),
                (Some(choices), None) => self = parse("manifest", &fetch(choose(&choices)?)?)?,
                _ => return Err(refused!("its manifest is neither OCI's nor Docker's version 2")),
            }
        }
        Err(refused!("its indexes nest more than {NESTING} deep"))
    }
}

/// The plainest variant comes first: any processor of this kind can run it.
fn choose(choices: &[Descriptor]) -> Result<&Descriptor> {
    let platforms = || choices.iter().filter_map(|it| Some((it.platform.as_ref()?, it)));
    let ours = platforms().filter(|(it, _)| it.is_ours()).min_by_key(|(it, _)| &it.variant);
    let unmarked = || choices.iter().find(|it| it.platform.is_none());
    ours.map(|(_, choice)| choice).or_else(unmarked).ok_or_else(|| {
        let offered: Vec<_> = platforms().take(16).map(|(it, _)| it.name()).collect();
        refused!("it has no image for linux/{ARCHITECTURE}, only for [{}]", offered.join(", "))
    })
}

/// An image's configuration. Its digest is the image's id.
#[derive(Debug, Deserialize)]
pub(crate) struct Configuration {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub config: Settings,
    pub rootfs: Rootfs,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Rootfs {
    /// The digests of the layers once they are decompressed, from the bottom up.
    #[serde(default, deserialize_with = "or_empty")]
    pub diff_ids: Vec<Digest>,
}

impl Configuration {
    /// Reads one that must be for this machine, and for an image of so many layers.
    pub fn check(bytes: &[u8], layers: usize) -> Result<Self> {
        let own: Self = parse("configuration", bytes)?;
        let (os, architecture) = (own.os.clone(), own.architecture.clone());
        let platform = Platform { os, architecture, ..Platform::default() };
        if !platform.is_ours() {
            return Err(refused!(
                "it is for {}, and this is linux/{ARCHITECTURE}",
                platform.name()
            ));
        }
        if layers > limits::LAYERS {
            return Err(refused!("it has more than {} layers", limits::LAYERS));
        }
        if own.rootfs.diff_ids.len() != layers {
            return Err(refused!("its manifest and its configuration list different layers"));
        }
        Ok(own)
    }

    /// One for a lone filesystem.
    pub fn bare(layer: &Digest) -> Vec<u8> {
        let rootfs = serde_json::json!({"type": "layers", "diff_ids": [layer]});
        let all =
            serde_json::json!({"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs});
        all.to_string().into()
    }
}

/// How an image asks to be run. Its `USER` is not among these: a sandbox has one user.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Settings {
    /// Its variables, as `NAME=VALUE`.
    #[serde(deserialize_with = "or_empty")]
    pub env: Vec<String>,
    /// The words that come before any command.
    #[serde(deserialize_with = "or_empty")]
    pub entrypoint: Vec<String>,
    /// The command, if none is given.
    #[serde(deserialize_with = "or_empty")]
    pub cmd: Vec<String>,
    /// Its working directory, or nothing.
    #[serde(deserialize_with = "or_empty")]
    pub working_dir: String,
}

/// Go writes an empty list as `null`.
fn or_empty<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

pub(crate) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|cause| refused!("its {what} is malformed: {}", excerpt(cause.to_string())))
}

/// Reads a document, up to their limit.
pub(crate) fn read(what: &str, source: impl Read) -> Result<Vec<u8>> {
    let (limit, mut bytes) = (limits::DOCUMENT_BYTES, Vec::new());
    source.take(limit + 1).read_to_end(&mut bytes).step(format_args!("read its {what}"))?;
    if bytes.len() as u64 > limit {
        return Err(refused!("its {what} is larger than {} MiB", limit >> 20));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_index_yields_the_plainest_image_for_this_machine() {
        let entry = |size: u64, os: &str, architecture: &str, variant: &str| {
            let platform = json!({"os": os, "architecture": architecture, "variant": variant});
            let all = json!({"digest": Digest::of(b""), "size": size, "platform": platform});
            serde_json::from_value::<Descriptor>(all).unwrap()
        };
        let all = [
            entry(0, "unknown", "unknown", ""),
            entry(1, "windows", ARCHITECTURE, ""),
            entry(2, "linux", ARCHITECTURE, "v9"),
            entry(3, "linux", ARCHITECTURE, ""),
        ];
        assert_eq!(choose(&all).unwrap().size, 3);
        assert!(choose(&all[..2]).unwrap_err().to_string().contains("windows/"));
    }
}
