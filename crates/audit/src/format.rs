//! The lines of a log, version 1.
//!
//! The first line is the head. It has a fixed length and is rewritten after each record, so a log
//! that was cut differs from one whose writer was killed. Each further line is a record:
//!
//! `{"v":1,"seq":1,"time":"…","kind":"…",…,"hash":"…","mac":"…"}`
//!
//! `hash` is the SHA-256 of the previous hash and of the line before `,"hash"`. The chain starts
//! at the SHA-256 of the file's name. `mac` shows where a chain was recomputed without the key.

use data_encoding::HEXLOWER;
use ring::digest::{Context, SHA256};
use serde::Deserialize;

pub const VERSION: u32 = 1;
pub const HEAD_BYTES: usize = 320;
/// Far above any record, of which a plan is the longest.
pub const MAX_LINE_BYTES: u64 = 16 << 20;
pub const MAC_BYTES: usize = 8;
const TAIL_BYTES: usize = r#","hash":"","mac":""}"#.len() + 64 + 2 * MAC_BYTES + 1;

pub type Hash = [u8; 32];

pub fn chain(previous: &[u8], body: &[u8]) -> Hash {
    let mut context = Context::new(&SHA256);
    context.update(previous);
    context.update(body);
    context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}

pub fn origin(file_name: &str) -> Hash {
    chain(&[], file_name.as_bytes())
}

/// What ends a record's line.
pub fn tail(hash: &Hash, mac: &[u8]) -> String {
    format!(",\"hash\":\"{}\",\"mac\":\"{}\"}}\n", HEXLOWER.encode(hash), HEXLOWER.encode(mac))
}

/// A whole line's body and tail.
pub fn split(line: &[u8]) -> Option<(&[u8], &[u8])> {
    line.split_at_checked(line.len().checked_sub(TAIL_BYTES)?)
}

/// The number that a line claims.
pub fn number(line: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct Numbered {
        seq: u64,
    }
    serde_json::from_slice::<Numbered>(line).ok().map(|record| record.seq)
}

/// How far a log goes.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Head {
    pub records: u64,
    /// The last record's.
    pub hash: String,
    pub closed: bool,
    /// Over [`Head::statement`]: an Ed25519 signature once it is closed, and until then an HMAC,
    /// which is cheap enough for each record.
    pub seal: String,
}

impl Head {
    pub fn statement(&self, file_name: &str) -> String {
        let Self { records, hash, closed, .. } = self;
        format!("bulkhead-audit {VERSION} {file_name} {records} {hash} {closed}")
    }

    pub fn line(&self) -> String {
        let Self { records, hash, closed, seal } = self;
        let text = format!(
            r#"{{"v":{VERSION},"kind":"head","records":{records},"hash":"{hash}","closed":{closed},"seal":"{seal}"}}"#
        );
        let padding = " ".repeat((HEAD_BYTES - 1).saturating_sub(text.len()));
        [&text, &padding, "\n"].concat()
    }

    /// Takes only the exact bytes that [`Head::line`] writes.
    pub fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice::<Self>(line).ok().filter(|head| head.line().as_bytes() == line)
    }
}
