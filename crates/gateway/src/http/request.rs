//! Judges the head of one request.

use bulkhead_plan::event::Reason;
use bulkhead_plan::host::Host;
use httparse::{EMPTY_HEADER, Header, Status};

use super::Origin;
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
    pub method: String,
    pub target: String,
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
pub fn parse(bytes: &[u8], dialled: &Origin) -> Result<Option<Request>, Refusal> {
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
    if method.eq_ignore_ascii_case("HEAD") && method != "HEAD" {
        return Err(Ambiguous.into());
    }
    dialled.check(only(headers, "host")?.ok_or(Reason::NoName)?)?;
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
    let (head, method, target) = (parts.concat(), method.to_owned(), target.to_owned());
    Ok(Some(Request { length, head, body, method, target, wants_websocket }))
}

/// A server prefers the host in an absolute target to the `Host` header.
fn check_target(method: &str, target: &str, dialled: &Origin) -> Result<(), Refusal> {
    if target.starts_with('/') || (method, target) == ("OPTIONS", "*") {
        return Ok(());
    }
    match target.split_once("://") {
        Some((scheme, rest))
            if scheme.eq_ignore_ascii_case(if dialled.tls { "https" } else { "http" }) =>
        {
            dialled.check(rest.split(['/', '?']).next().unwrap_or(rest).as_bytes())
        }
        _ => Err(Ambiguous.into()),
    }
}

/// The items of a comma-separated header, over all its lines.
pub fn tokens<'a>(headers: &'a [Header<'a>], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let lines = headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
    lines.flat_map(|header| header.value.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

#[cfg(test)]
mod tests {
    use bulkhead_plan::event::Reason::{BadRequest, NoName, OtherName, Tunnel};
    use proptest::prelude::*;

    use super::*;

    /// Judges a head whose lines are separated by `|`, on a connection to `a.test`.
    fn judge(head: &str) -> Result<Request, Reason> {
        let bytes = format!("{head}||").replace('|', "\r\n");
        let origin = Origin { host: "a.test".parse().unwrap(), port: 80, tls: false };
        let parsed = parse(bytes.as_bytes(), &origin);
        parsed.map(Option::unwrap).map_err(|refusal| refusal.reason)
    }

    #[test]
    fn the_request_line_and_host_must_name_the_dialled_host() {
        for (head, expected) in [
            ("GET / HTTP/1.1|Host: a.test", Ok(())),
            ("GET / HTTP/1.0|hOST:A.TEST.:80 ", Ok(())),
            ("GET http://a.test/x HTTP/1.1|Host: a.test", Ok(())),
            ("OPTIONS * HTTP/1.1|Host: a.test", Ok(())),
            ("GET / HTTP/1.1|Host: b.test", Err(OtherName)),
            ("GET / HTTP/1.1|Host: a.test.b.test", Err(OtherName)),
            ("GET / HTTP/1.1|Host: [::1]", Err(OtherName)),
            ("GET http://b.test/ HTTP/1.1|Host: a.test", Err(OtherName)),
            ("GET http://a.test/ HTTP/1.1|Host: b.test", Err(OtherName)),
            ("GET http://a.test:80@b.test/ HTTP/1.1|Host: a.test", Err(BadRequest)),
            ("GET http://b.test#@a.test/ HTTP/1.1|Host: a.test", Err(BadRequest)),
            ("GET https://a.test/ HTTP/1.1|Host: a.test", Err(BadRequest)),
            ("GET @b.test/ HTTP/1.1|Host: a.test", Err(BadRequest)),
            ("GET / HTTP/1.1|Host: a.test:8080", Err(BadRequest)),
            ("GET / HTTP/1.1|Host: \u{ff41}.test", Err(BadRequest)),
            ("GET / HTTP/1.1|Host: a.test|Host: b.test", Err(BadRequest)),
            ("GET / HTTP/1.1|Host: a.test| b.test", Err(BadRequest)),
            ("GET / HTTP/1.1|Host : b.test|Host: a.test", Err(BadRequest)),
            ("GET / HTTP/1.1|X: \rHost: b.test|Host: a.test", Err(BadRequest)),
            ("head / HTTP/1.1|Host: a.test", Err(BadRequest)),
            ("GET / HTTP/1.0", Err(NoName)),
            ("CONNECT a.test:80 HTTP/1.1|Host: a.test", Err(Tunnel)),
            ("PRI * HTTP/2.0||SM", Err(BadRequest)),
        ] {
            assert_eq!(judge(head).map(drop), expected, "{head}");
        }
    }

    #[test]
    fn a_body_has_one_framing_or_is_refused() {
        for (version, headers, expected) in [
            (1, "Accept: */*", Ok(Body::DONE)),
            (1, "Content-Length: 12", Ok(Body::Sized(12))),
            (1, "Transfer-Encoding: Chunked", Ok(Body::ChunkSize)),
            (0, "Transfer-Encoding: chunked", Err(BadRequest)),
            (1, "Transfer-Encoding: chunked|Content-Length: 1", Err(BadRequest)),
            (1, "Transfer-Encoding: chunked, identity", Err(BadRequest)),
            (1, "Transfer-Encoding: chunked|Transfer-Encoding: chunked", Err(BadRequest)),
            (1, "Content-Length: 1|Content-Length: 1", Err(BadRequest)),
            (1, "Content-Length: +1", Err(BadRequest)),
            (1, "Content-Length: 1, 1", Err(BadRequest)),
            (1, "Content-Length:", Err(BadRequest)),
            (1, "Content-Length: 18446744073709551617", Err(BadRequest)),
            (1, "Content-Length: 1|Connection: close, content-length", Err(BadRequest)),
            (1, &format!("Cookie: {}", "x".repeat(limits::HEAD_BYTES)), Err(BadRequest)),
        ] {
            let request = judge(&format!("POST / HTTP/1.{version}|Host: a.test|{headers}"));
            assert_eq!(request.map(|request| request.body), expected, "{headers:.99}");
        }
    }

    #[test]
    fn only_a_websocket_upgrade_reaches_the_server() {
        for (headers, kept) in [
            ("Upgrade: WebSocket", true),
            ("Upgrade: h2c", false),
            ("Upgrade: websocket, h2c", false),
            ("Upgrade: websocket|Upgrade: h2c", false),
            ("Upgrade: websocket|Content-Length: 1", false),
        ] {
            let request = judge(&format!("GET / HTTP/1.1|Host: a.test|{headers}")).unwrap();
            let sent_on = String::from_utf8(request.head).unwrap().contains("Upgrade");
            assert_eq!((request.wants_websocket, sent_on), (kept, kept), "{headers}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn what_is_sent_on_has_plain_lines_and_one_host(
            before in "((Host|X|host):[ \t]?(a\\.test|b\\.test|x)(\r\n|\n|\r|\r\n )){0,2}",
            after in "((Host|X|Y):[ \t]?(b\\.test|x)(\r\n|\n|\r\n)){0,2}",
        ) {
            if let Ok(request) = judge(&format!("GET / HTTP/1.1|{before}Host: a.test|{after}Z: z")) {
                let head = String::from_utf8(request.head).unwrap().to_lowercase();
                let lines: Vec<_> = head.split("\r\n").collect();
                prop_assert!(lines.iter().all(|line| !line.contains(['\r', '\n']) && !line.starts_with(' ')));
                let hosts: Vec<_> = lines.into_iter().filter(|line| line.starts_with("host")).collect();
                prop_assert_eq!(hosts, ["host: a.test"]);
            }
        }
    }
}
