//! The company proxy that the caller's variables name. The sandbox never learns of it.

mod settings;

use std::io;
use std::rc::Rc;

use bulkhead_plan::event::{Decision, Kind, Reason};
use bytes::Buf;
use httparse::{EMPTY_HEADER, Status};
use tokio::time::timeout;

pub use self::settings::{Proxies, Proxy};
use crate::connection::{Connection, refused};
use crate::decide::Grant;
use crate::link::{Link, send};
use crate::{dial, limits, verify};

/// Connects to the proxy for a granted destination. On port 80 it is ready for requests with
/// absolute targets, since many proxies allow no tunnel there. Any other port gets a tunnel.
pub async fn open(connection: &Rc<Connection>, grant: &Grant, proxy: &Proxy) -> io::Result<Link> {
    dial::approve_for_proxy(connection, grant)?;
    let steps = async {
        let (host, port) =
            proxy.place.as_ref().ok_or_else(|| io::Error::other("it is unusable"))?;
        let stream = dial::proxy(connection, host, *port).await?;
        let mut link = Link::outside(Rc::new(stream), connection);
        if proxy.tls {
            link = connection.shared.setup.verifier.connect(link, host, Vec::new()).await?.0;
        }
        if grant.port() != 80 {
            timeout(limits::DIAL, tunnel(&mut link, grant, proxy)).await??;
        }
        Ok(link)
    };
    steps.await.map_err(|error: io::Error| {
        let problem = verify::certificate_problem(&error);
        let problem = problem.map(|problem| format!("its certificate is refused: {problem}"));
        report(connection, problem.unwrap_or_else(|| error.to_string()));
        refused()
    })
}

/// Tells the user why the proxy is no way out.
pub fn report(connection: &Connection, problem: String) {
    let mut event = connection.event(Kind::Connect);
    (event.address, event.error) = (None, Some(problem));
    connection.decide_on(event, Decision::refuse(Reason::Proxy, None));
}

pub const WRONG_PASSWORD: &str = "it answered 407; put the right user and password in its URL";

async fn tunnel(link: &mut Link, grant: &Grant, proxy: &Proxy) -> io::Result<()> {
    let target = format!("{}:{}", grant.host(), grant.port());
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
    if let Some(credentials) = &proxy.credentials {
        request += &format!("Proxy-Authorization: Basic {}\r\n", credentials.expose());
    }
    send(link, (request + "\r\n").as_bytes()).await?;
    loop {
        let mut headers = [EMPTY_HEADER; limits::HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        match (response.parse(&link.pending), response.code) {
            (Ok(Status::Complete(length)), Some(200..=299)) => {
                link.pending.advance(length);
                return Ok(());
            }
            (Ok(_), Some(407)) => return Err(io::Error::other(WRONG_PASSWORD)),
            (Ok(Status::Complete(_)), Some(code)) => {
                return Err(io::Error::other(format!("it answered {code}")));
            }
            (Ok(Status::Partial), _) if link.pending.len() < limits::HEAD_BYTES => {}
            _ => return Err(io::Error::other("its answer is not HTTP")),
        }
        if !link.fill().await? {
            return Err(io::Error::other("it closed the connection"));
        }
    }
}
