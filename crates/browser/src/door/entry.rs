//! Decides who gets through the door.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use ring::digest::{SHA256, digest};
use serde_json::json;
use tungstenite::handshake::derive_accept_key;

const MAX_HEAD: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Address {
    pub port: u16,
    pub secret: String,
}

impl Address {
    pub fn url(&self) -> String {
        format!("ws://127.0.0.1:{}/{}", self.port, self.secret)
    }
}

/// Reads a request. For a WebSocket with the secret, returns the answer that accepts it. Any other
/// is answered here.
pub fn check(mut stream: &TcpStream, address: &Address) -> Option<String> {
    stream.set_read_timeout(Some(PATIENCE)).ok()?;
    let (mut head, mut length) = (vec![0; MAX_HEAD], 0);
    while !head[..length].ends_with(b"\r\n\r\n") {
        length += stream.read(&mut head[length..]).ok().filter(|count| *count > 0)?;
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(&head[..length]).ok()?;
    let header = |name: &str| {
        request.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name)).map(|it| it.value)
    };
    let path = request.path?.strip_prefix('/').unwrap_or_default();
    let (shown, rest) = path.split_once('/').unwrap_or((path, ""));
    // Hashes are compared, so the time that it takes says nothing of the secret.
    let [shown, secret] = [shown, &address.secret].map(|it| digest(&SHA256, it.as_bytes()));
    let is_local = ["127.0.0.1", "localhost"]
        .iter()
        .any(|name| header("host").is_some_and(|it| it.starts_with(format!("{name}:").as_bytes())));

    let (status, body) = match header("sec-websocket-key") {
        // A web page sends an origin, or the name that its author turned toward loopback.
        _ if header("origin").is_some() || !is_local => {
            ("403 Forbidden", "a web page cannot drive this browser".into())
        }
        _ if shown.as_ref() != secret.as_ref() => {
            ("403 Forbidden", "use the whole address that `bulkhead browser start` printed".into())
        }
        Some(key) => {
            return Some(format!(
                "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
                 Sec-WebSocket-Accept: {}\r\n\r\n",
                derive_accept_key(key)
            ));
        }
        None if rest.trim_end_matches('/') == "json/version" => {
            ("200 OK", json!({"webSocketDebuggerUrl": address.url()}).to_string())
        }
        None => ("426 Upgrade Required", "this address takes a WebSocket".into()),
    };
    _ = answer(stream, status, &body);
    None
}

pub fn answer(mut stream: &TcpStream, status: &str, body: &str) -> io::Result<()> {
    let length = body.len() + 1;
    let head = format!("Content-Type: text/plain\r\nContent-Length: {length}\r\nConnection: close");
    stream.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}\n").as_bytes())
}
