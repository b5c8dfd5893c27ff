//! Reads the head of one response, only to learn where the next begins.

use httparse::{EMPTY_HEADER, Status};

use super::body::{Body, only};
use crate::limits;

/// What a response's head says about the bytes after it.
#[derive(Debug, PartialEq, Eq)]
pub enum Response {
    /// The head is not complete yet.
    Partial,
    /// A head of this length, such as `100 Continue`, with the real response still to come.
    Interim(usize),
    /// A head of this length, and its body.
    Final(usize, Body),
    /// The server switched to WebSocket.
    WebSocket,
    /// The server switched to another protocol.
    OtherProtocol,
    /// The response runs to the end of the stream, or its end cannot be told.
    Unframed,
}

pub fn parse(bytes: &[u8], answers_head: bool) -> Response {
    let mut headers = [EMPTY_HEADER; limits::HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    let length = match response.parse(bytes) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if bytes.len() < limits::HEAD_BYTES => return Response::Partial,
        _ => return Response::Unframed,
    };
    match response.code {
        Some(101) => match only(response.headers, "upgrade") {
            Ok(Some(to)) if to.eq_ignore_ascii_case(b"websocket") => Response::WebSocket,
            _ => Response::OtherProtocol,
        },
        Some(100..=199) => Response::Interim(length),
        Some(204 | 304) => Response::Final(length, Body::DONE),
        _ if answers_head => Response::Final(length, Body::DONE),
        _ => match Body::declared(response.headers, response.version.unwrap_or(0)) {
            Ok(Some(body)) => Response::Final(length, body),
            _ => Response::Unframed,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_tells_what_follows_it() {
        let sized = |length, body| Response::Final(length, Body::Sized(body));
        for (head, answers_head, expected) in [
            ("200 OK|Content-Length: 5||", false, sized(38, 5)),
            ("200 OK|Content-Length: 5||", true, sized(38, 0)),
            ("304 No|Content-Length: 5||", false, sized(38, 0)),
            ("200 OK|Transfer-Encoding: chunked||", false, Response::Final(47, Body::ChunkSize)),
            ("200 OK|Content-Length: 5|Transfer-Encoding: chunked||", false, Response::Unframed),
            ("200 OK|Upgrade: websocket||", false, Response::Unframed),
            ("200 OK|Content-Le", false, Response::Partial),
            ("100 Continue||", false, Response::Interim(25)),
            ("101 Go|Upgrade: websocket||", false, Response::WebSocket),
            ("101 Go|Upgrade: h2c||", false, Response::OtherProtocol),
        ] {
            let bytes = format!("HTTP/1.1 {head}").replace('|', "\r\n");
            assert_eq!(parse(bytes.as_bytes(), answers_head), expected, "{head}");
        }
    }
}
