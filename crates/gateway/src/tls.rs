//! Holds a connection to port 443 until its TLS hello has named the host that was dialled.

use std::io;
use std::task::Poll;

use bulkhead_plan::event::{Decision, Kind, Reason};
use bulkhead_plan::host::Host;
use rustls::server::Acceptor;
use tokio::time::timeout;

use crate::connection::{Connection, refused};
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
) -> io::Result<Vec<u8>> {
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
        return Err(refused());
    };
    judge(connection, dialled, claimed, inside).await.map(|()| bytes)
}

/// Records whether a hello names the dialled host, and tells the client if it does not.
pub async fn judge(
    connection: &Connection,
    dialled: &Host,
    claimed: Option<Host>,
    inside: &Stream,
) -> io::Result<()> {
    let decision = same_name(dialled, claimed.as_ref());
    let mut event = connection.event(Kind::ServerName);
    event.claimed = claimed;
    if !connection.decide_on(event, decision) {
        inside.send(&UNRECOGNIZED_NAME).await?;
        return Err(refused());
    }
    Ok(())
}

#[derive(Debug, PartialEq, Eq)]
pub struct NotTls;

/// Finds the server name in a hello that may span many reads and many records.
#[derive(Default)]
pub struct Hello {
    parser: Acceptor,
    length: usize,
}

impl Hello {
    pub fn feed(&mut self, mut bytes: &[u8]) -> Poll<Result<Option<Host>, NotTls>> {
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn with_length(bytes: &[u8]) -> Vec<u8> {
        [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
    }

    fn server_names(names: &[&str]) -> (u16, Vec<u8>) {
        let entries = names.iter().flat_map(|name| [vec![0], with_length(name.as_bytes())]);
        (0, with_length(&entries.flatten().collect::<Vec<_>>()))
    }

    /// A hello with these extensions, cut into records of `record` bytes.
    fn hello(extensions: &[(u16, Vec<u8>)], record: usize) -> Vec<u8> {
        let signature_algorithms = (13, with_length(&[4, 3]));
        let extensions = extensions.iter().chain([&signature_algorithms]);
        let encoded =
            extensions.flat_map(|(kind, data)| [kind.to_be_bytes().into(), with_length(data)]);
        let extensions = with_length(&encoded.flatten().collect::<Vec<_>>());
        let body = [&[3, 3][..], &[7; 32], &[0], &[0, 2, 0x13, 1], &[1, 0], &extensions].concat();
        let message = [vec![1, 0], with_length(&body)].concat();
        message
            .chunks(record)
            .flat_map(|part| [vec![22, 3, 1], with_length(part)])
            .flatten()
            .collect()
    }

    fn named(name: &str) -> Poll<Result<Option<Host>, NotTls>> {
        Poll::Ready(Ok(name.parse().ok()))
    }

    #[test]
    fn only_a_hello_with_one_name_yields_a_name() {
        let a = server_names(&["a.test"]);
        let grease_ech = (
            0xfe0d,
            [vec![0, 0, 1, 0, 1, 9], with_length(&[1; 32]), with_length(&[2; 144])].concat(),
        );
        for (bytes, expected) in [
            (hello(&[server_names(&["A.Test"])], 512), named("a.test")),
            (hello(&[a.clone(), grease_ech], 512), named("a.test")),
            (hello(&[], 512), named("")),
            (hello(&[server_names(&["a.test", "b.test"])], 512), Poll::Ready(Err(NotTls))),
            (hello(&[a.clone(), server_names(&["b.test"])], 512), Poll::Ready(Err(NotTls))),
            (hello(&[a, (21, vec![0; 20_000])], 1), Poll::Ready(Err(NotTls))),
            (b"GET / HTTP/1.1\r\n\r\n".into(), Poll::Ready(Err(NotTls))),
            (b"SSH-2.0-OpenSSH\r\n".into(), Poll::Ready(Err(NotTls))),
            (vec![22, 3, 1], Poll::Pending),
        ] {
            assert_eq!(
                Hello::default().feed(&bytes),
                expected,
                "{:?}",
                &bytes[..bytes.len().min(99)]
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_name_is_found_however_the_hello_is_cut(record in 4..600_usize, read in 1..600_usize) {
            let bytes = hello(&[(21, vec![0; 1500]), server_names(&["a.test"])], record);
            let mut parser = Hello::default();
            let mut results: Vec<_> = bytes.chunks(read).map(|part| parser.feed(part)).collect();
            prop_assert_eq!(results.pop(), Some(named("a.test")));
            prop_assert!(results.iter().all(Poll::is_pending));
        }

        #[test]
        fn a_damaged_hello_never_yields_a_name_that_it_lacks(at in 0..70_usize, byte: u8) {
            let mut bytes = hello(&[server_names(&["a.test"])], 512);
            bytes[at] = byte;
            if let Poll::Ready(Ok(Some(name))) = Hello::default().feed(&bytes) {
                let text = String::from_utf8_lossy(&bytes).to_lowercase();
                prop_assert!(text.contains(&name.to_string()));
            }
        }
    }
}
