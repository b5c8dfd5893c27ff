//! The gateway as an HTTP proxy, for a container that another runtime keeps on a closed network.
//!
//! The client names its destination in a `CONNECT` or in an absolute URL. From there on the
//! connection is decided, checked and dialled as a sandbox's is.

use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_plan::Network;
use bulkhead_plan::event::{Decision, Kind, Reason};
use bulkhead_plan::host::Host;
use httparse::{EMPTY_HEADER, Status};
use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, recv};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::connection::{Connection, refused};
use crate::denials::allow_flag;
use crate::serve::{self, Role};
use crate::setup::Setup;
use crate::shared::Shared;
use crate::stream::Stream;
use crate::{Control, Sink, egress, http, limits};

/// Headers that are meant for a proxy, or for one hop.
const NOT_PASSED_ON: [&str; 5] =
    ["connection", "keep-alive", "upgrade", "proxy-connection", "proxy-authorization"];

/// A gateway that clients reach through `HTTPS_PROXY`.
#[derive(Debug)]
pub struct ForwardProxy(Network);

impl ForwardProxy {
    /// The error names what the plan asks for and a proxy cannot enforce.
    pub fn new(network: &Network) -> Result<Self, &'static str> {
        let beyond = [
            (!network.logins.is_empty(), "logins"),
            (
                network.inspects_any() || network.record_bodies,
                "secrets, request rules or inspection",
            ),
            (!network.private.is_empty(), "private hosts"),
            (
                !network.publish.is_empty() || !network.host_ports.is_empty(),
                "published ports or host ports",
            ),
        ];
        beyond
            .iter()
            .find(|(asked, _)| *asked)
            .map_or_else(|| Ok(Self(network.clone())), |(_, what)| Err(*what))
    }

    /// Serves `listener` on this thread, until the socket `stop` is readable.
    pub fn serve(
        self,
        listener: TcpListener,
        sink: Arc<dyn Sink>,
        stop: OwnedFd,
    ) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        rustix::io::ioctl_fionbio(&stop, true)?;
        let shared = Shared::new(Control::new(self.0, sink), Setup::default(), None);
        serve::run(shared, vec![(Role::Forward, listener.into())], stop);
        Ok(())
    }
}

/// What a client asks for first.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Opening {
    pub host: Host,
    pub port: u16,
    /// How many bytes its head took.
    length: usize,
    /// The head to send on, unless it asks for a tunnel.
    pub head: Option<Vec<u8>>,
}

pub(crate) fn accept(shared: &Rc<Shared>, client: Stream) -> Option<()> {
    // It counts toward the limit while its destination is not known yet.
    let unnamed = Connection::open(shared, Kind::Connect, None, 0)?;
    spawn_local(async move {
        match timeout(limits::HANDSHAKE, read_opening(&client)).await.ok()?.ok()? {
            Ok(opening) => {
                let shared = unnamed.shared.clone();
                drop(unnamed);
                carry(&shared, opening, client).await
            }
            Err(reason) => {
                unnamed.decide(Kind::Request, Decision::refuse(reason, None));
                let text = "This is a proxy. It takes CONNECT HOST:PORT, or an http:// URL.";
                turn_away(&client, "400 Bad Request", text).await
            }
        }
    });
    Some(())
}

async fn carry(
    shared: &Rc<Shared>,
    Opening { host, port, head, .. }: Opening,
    client: Stream,
) -> Option<()> {
    let connection = Connection::open(shared, Kind::Connect, Some(host.clone()), port)?;
    let verdict = shared.rules().connect(&host, port);
    let reason = verdict.as_ref().err().map(|refusal| refusal.reason);
    let Some(grant) = connection.follow(Kind::Connect, verdict) else {
        let (target, reason) = (format!("{host}:{port}"), reason?);
        let advice = (reason == Reason::NotAllowed)
            .then(|| format!(" {} would allow it.", allow_flag(&target)));
        let text = format!("Bulkhead refused {target}: {reason}.{}", advice.unwrap_or_default());
        return turn_away(&client, "403 Forbidden", &text).await;
    };
    match head {
        Some(head) => {
            let outcome = Box::pin(http::serve_from(&connection, &grant, &client, head)).await;
            connection.close(outcome);
        }
        None => {
            client.send(b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?;
            egress::carry(connection, grant, client).await;
        }
    }
    Some(())
}

/// Takes the first head off the socket and leaves the rest, which the later checks must see.
async fn read_opening(client: &Stream) -> io::Result<Result<Opening, Reason>> {
    let mut pause = Duration::from_millis(1);
    loop {
        let mut bytes = Vec::new();
        let peek = client.read_with(|socket| {
            bytes.reserve_exact(limits::HEAD_BYTES);
            Ok(recv(socket, spare_capacity(&mut bytes), RecvFlags::PEEK)?.0)
        });
        if peek.await? == 0 {
            return Err(refused());
        }
        match parse(&bytes) {
            Ok(Some(opening)) => {
                let head = &mut bytes[..opening.length];
                let taken = client
                    .read_with(|socket| Ok(recv(socket, &mut *head, RecvFlags::empty())?.0))
                    .await?;
                return if taken == opening.length { Ok(Ok(opening)) } else { Err(refused()) };
            }
            Err(reason) => return Ok(Err(reason)),
            Ok(None) => drop(bytes),
        }
        // What was only looked at keeps the socket readable, so there is nothing to wait on.
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(250));
    }
}

