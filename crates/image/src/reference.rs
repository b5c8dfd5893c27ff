//! The names of images, with Docker's defaults.

use std::fmt;
use std::str::FromStr;

use bulkhead_plan::host::Host;

use crate::Digest;
use crate::digest::is_hex;
use crate::error::{Error, Result, excerpt, refused};

pub(crate) const HUB: &str = "docker.io";
const HUB_API: &str = "registry-1.docker.io";
const OFFICIAL: &str = "library/";

/// `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`. It is displayed without the parts that are implied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub(crate) registry: String,
    pub(crate) repository: String,
    pub(crate) version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    /// The host and port that serve its registry's API.
    pub fn authority(&self) -> &str {
        if self.registry == HUB { HUB_API } else { &self.registry }
    }

    /// Whether `text` has the form of an image's id, or of its start. Such a text is never pulled.
    pub fn is_id(text: &str) -> bool {
        as_id(text).is_some()
    }

    /// The same repository at a digest.
    pub(crate) fn at(&self, digest: Digest) -> Self {
        Self { version: Version::Digest(digest), ..self.clone() }
    }
}

/// One name for Docker Hub's several.
pub(crate) fn registry_name(authority: &str) -> String {
    match &*authority.to_ascii_lowercase() {
        "index.docker.io" | HUB_API => HUB.into(),
        other => other.into(),
    }
}

/// The digits of an image's id, or of its start, if `text` has that form.
pub(crate) fn as_id(text: &str) -> Option<&str> {
    let hex = text.strip_prefix("sha256:").unwrap_or(text);
    ((12..=64).contains(&hex.len()) && is_hex(hex)).then_some(hex)
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self> {
        let bad = |why: &str| refused!("`{}` is not an image's name: {why}", excerpt(written));
        let text = written.trim();
        let text = text.strip_prefix("docker://").unwrap_or(text);
        if text.contains("://") {
            return Err(bad("leave out the scheme, as in ghcr.io/owner/image:tag"));
        }
        if as_id(text).is_some_and(|hex| hex.len() == 64 || hex != text) {
            return Err(bad("it is an id"));
        }
        let (text, digest) = match text.split_once('@') {
            Some((text, digest)) => (text, Some(digest.parse()?)),
            None => (text, None),
        };
        let (registry, text) = match text.split_once('/') {
            Some((first, rest)) if first == "localhost" || first.contains(['.', ':']) => {
                (registry_name(first), rest)
            }
            _ => (HUB.into(), text),
        };
        if !is_authority(&registry) {
            return Err(bad("its registry is not HOST or HOST:PORT"));
        }
        let (path, tag) = text.split_once(':').unwrap_or((text, "latest"));
        if path.len() > 255 || !path.split('/').all(is_component) {
            return Err(bad(
                "a repository is lowercase words and digits, joined by `.`, `_`, `-` or `/`",
            ));
        }
        let in_tag = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if !(1..=128).contains(&tag.len())
            || tag.starts_with(['.', '-'])
            || !tag.bytes().all(in_tag)
        {
            return Err(bad("a tag is up to 128 letters, digits, `.`, `_` and `-`"));
        }
        let prefix = if registry == HUB && !path.contains('/') { OFFICIAL } else { "" };
        let version = digest.map_or_else(|| Version::Tag(tag.into()), Version::Digest);
        Ok(Self { registry, repository: format!("{prefix}{path}"), version })
    }
}

fn is_authority(text: &str) -> bool {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (text, "443"),
    };
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:[]".contains(&byte))
        && (host.starts_with('[') || !host.contains(':'))
        && host.parse::<Host>().is_ok()
        && port.parse::<u16>().is_ok_and(|port| port > 0)
}

fn is_component(text: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let joins = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|it| it == b'-');
    text.starts_with(is_letter) && text.ends_with(is_letter) && text.split(is_letter).all(joins)
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let official = self.repository.strip_prefix(OFFICIAL).filter(|rest| !rest.contains('/'));
        let owner = self.repository.split('/').next().unwrap_or_default();
        match official {
            Some(name) if self.registry == HUB => out.write_str(name)?,
            // Unless the first word would be read back as a registry.
            _ if self.registry == HUB && !owner.contains('.') && owner != "localhost" => {
                out.write_str(&self.repository)?;
            }
            _ => write!(out, "{}/{}", self.registry, self.repository)?,
        }
        match &self.version {
            Version::Tag(tag) => write!(out, ":{tag}"),
            Version::Digest(digest) => write!(out, "@{digest}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn names_get_dockers_defaults() {
        for (written, authority, repository, shown) in [
            ("python:3.12-slim", HUB_API, "library/python", "python:3.12-slim"),
            ("debian", HUB_API, "library/debian", "debian:latest"),
            (" index.docker.io/library/debian\r\n", HUB_API, "library/debian", "debian:latest"),
            ("docker://nvidia/cuda:12", HUB_API, "nvidia/cuda", "nvidia/cuda:12"),
            ("GHCR.io/a/b__c/d--e:V1", "ghcr.io", "a/b__c/d--e", "ghcr.io/a/b__c/d--e:V1"),
            ("localhost/a", "localhost", "a", "localhost/a:latest"),
            ("[::1]:5000/a:b", "[::1]:5000", "a", "[::1]:5000/a:b"),
            ("localhost:5000", HUB_API, "library/localhost", "localhost:5000"),
        ] {
            let name: Reference = written.parse().unwrap();
            assert_eq!((name.authority(), &*name.repository), (authority, repository));
            assert_eq!(name.to_string(), shown);
        }
        let digest = Digest::of(b"");
        let pinned: Reference = format!("a:1@{digest}").parse().unwrap();
        assert_eq!(pinned.to_string(), format!("a@{digest}"));
    }

    #[test]
    fn malformed_names_are_refused() {
        let id = Digest::of(b"").to_string();
        let names = ["", "Python", "a/../b", "a:", "a:b:c", "a@md5:1", "h.io:x/a", "u@h.io/a"];
        for name in names.into_iter().chain(["https://h.io/a", "a b", "a//b", "a?x", &id]) {
            assert!(name.parse::<Reference>().is_err(), "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_name_reads_back_as_itself(
            text in r"((docker\.io|library|localhost|a\.b|c:1|d)/){0,3}e(:f)?"
        ) {
            if let Ok(name) = text.parse::<Reference>() {
                prop_assert_eq!(name.to_string().parse::<Reference>().unwrap(), name);
            }
        }
    }
}
