//! Takes connections, with or without TLS, until the server is told to stop.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use futures_util::future::{join_all, select_all};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use super::Shared;
use crate::error::{Error, Kind, Result};
use crate::fleet::Fleet;
use crate::fleet::route::for_peers;
use crate::manager::Manager;
use crate::{Settings, Tls};

/// Further ones wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 8192;
const MAX_DESCRIPTORS: u64 = 65_536;
/// For a handshake, a request's head, and the next request on a connection.
const PATIENCE: Duration = Duration::from_secs(75);
/// How long calls may take to finish once the server stops.
const GRACE: Duration = Duration::from_secs(10);

/// How clients reach the server. Every request has one among its extensions.
#[derive(Clone, Debug)]
pub struct Origin {
    /// `http` or `https`.
    pub scheme: &'static str,
    /// What follows `PORT-ID.` in the name of a sandbox's port, with the server's port if need be.
    pub domain: String,
}

/// A server that is listening.
#[derive(Debug)]
pub struct Server {
    manager: Shared,
    listener: TcpListener,
    /// For the other pods of its fleet.
    peers: Option<TcpListener>,
    address: SocketAddr,
    tls: Option<Arc<rustls::ServerConfig>>,
    signals: Vec<Signal>,
    runtime: Runtime,
}

impl Server {
    /// Opens the state and the port. From here on `SIGTERM`, `SIGINT` and `SIGHUP` ask it to stop.
    pub fn bind(settings: Settings) -> Result<Self> {
        let own = getrlimit(Resource::Nofile);
        let wanted = own.maximum.unwrap_or(MAX_DESCRIPTORS).min(MAX_DESCRIPTORS);
        _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: own.current.map(|it| it.max(wanted)), ..own },
        );
        let (tls, wanted) = (settings.tls.as_ref().map(configure).transpose()?, settings.listen);
        settings.check()?;
        let failed = |cause| Error::of_host("start", cause);
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build();
        let runtime = runtime.map_err(failed)?;
        let handle = runtime.handle().clone();
        let _entered = handle.enter();
        let (mut peers, mut fleet) = (None, None);
        if let Some(settings) = &settings.fleet {
            let (listener, address) = listen(settings.peer_listen)?;
            peers = Some(listener);
            fleet = Some(runtime.block_on(Fleet::open(settings, address))?);
        }
        let manager = Manager::open(settings, fleet)?;
        let (listener, address) = listen(wanted)?;
        let signals = stop_signals().map_err(failed)?;
        Ok(Self { manager, listener, peers, address, tls, signals, runtime })
    }

    /// Where it listens, such as `http://127.0.0.1:8080`.
    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }

    /// Makes the key of an [ephemeral](Settings::ephemeral) server's one client.
    pub fn own_token(&self) -> Result<String> {
        self.manager.own_token()
    }

    fn origin(&self) -> Origin {
        let (scheme, usual) = if self.tls.is_some() { ("https", 443) } else { ("http", 80) };
        let (domain, port) = (self.manager.settings.domain.as_deref(), self.address.port());
        let domain: String = match domain.unwrap_or("localhost") {
            domain if port == usual || domain.contains(':') => domain.into(),
            domain => format!("{domain}:{port}"),
        };
        // A proxy in front of us may be the one that speaks TLS.
        Origin { scheme: if domain.ends_with(":443") { "https" } else { scheme }, domain }
    }

    /// Serves until it is asked to stop. Sandboxes and their commands go on without it.
    pub fn run(self) {
        let routes = super::router(&self.manager).layer(Extension(self.origin()));
        let Self { manager, listener, peers, address, tls, mut signals, runtime } = self;
        if manager.settings.ephemeral {
            let stopping = manager.stopping.clone();
            std::thread::spawn(move || {
                _ = io::copy(&mut io::stdin(), &mut io::sink());
                stopping.cancel();
            });
        }
        manager.log.write("started", json!({"address": address, "tls": tls.is_some()}));
        // Clients cannot use up the other pods' connections.
        let places = [(); 2].map(|()| Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        let in_fleet = async {
            let Some((fleet, listener)) = manager.fleet.as_ref().zip(peers) else { return };
            crate::ready::begin(&manager);
            let tls = Some(fleet.enter(&manager).await.into());
            let routes = for_peers(&manager, routes.clone());
            tokio::join!(accept(listener, tls, routes, &manager, &places[1]), fleet.stay(&manager));
        };
        let alone = accept(listener, tls.map(Into::into), routes.clone(), &manager, &places[0]);
        runtime.block_on(async {
            tokio::spawn(manager.clone().sweep());
            let nothing_is_left = tokio::select! {
                _ = async { tokio::join!(alone, in_fleet) } => false,
                () = manager.stopping.cancelled() => false,
                nothing_is_left = until_told_to_stop(&manager, &mut signals) => nothing_is_left,
            };
            manager.stopping.cancel();
            let grace = if manager.settings.ephemeral { Duration::ZERO } else { GRACE };
            let ended = places.iter().map(|it| it.acquire_many(MAX_CONNECTIONS as u32));
            _ = timeout(grace, join_all(ended)).await;
            if let Some(fleet) = &manager.fleet {
                fleet.leave(&manager, nothing_is_left).await;
            }
        });
        // A sandbox that is half made gets its row, or is taken out again.
        runtime.shutdown_timeout(GRACE);
        manager.close();
    }
}

