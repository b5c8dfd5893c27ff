//! One function for each parser that a sandbox or a client can reach. Each takes any bytes, and
//! panics if the parser does, or if it breaks a promise. `docs/fuzzing.md` has the method.

mod archives;
mod borrowed;
mod clients;
mod files;
mod gateway;
mod inspected;
mod messages;
mod policy;
mod text;

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use borrowed::error;
use bulkhead_plan::text::Printable;

/// Returns `Some` if the parser accepted the input.
pub type Target = fn(&[u8]) -> Option<()>;

/// Each by the name of its folder in `inputs`.
pub const TARGETS: &[(&str, Target)] = &[
    ("browser", clients::browser),
    ("connect", clients::connect),
    ("cookies", text::cookies),
    ("desktop", clients::desktop),
    ("dns", gateway::dns),
    ("door", clients::door),
    ("editor", files::editor),
    ("flags", policy::flags),
    ("git-index", files::git_index),
    ("git-settings", files::git_settings),
    ("guest", messages::guest),
    ("hello", gateway::hello),
    ("hosts", text::hosts),
    ("http", gateway::http),
    ("image", archives::image),
    ("init", messages::init),
    ("inspected-http1", inspected::http1),
    ("inspected-http2", inspected::http2),
    ("keeper", messages::keeper),
    ("packets", messages::packets),
    ("paths", files::paths),
    ("policy", policy::file),
    ("port-pass", clients::port_pass),
    ("postgres", inspected::postgres),
    ("redis", inspected::redis),
    ("request-paths", gateway::request_paths),
    ("snapshot", archives::snapshot),
    ("wishes", policy::wishes),
    ("words", text::words),
];

/// Stands between the parts of an input that has several.
const BETWEEN: &[u8] = b"\n~~\n";

fn find(bytes: &[u8], part: impl AsRef<[u8]>) -> Option<usize> {
    bytes.windows(part.as_ref().len()).position(|window| window == part.as_ref())
}

fn holds(bytes: &[u8], part: impl AsRef<[u8]>) -> bool {
    find(bytes, part).is_some()
}

fn split<'a>(mut bytes: &'a [u8], at: &[u8]) -> Vec<&'a [u8]> {
    let mut parts = Vec::new();
    while let Some(end) = find(bytes, at) {
        parts.push(&bytes[..end]);
        bytes = &bytes[end + at.len()..];
    }
    parts.push(bytes);
    parts
}

fn parts(input: &[u8]) -> Vec<&[u8]> {
    split(input, BETWEEN)
}

fn texts(input: &[u8]) -> Option<Vec<&str>> {
    parts(input).into_iter().map(|part| str::from_utf8(part).ok()).collect()
}

fn replace(bytes: &[u8], old: impl AsRef<[u8]>, new: impl AsRef<[u8]>) -> Vec<u8> {
    split(bytes, old.as_ref()).join(new.as_ref())
}

/// A size of piece that changes with the input.
fn step(input: &[u8]) -> usize {
    1 + input.len() % 13
}

/// A socket on which `bytes` have arrived and no more will, and its other end.
fn arrived(bytes: &[u8]) -> (UnixStream, UnixStream) {
    let (mut sender, receiver) = UnixStream::pair().unwrap();
    sender.write_all(bytes).and_then(|()| sender.shutdown(Shutdown::Write)).unwrap();
    (receiver, sender)
}

/// The outcome's value. An error must be safe to print, whatever it quotes.
#[track_caller]
fn accepted<T>(outcome: Result<T, impl ToString>) -> Option<T> {
    outcome.map_err(|error| error.to_string().split('\n').for_each(assert_printable)).ok()
}

#[track_caller]
fn assert_printable(line: &str) {
    assert_eq!(Printable(line).to_string(), line, "this would drive a terminal");
}
