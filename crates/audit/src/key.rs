//! The key that seals a store's logs.

use std::fmt;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::str::FromStr;

use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};
use ring::hmac;
use ring::rand::{SystemRandom, generate};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::format::{Hash, MAC_BYTES};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    seed: String,
}

pub struct Key {
    signer: Ed25519KeyPair,
    tagger: hmac::Key,
}

impl Key {
    pub fn load(path: &Path) -> io::Result<Self> {
        let damaged = |what| {
            let advice = "restore it, or move it away to start with a new one";
            io::Error::other(format!("the key {} is {what}; {advice}", path.display()))
        };
        let stored: Stored =
            serde_json::from_slice(&fs::read(path)?).map_err(|_| damaged("damaged"))?;
        if stored.version != VERSION {
            return Err(damaged("of a newer Bulkhead"));
        }
        let seed = HEXLOWER.decode(stored.seed.as_bytes()).map_err(|_| damaged("damaged"))?;
        let signer = Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|_| damaged("damaged"))?;
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &seed), b"bulkhead-audit mac");
        Ok(Self { signer, tagger: hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref()) })
    }

    /// Makes the key's file. Of several that try at once, one wins.
    pub fn create(path: &Path) -> io::Result<()> {
        let seed =
            generate::<[u8; 32]>(&SystemRandom::new()).map_err(|_| ErrorKind::Unsupported)?;
        let stored = Stored { version: VERSION, seed: HEXLOWER.encode(&seed.expose()) };
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        draft.write_all(&serde_json::to_vec(&stored)?)?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(path) {
            Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
            _ => Ok(()),
        }
    }

    pub fn mac(&self, hash: &Hash) -> Vec<u8> {
        hmac::sign(&self.tagger, hash).as_ref()[..MAC_BYTES].to_vec()
    }

    pub fn seal(&self, statement: &str, closed: bool) -> String {
        match closed {
            true => HEXLOWER.encode(self.signer.sign(statement.as_bytes()).as_ref()),
            false => HEXLOWER.encode(hmac::sign(&self.tagger, statement.as_bytes()).as_ref()),
        }
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.signer.public_key().as_ref().into())
    }
}

/// The Ed25519 key that checks a closed log anywhere. It is written as 64 hex digits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey(Vec<u8>);

impl PublicKey {
    pub(crate) fn accepts(&self, statement: &str, seal: &str) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, &self.0);
        HEXLOWER
            .decode(seal.as_bytes())
            .is_ok_and(|it| key.verify(statement.as_bytes(), &it).is_ok())
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&HEXLOWER.encode(&self.0))
    }
}

impl FromStr for PublicKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes =
            HEXLOWER_PERMISSIVE.decode(text.trim().as_bytes()).ok().filter(|it| it.len() == 32);
        bytes.map(Self).ok_or("expected the 64 hex digits that `bulkhead audit key` prints")
    }
}
