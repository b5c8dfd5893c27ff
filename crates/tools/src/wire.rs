//! The conversation with an interpreter, one line of JSON for each message. A worker, a nested
//! sandbox's helper and a named context's keeper all speak it.

use std::io::{self, BufRead, ErrorKind, Read, Write};

use bulkhead_plan::report::Report;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::code::{About, Cell, Outcome, Output};

/// Room for the most files that a message may carry, in base64.
pub const MAX_LINE: u64 = 64 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered by any number of [`Reply::Output`], and then [`Reply::Done`] or [`Reply::Failed`].
    Run(Cell),
    Interrupt,
    /// Answered by [`Reply::Closed`].
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The first word of a helper or a keeper.
    Ready(About),
    Output(Output),
    Done(Box<Outcome>),
    Failed(String),
    Closed(Option<Report>),
}

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// A closed stream is an `UnexpectedEof`.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    from.take(MAX_LINE).read_until(b'\n', &mut line)?;
    match line.last() {
        Some(b'\n') => Ok(serde_json::from_slice(&line)?),
        _ if line.len() as u64 == MAX_LINE => Err(ErrorKind::FileTooLarge.into()),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

/// Bytes as base64.
pub mod bytes {
    use base64::Engine;
    use base64::prelude::BASE64_STANDARD;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(from)?).map_err(de::Error::custom)
    }
}