/// `None` means that the head is not complete yet.
pub(crate) fn parse(bytes: &[u8]) -> Result<Option<Opening>, Reason> {
    let mut headers = [EMPTY_HEADER; limits::HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let length = match request.parse(bytes) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if bytes.len() < limits::HEAD_BYTES => return Ok(None),
        _ => return Err(Reason::BadRequest),
    };
    let (Some(method), Some(target), Some(minor)) = (request.method, request.path, request.version)
    else {
        return Err(Reason::BadRequest);
    };
    if method == "CONNECT" {
        let (host, port) = destination(target, None).ok_or(Reason::BadRequest)?;
        return Ok(Some(Opening { host, port, length, head: None }));
    }
    let url = target.split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("http"));
    let rest = url.ok_or(Reason::BadRequest)?.1;
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (host, port) = destination(authority, Some(80)).ok_or(Reason::BadRequest)?;
    // A client would send its next request here whatever its host, so there is to be none.
    let slash = if path.starts_with('/') { "" } else { "/" };
    let mut head =
        format!("{method} {slash}{path} HTTP/1.{minor}\r\nConnection: close\r\n").into_bytes();
    for header in request
        .headers
        .iter()
        .filter(|header| !NOT_PASSED_ON.iter().any(|name| header.name.eq_ignore_ascii_case(name)))
    {
        head.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    Ok(Some(Opening { host, port, length, head: Some(head) }))
}

fn destination(authority: &str, default_port: Option<u16>) -> Option<(Host, u16)> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => {
            (host, port.parse().ok()?)
        }
        _ => (authority, default_port?),
    };
    Some((host.parse::<Host>().ok()?.one_localhost(), port))
        .filter(|_| port != 0 && host.is_ascii())
}

async fn turn_away(client: &Stream, status: &str, text: &str) -> Option<()> {
    let head = format!("HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nConnection: close");
    let response = format!("{head}\r\nContent-Length: {}\r\n\r\n{text}\n", text.len() + 1);
    client.send(response.as_bytes()).await.ok()?;
    client.finish();
    http::discard(client).await;
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(line: &str) -> Option<String> {
        let opening = parse(format!("{line} HTTP/1.1\r\n\r\n").as_bytes()).ok()??;
        Some(format!("{}:{}", opening.host, opening.port))
    }

    #[test]
    fn a_destination_has_one_reading_or_is_refused() {
        assert_eq!(target("CONNECT A.Test.:443").as_deref(), Some("a.test:443"));
        assert_eq!(target("GET HTTP://a.test?b.test:1").as_deref(), Some("a.test:80"));
        assert_eq!(target("CONNECT [::ffff:192.0.2.1]:22"), Some("192.0.2.1:22".into()));
        for line in [
            "CONNECT a.test",
            "CONNECT a.test:0",
            "CONNECT a.test:+443",
            "CONNECT a.test:65979",
            "CONNECT 0x7f.1:80",
            "GET /",
            "GET https://a.test/",
            "GET http://a.test@b.test/",
            "GET http://a.test:80@b.test/",
        ] {
            assert_eq!(target(line), None, "{line}");
        }
    }

    #[test]
    fn a_plain_request_goes_on_as_a_server_expects_it() {
        let head =
            "POST http://a.test?q HTTP/1.1\r\nHost: a.test\r\nProxy-Authorization: x\r\n\r\n";
        let opening = parse(format!("{head}body").as_bytes()).unwrap().unwrap();
        let expected = "POST /?q HTTP/1.1\r\nConnection: close\r\nHost: a.test\r\n\r\n";
        assert_eq!((opening.length, opening.head), (head.len(), Some(expected.into())));
        assert_eq!(parse(&head.as_bytes()[..40]), Ok(None));
    }
}
