//! Resolves policies for a made-up caller.

use bulkhead_plan::Plan;
use bulkhead_policy::{Caller, Error, Flags, PolicyFile, Resolved};

/// `file` is `/p/bulkhead.toml`, the caller is in `/p/sub`, and `flags` are `name=value` words.
pub fn resolve(file: impl AsRef<[u8]>, flags: &str) -> Result<Resolved, Error> {
    let file = PolicyFile::parse("bulkhead.toml", file.as_ref())?;
    let file = file.of_project("/p").stored_at("/p/bulkhead.toml");
    let mut given = Flags::default();
    for (name, value) in flags.split_whitespace().map(|flag| flag.split_once('=').unwrap()) {
        given.push(name, value)?;
    }
    let variable = |name: &str| match name {
        "HOME" => Some("/home/u".into()),
        "SSH_AUTH_SOCK" => Some("/run/a:b/agent".into()),
        "TOKEN" => Some("made-up-value".into()),
        _ => None,
    };
    bulkhead_policy::resolve(Some(&file), &given, &Caller::new("/p/sub", &variable))
}

#[track_caller]
pub fn plan(file: impl AsRef<[u8]>, flags: &str) -> Plan {
    resolve(file, flags).unwrap_or_else(|error| panic!("{error}")).plan
}
