//! Content addresses.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use data_encoding::HEXLOWER;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, excerpt, refused};

/// A SHA-256 digest. It is always 64 hexadecimal digits, and so is safe as a file's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(String);

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(HEXLOWER.encode(ring::digest::digest(&SHA256, bytes).as_ref()))
    }

    /// Its digits.
    pub fn hex(&self) -> &str {
        &self.0
    }

    /// The first twelve.
    pub fn short(&self) -> &str {
        &self.0[..12]
    }

    /// Refuses content whose digest is `found` and not this.
    pub(crate) fn expect(&self, found: &Self) -> Result<()> {
        if self == found {
            return Ok(());
        }
        Err(refused!("it is damaged or forged: its digest is {found}, and should be {self}"))
    }
}

pub(crate) fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let hex = text.strip_prefix("sha256:").filter(|hex| hex.len() == 64 && is_hex(hex));
        hex.map(|hex| Self(hex.into())).ok_or_else(|| {
            refused!("`{}` is not a digest: `sha256:` and 64 hexadecimal digits", excerpt(text))
        })
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "sha256:{}", self.0)
    }
}

/// Hashes what is read through it.
pub(crate) struct Hashing<R>(R, Context);

impl<R: Read> Hashing<R> {
    pub fn new(source: R) -> Self {
        Self(source, Context::new(&SHA256))
    }

    /// Reads the rest, and gives the digest of it all.
    pub fn finish(mut self) -> io::Result<Digest> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(Digest(HEXLOWER.encode(self.1.finish().as_ref())))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.update(&buffer[..*count]))
    }
}
