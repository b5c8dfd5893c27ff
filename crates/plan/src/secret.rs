//! Where a secret comes from and where it may go. No value is ever part of a plan.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::host::HostRule;

/// A secret that the sandbox uses through a handle.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Secret {
    /// The variable that holds the handle inside.
    pub name: String,
    /// The only destinations that get the value. Without a port, 80 and 443.
    pub hosts: Vec<HostRule>,
    /// Where the value comes from.
    pub source: Source,
    /// Whether the sandbox starts without the variable when there is no value.
    pub optional: bool,
    /// Headers that may carry it besides the usual ones, in lower case.
    pub headers: Vec<String>,
    /// Query parameters that may carry it.
    pub query: Vec<String>,
    /// What the handle starts with. Without one, a well-known prefix of the value is kept.
    pub prefix: Option<String>,
    /// Whether a database login needs verified TLS. HTTP always does.
    pub database_tls: bool,
    /// How much the handle may be used.
    pub budget: Budget,
}

impl Secret {
    /// The longest name.
    pub const NAME_BYTES: usize = 128;

    /// An event's place for a handle in a request's body.
    pub const IN_BODY: &str = "body";

    /// A secret from the vault, else from the caller's variable of that name, bound to no host.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        Self {
            source: Source::Vault(name.clone()),
            name,
            hosts: Vec::new(),
            optional: false,
            headers: Vec::new(),
            query: Vec::new(),
            prefix: None,
            database_tls: true,
            budget: Budget::default(),
        }
    }

    /// Whether `name` can name a secret: letters, digits and `_`, with no digit first.
    pub fn is_name(name: &str) -> bool {
        name.len() <= Self::NAME_BYTES
            && name.starts_with(|first: char| !first.is_ascii_digit())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    }
}

/// Where a secret's value comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Source {
    /// The vault's entry of this name, else the caller's variable of this name.
    Vault(String),
    /// This variable of the caller's.
    Env(String),
    /// A file on the host.
    File(PathBuf),
    /// What a program on the host prints.
    Command {
        /// The program and its arguments.
        words: Vec<String>,
        /// How long its answer is used. Without this it runs once.
        refresh: Option<Duration>,
    },
}

/// Limits on the use of a handle. A database login counts as one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Budget {
    /// Requests over the sandbox's life.
    pub requests: Option<u64>,
    /// Requests in any window of this length.
    pub rate: Option<(u32, Duration)>,
    /// How long after the sandbox's start the handle works.
    pub expires: Option<Duration>,
}
