//! Holds a connection to port 443 until its TLS hello has named the host that was dialled.

use std::io;
use std::task::Poll;

use bulkhead_plan::event::{Decision, Kind, Reason};
use bulkhead_plan::host::Host;
use rustls::server::Acceptor;
use tokio::time::timeout;

use crate::connection::Connection;
use crate::decide::same_name;
use crate::limits;
use crate::stream::Stream;

/// The `unrecognized_name` alert, so that the client's error says more than "reset".
const UNRECOGNIZED_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];

/// Reads the hello, and returns the bytes that were read if they may go on.
pub async fn check(
    connection: &Connection,
    dialled: &Host,
    inside: &Stream,
) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    let mut hello = Hello::default();
    let read = async {
        loop {
            let seen = bytes.len();
            if inside.fill(&mut bytes).await? == 0 {
                // Port probes and a browser's spare connections do this. It is not a refusal.
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof));
            }
            if let Poll::Ready(name) = hello.feed(&bytes[seen..]) {
                return Ok(name);
            }
        }
    };
    let Ok(claimed) = timeout(limits::HANDSHAKE, read).await?? else {
        connection.decide(Kind::ServerName, Decision::refuse(Reason::NotTls, None));
        return Ok(None);
    };
    let decision = same_name(dialled, claimed.as_ref());
    if !connection.decide_on_claim(Kind::ServerName, claimed, decision) {
        inside.send(&UNRECOGNIZED_NAME).await?;
        return Ok(None);
    }
    Ok(Some(bytes))
}

#[derive(Debug, PartialEq, Eq)]
struct NotTls;

/// Finds the server name in a hello that may span many reads and many records.
#[derive(Default)]
struct Hello {
    parser: Acceptor,
    length: usize,
}

impl Hello {
    fn feed(&mut self, mut bytes: &[u8]) -> Poll<Result<Option<Host>, NotTls>> {
        while !bytes.is_empty() {
            match self.parser.read_tls(&mut bytes) {
                Ok(count @ 1..) if self.length < limits::HEAD_BYTES => self.length += count,
                _ => return Poll::Ready(Err(NotTls)),
            }
            if let Some(accepted) = self.parser.accept().map_err(|_| NotTls)? {
                let name = accepted.client_hello().server_name().and_then(|name| name.parse().ok());
                return Poll::Ready(Ok(name));
            }
        }
        Poll::Pending
    }
}
