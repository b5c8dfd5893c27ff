//! Bulkhead's own downloads, with the gateway's proxy settings, resolver and certificate checks.
//! No sandbox's traffic comes this way.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read};
use std::net::Ipv4Addr;
use std::pin::Pin;
use std::time::Duration;

use bulkhead_plan::host::Host;
use bytes::{Buf, Bytes};
use hyper::body::{Body, Incoming};
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::proxy::{Proxies, Proxy, WRONG_PASSWORD};
use crate::resolve::Resolver;
use crate::verify::{Verifier, certificate_problem, server_name};
use crate::{Caller, Error, limits};

/// A server that is silent for this long has failed.
const SILENCE: Duration = Duration::from_secs(60);

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
type Wire = Box<dyn Duplex>;

/// A blocking HTTP client, with one connection for each request.
pub struct Client {
    proxies: Proxies,
    tls: io::Result<TlsConnector>,
}

/// The body of a response.
pub struct Download {
    body: Incoming,
    pending: Bytes,
    runtime: Runtime,
}

impl Client {
    /// A client that trusts what `caller` does, and goes through its proxy if `use_proxy`.
    pub fn new(caller: Caller<'_>, use_proxy: bool) -> Result<Self, Error> {
        let proxies = if use_proxy { Proxies::read(caller.variable)? } else { Proxies::default() };
        Ok(Self { proxies, tls: Verifier::new(caller).connector().cloned() })
    }

    /// Whether `host` is this machine. Only that is spoken to without TLS, and never by proxy.
    pub fn is_loopback(host: &str) -> bool {
        match host.parse() {
            Ok(Host::Address(address)) => address.is_loopback(),
            Ok(Host::Name(name)) => name.as_str() == "localhost",
            Err(_) => false,
        }
    }

    /// Sends a request with an absolute URL, and follows no redirect. An error of the kind
    /// `PermissionDenied` is a refusal that another try will not change.
    pub fn send(&self, request: Request<String>) -> io::Result<Response<Download>> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let response =
            runtime.block_on(async { timeout(SILENCE, self.exchange(request)).await })??;
        Ok(response.map(|body| Download { body, pending: Bytes::new(), runtime }))
    }

    async fn exchange(&self, mut request: Request<String>) -> io::Result<Response<Incoming>> {
        let url = request.uri().clone();
        let authority = url.authority().ok_or_else(|| refusal("the URL names no host"))?;
        let (local, tls) = (Self::is_loopback(authority.host()), url.scheme_str() == Some("https"));
        if !tls && !local {
            return Err(refusal("the URL is not https://"));
        }
        let host: Host = authority.host().parse().map_err(|_| refusal("the host is malformed"))?;
        let port = authority.port_u16().unwrap_or(if tls { 443 } else { 80 });
        let mut wire = match self.proxies.for_host(&host, port).filter(|_| !local) {
            Some(proxy) => (self.tunnel(proxy, &format!("{host}:{port}")).await)
                .map_err(|error| io::Error::new(error.kind(), format!("the proxy: {error}")))?,
            None => dial(&host, port).await?,
        };
        if tls {
            wire = self.secure(wire, &host).await?;
        }
        let path = url.path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = path.parse().map_err(io::Error::other)?;
        request.headers_mut().insert(HOST, authority.as_str().parse().map_err(io::Error::other)?);
        ask(wire, request).await
    }

    async fn tunnel(&self, proxy: &Proxy, target: &str) -> io::Result<Wire> {
        let (host, port) = proxy.place.as_ref().ok_or_else(|| refusal("it is unusable"))?;
        let mut wire = dial(host, *port).await?;
        if proxy.tls {
            wire = self.secure(wire, host).await?;
        }
        let mut request = Request::connect(target).header(HOST, target);
        if let Some(login) = &proxy.credentials {
            request = request.header(PROXY_AUTHORIZATION, format!("Basic {}", login.expose()));
        }
        let response = ask(wire, request.body(String::new()).map_err(io::Error::other)?).await?;
        match response.status() {
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => Err(refusal(WRONG_PASSWORD)),
            status if !status.is_success() => {
                Err(io::Error::other(format!("it answered {status}")))
            }
            _ => {
                let tunnel = hyper::upgrade::on(response).await.map_err(io::Error::other)?;
                Ok(Box::new(TokioIo::new(tunnel)))
            }
        }
    }

    async fn secure(&self, wire: Wire, host: &Host) -> io::Result<Wire> {
        let no_roots = "this host trusts no certificate authority; install ca-certificates";
        let connector = self.tls.as_ref().map_err(|_| io::Error::other(no_roots))?;
        let session = connector.connect(server_name(host)?, wire).await.map_err(|error| {
            certificate_problem(&error).map_or(error, |problem| {
                refusal(&format!("its certificate is refused: {problem}; --ca adds an authority"))
            })
        })?;
        Ok(Box::new(session))
    }
}

fn refusal(why: &str) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, why)
}

async fn dial(host: &Host, port: u16) -> io::Result<Wire> {
    let addresses = match host {
        Host::Address(address) => vec![*address],
        Host::Name(name) if name.as_str() == "localhost" => {
            vec![Ipv4Addr::LOCALHOST.into(), std::net::Ipv6Addr::LOCALHOST.into()]
        }
        Host::Name(name) => Resolver::new().lookup(name).await?,
    };
    let mut failure = None;
    for address in addresses {
        match timeout(limits::DIAL, TcpStream::connect((address, port))).await {
            Ok(Ok(stream)) => return Ok(Box::new(stream)),
            Ok(Err(error)) => failure = failure.or(Some(error)),
            Err(late) => failure = failure.or(Some(late.into())),
        }
    }
    Err(failure.unwrap_or_else(|| io::Error::other("the name has no address")))
}

async fn ask(wire: Wire, request: Request<String>) -> io::Result<Response<Incoming>> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(wire));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await.map_err(io::Error::other)
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.pending.is_empty() {
            let next = poll_fn(|context| Pin::new(&mut self.body).poll_frame(context));
            let Some(frame) = self.runtime.block_on(async { timeout(SILENCE, next).await })? else {
                return Ok(0);
            };
            self.pending = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
        }
        let count = buffer.len().min(self.pending.len());
        self.pending.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}