fn listen(wanted: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let listen = || {
        let socket = if wanted.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true).and_then(|()| socket.bind(wanted))?;
        let address = socket.local_addr()?;
        io::Result::Ok((socket.listen(4096)?, address))
    };
    listen().map_err(|cause| Error::of_host(&format!("listen on {wanted}"), cause))
}

fn stop_signals() -> io::Result<Vec<Signal>> {
    // `nohup` has said that a hang-up means nothing.
    let is_ignored = bulkhead_sys::signal::is_ignored(rustix::process::Signal::HUP);
    let hup = (!is_ignored).then(SignalKind::hangup);
    [SignalKind::terminate(), SignalKind::interrupt()].into_iter().chain(hup).map(signal).collect()
}

/// A pod drains first, until it is told again. Says whether nothing of the fleet's is left on it.
async fn until_told_to_stop(manager: &Shared, signals: &mut [Signal]) -> bool {
    let mut told = async || _ = select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))).await;
    told().await;
    let Some(fleet) = &manager.fleet else { return false };
    tokio::select! {
        nothing_is_left = fleet.drain(manager) => nothing_is_left,
        () = told() => false,
    }
}

async fn accept(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    routes: axum::Router,
    manager: &Shared,
    places: &Arc<Semaphore>,
) {
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely. The client waits in the queue.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        _ = stream.set_nodelay(true);
        _ = rustix::net::sockopt::set_socket_keepalive(&stream, true);
        let (tls, routes, manager) = (tls.clone(), routes.clone(), manager.clone());
        tokio::spawn(async move {
            let handshake = |tls: TlsAcceptor, stream| timeout(PATIENCE, tls.accept(stream));
            match tls {
                None => converse(stream, routes, &manager).await,
                Some(tls) => {
                    if let Some(Ok(Ok(stream))) =
                        manager.stopping.run_until_cancelled(handshake(tls, stream)).await
                    {
                        converse(stream, routes, &manager).await;
                    }
                }
            }
            drop(place);
        });
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    routes: axum::Router,
    manager: &Shared,
) {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(PATIENCE);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(PATIENCE);
    builder.http2().initial_connection_window_size(8 << 20).initial_stream_window_size(1 << 20);
    // Neither timeout above runs before the client has shown which protocol it speaks.
    let spoke = Arc::new(Notify::new());
    let heard = spoke.clone();
    let routes = routes.map_request(move |request: hyper::Request<hyper::body::Incoming>| {
        heard.notify_one();
        request
    });
    let silent = async {
        if timeout(PATIENCE, spoke.notified()).await.is_ok() {
            std::future::pending().await
        }
    };
    let connection = builder
        .serve_connection_with_upgrades(TokioIo::new(stream), TowerToHyperService::new(routes));
    let mut connection = std::pin::pin!(connection);
    tokio::select! {
        _ = connection.as_mut() => return,
        () = silent => return,
        () = manager.stopping.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    _ = connection.await;
}

fn configure(tls: &Tls) -> Result<Arc<rustls::ServerConfig>> {
    let unreadable = |what: &str, path: &std::path::Path, cause: &dyn std::fmt::Display| {
        Kind::Refused.because(format!("cannot read a PEM {what} from {}: {cause}", path.display()))
    };
    let read = |what, path: &std::path::Path| {
        let bytes = std::fs::read(path).map_err(|cause| unreadable(what, path, &cause))?;
        Result::<_>::Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
    };
    let chain = CertificateDer::pem_slice_iter(&read("certificate", &tls.certificate)?)
        .collect::<Result<Vec<_>, _>>()
        .map_err(|cause| unreadable("certificate", &tls.certificate, &cause))?;
    let key = PrivateKeyDer::from_pem_slice(&read("key", &tls.key)?)
        .map_err(|cause| unreadable("key", &tls.key, &cause))?;
    #[expect(deprecated, reason = "the gateway has the same provider")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|it| it.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|cause| {
            Kind::Refused.because(format!("cannot use the certificate with that key: {cause}"))
        })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config))
}
