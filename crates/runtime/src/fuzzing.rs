//! Ways into the private parsers, for `fuzz/`. None of this is API.

use std::io;
use std::os::unix::net::UnixStream;

use crate::git::config;
use crate::kept::Peer;
use crate::kept::protocol::Request;

/// The keys and values in one of git's settings files.
pub fn git_settings(text: &str) -> Vec<(String, String)> {
    config::parse(text).into_iter().map(|it| (it.key, it.value)).collect()
}

/// One of them, as it is written for a sandbox.
pub fn git_setting(key: &str, value: &str) -> String {
    config::write(key, value)
}

/// The request that a keeper reads from `socket`, as JSON.
pub fn keeper_request(socket: UnixStream) -> io::Result<String> {
    Ok(serde_json::to_string(&Peer::new(socket).receive::<Request>()?.0)?)
}
