//! Judges the head of one request.

use bulkhead_plan::event::Reason;
use bulkhead_plan::host::Host;
use httparse::{EMPTY_HEADER, Header, Status};

use super::body::{Ambiguous, Body, is_structural, only};
use crate::limits;

/// A request that names the host that was dialled, and can be read in only one way.
#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    /// How many bytes the head took as it arrived.
    pub length: usize,
    /// The head to send on. It is written anew, so the server sees just what was judged.
    pub head: Vec<u8>,
    pub body: Body,
    /// Whether the method is `HEAD`, whose response has no body.
    pub is_head: bool,
    pub wants_websocket: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    /// The other host that the request named.
    pub claimed: Option<Host>,
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self { reason, claimed: None }
    }
}

impl From<Ambiguous> for Refusal {
    fn from(_: Ambiguous) -> Self {
        Reason::BadRequest.into()
    }
}

/// Judges the head at the start of `bytes`. `None` means that it is not complete yet.
pub fn parse(bytes: &[u8], dialled: &Host) -> Result<Option<Request>, Refusal> {
    let mut headers = [EMPTY_HEADER; limits::HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let length = match request.parse(&bytes[..bytes.len().min(limits::HEAD_BYTES)]) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if bytes.len() < limits::HEAD_BYTES => return Ok(None),
        _ => return Err(Ambiguous.into()),
    };
    let (Some(method), Some(target), Some(minor)) = (request.method, request.path, request.version)
    else {
        return Err(Ambiguous.into());
    };
    let headers = &*request.headers;
    if method.eq_ignore_ascii_case("CONNECT") {
        return Err(Reason::Tunnel.into());
    }
    // Servers differ on whether `head` gets a body, and the responses would be miscounted.
    let is_head = method.eq_ignore_ascii_case("HEAD");
    if is_head && method != "HEAD" {
        return Err(Ambiguous.into());
    }
    check_authority(only(headers, "host")?.ok_or(Reason::NoName)?, dialled)?;
    check_target(method, target, dialled)?;
    let body = Body::declared(headers, minor)?.unwrap_or(Body::DONE);
    // A proxy in front of the server removes the headers that `Connection` lists.
    if tokens(headers, "connection").any(is_structural) {
        return Err(Ambiguous.into());
    }

    // Any other protocol, such as h2c, could name other hosts unseen. Without the header, the
    // server answers in HTTP/1.1, which every client that offers an upgrade accepts.
    let mut upgrades = tokens(headers, "upgrade");
    let wants_websocket = upgrades.next().is_some_and(|to| to.eq_ignore_ascii_case(b"websocket"))
        && upgrades.next().is_none()
        && body == Body::DONE;
    let version: &[u8] = if minor == 1 { b" HTTP/1.1\r\n" } else { b" HTTP/1.0\r\n" };
    let mut parts = vec![method.as_bytes(), b" ", target.as_bytes(), version];
    for header in headers {
        if wants_websocket || !header.name.eq_ignore_ascii_case("upgrade") {
            parts.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"]);
        }
    }
    parts.push(b"\r\n");
    Ok(Some(Request { length, head: parts.concat(), body, is_head, wants_websocket }))
}

/// A server prefers the host in an absolute target to the `Host` header.
fn check_target(method: &str, target: &str, dialled: &Host) -> Result<(), Refusal> {
    if target.starts_with('/') || (method, target) == ("OPTIONS", "*") {
        return Ok(());
    }
    match target.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => {
            check_authority(rest.split(['/', '?']).next().unwrap_or(rest).as_bytes(), dialled)
        }
        _ => Err(Ambiguous.into()),
    }
}

fn check_authority(authority: &[u8], dialled: &Host) -> Result<(), Refusal> {
    // The server would not normalise Unicode as we do.
    let text = str::from_utf8(authority).ok().filter(|text| text.is_ascii()).ok_or(Ambiguous)?;
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (text, "80"),
    };
    match host.parse::<Host>() {
        Ok(host) if host != *dialled => {
            Err(Refusal { reason: Reason::OtherName, claimed: Some(host) })
        }
        Ok(_) if port == "80" => Ok(()),
        _ => Err(Ambiguous.into()),
    }
}

/// The items of a comma-separated header, over all its lines.
pub fn tokens<'a>(headers: &'a [Header<'a>], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let lines = headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
    lines.flat_map(|header| header.value.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}
