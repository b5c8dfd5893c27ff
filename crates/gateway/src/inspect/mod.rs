//! Reads the connections that secrets, logins or request rules apply to.
//!
//! The client's first bytes say what it speaks. TLS is opened, with the server verified first, and
//! what is inside must be HTTP, PostgreSQL or Redis. Nothing else passes, since it could fetch an
//! echo or break a rule unseen.

mod authority;
#[doc(hidden)]
pub mod fuzzing;
mod postgres;
mod redis;
pub mod rules;
mod web;

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use bulkhead_plan::event::{Decision, Kind, Reason};
use bulkhead_plan::host::Host;
use bulkhead_vault::{Lease, Value};
use rustls::server::Acceptor;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

pub use self::authority::Authority;
use crate::connection::{Connection, refused};
use crate::decide::Grant;
use crate::http::Origin;
use crate::link::Link;
use crate::proxy::Proxy;
use crate::secrets::{self, Bound, InUse};
use crate::shared::Shared;
use crate::stream::Stream;
use crate::{dial, limits, proxy, tls, verify};

pub const TLS_HANDSHAKE: u8 = 22;
const BAD_CERTIFICATE: [u8; 7] = [21, 3, 3, 0, 2, 2, 42];
const HTTP: [&[u8]; 2] = [b"h2", b"http/1.1"];
const POSTGRES: &[u8] = b"postgresql";

/// Whether a connection is served here. Plain HTTP also is when it may hold a handle or a body to
/// record, or must be rewritten for a proxy.
pub fn applies(shared: &Shared, grant: &Grant) -> bool {
    let (plan, is_named) = (shared.plan(), matches!(grant.host(), Host::Name(_)));
    let is_watched = is_named && (plan.record_bodies || !plan.secrets.is_empty());
    plan.inspects(grant.host(), grant.port())
        || (grant.port() == 80 && (is_watched || shared.setup.proxies.route(grant).is_some()))
}

/// What the protocols know about their connection.
struct Session {
    connection: Rc<Connection>,
    origin: Origin,
    bound: Rc<Bound>,
    in_use: InUse,
    /// The proxy that takes its requests, if they do not go through a tunnel.
    forward: Option<Proxy>,
    /// Whether it may have large buffers.
    wide: bool,
}

pub async fn serve(
    connection: &Rc<Connection>,
    grant: &Grant,
    socket: &Rc<Stream>,
) -> io::Result<()> {
    let (shared, host, port) = (&connection.shared, grant.host(), grant.port());
    let forward = shared.setup.proxies.route(grant).filter(|_| port == 80).cloned();
    let password = forward.as_ref().and_then(|proxy| proxy.credentials.as_ref());
    let wide = shared.wide_links.try_acquire();
    let mut session = Session {
        connection: connection.clone(),
        origin: Origin { host: host.clone(), port, tls: false },
        bound: shared.bindings.of(&shared.setup.secrets, host, port, password),
        in_use: InUse::default(),
        forward,
        wide: wide.is_ok(),
    };
    if !session.wide {
        socket.narrow(socket);
    }
    let may_be_database = !matches!(port, 80 | 443)
        && shared.plan().rules_for(host, port).next().is_none()
        && session.bound.jar.is_none();
    let mut inside = Link::inside(socket.clone());
    let mut outside = None;
    let mut protocol = None;

    let mut first = session.first_byte(&mut inside).await?;
    if may_be_database && first == postgres::FIRST_BYTE {
        let server = outside.insert(session.dial(grant).await?);
        timeout(limits::HANDSHAKE, postgres::negotiate(&mut inside, server)).await??;
        first = session.first_byte(&mut inside).await?;
    }
    if port == 443 || (port != 80 && first == TLS_HANDSHAKE) {
        let offer = if may_be_database { &[HTTP[0], HTTP[1], POSTGRES][..] } else { &HTTP };
        let opened = session.open_tls(grant, socket, inside, outside, offer).await?;
        (inside, outside, protocol) = (opened.0, Some(opened.1), opened.2);
        session.origin.tls = true;
    }
    let outside = match outside {
        Some(outside) => outside,
        None => session.dial(grant).await?,
    };
    let is_http = protocol.as_deref().is_some_and(|chosen| HTTP.contains(&chosen));
    if may_be_database && !is_http {
        match inside.peek(1).await?[0] {
            postgres::FIRST_BYTE => return postgres::serve(&session, inside, outside).await,
            redis::FIRST_BYTE => return redis::serve(&session, inside, outside).await,
            _ => {}
        }
    }
    match protocol.as_deref() {
        Some(b"h2") => web::serve_http2(session, inside, outside).await,
        _ => web::serve_http1(session, inside, outside).await,
    }
}

impl Session {
    async fn first_byte(&self, inside: &mut Link) -> io::Result<u8> {
        let first = timeout(limits::HANDSHAKE, inside.peek(1)).await;
        // On the web's ports this is a browser's spare connection. Elsewhere the client is likely
        // waiting for the server to speak, as MySQL's does.
        if first.is_err() && !matches!(self.origin.port, 80 | 443) {
            self.connection.decide(Kind::Connect, Decision::refuse(Reason::OtherProtocol, None));
        }
        Ok(first??[0])
    }

    async fn dial(&self, grant: &Grant) -> io::Result<Link> {
        if let Some(proxy) = self.connection.shared.setup.proxies.route(grant) {
            return proxy::open(&self.connection, grant, proxy).await;
        }
        let stream = dial::granted(&self.connection, grant).await?;
        if !self.wide {
            stream.narrow(&stream);
        }
        Ok(Link::outside(Rc::new(stream), &self.connection))
    }

    /// Stands between the two ends of TLS. The client's handshake ends only after the server's,
    /// so it gets the protocol that the server chose, and a server that is refused looks refused.
    async fn open_tls(
        &self,
        grant: &Grant,
        socket: &Stream,
        inside: Link,
        outside: Option<Link>,
        understood: &[&[u8]],
    ) -> io::Result<(Link, Link, Option<Vec<u8>>)> {
        let (connection, setup) = (&self.connection, &self.connection.shared.setup);
        let hello = LazyConfigAcceptor::new(Acceptor::default(), inside);
        let Ok(start) = timeout(limits::HANDSHAKE, hello).await? else {
            connection.decide(Kind::ServerName, Decision::refuse(Reason::NotTls, None));
            return Err(refused());
        };
        let hello = start.client_hello();
        let claimed = hello.server_name().and_then(|name| name.parse::<Host>().ok());
        // Database clients often send no name, and none is sent for an address.
        let may_omit = grant.port() != 443 || matches!(grant.host(), Host::Address(_));
        let name = claimed.clone().unwrap_or_else(|| grant.host().clone());
        if claimed.is_some() || !may_omit {
            tls::judge(connection, grant.host(), claimed, socket).await?;
        }
        let offered = hello.alpn().into_iter().flatten().filter(|it| understood.contains(it));
        let offered = offered.map(<[u8]>::to_vec).collect();

        let outside = match outside {
            Some(outside) => outside,
            None => self.dial(grant).await?,
        };
        let (outside, protocol) = match setup.verifier.connect(outside, &name, offered).await {
            Ok(connected) => connected,
            Err(error) => {
                let Some(problem) = verify::certificate_problem(&error) else { return Err(error) };
                let mut event = connection.event(Kind::ServerName);
                event.error = Some(problem.into());
                connection.decide_on(event, Decision::refuse(Reason::BadCertificate, None));
                socket.send(&BAD_CERTIFICATE).await?;
                return Err(refused());
            }
        };
        let authority = setup.authority.as_ref().ok_or_else(refused)?;
        let handshake = start.into_stream(authority.server(&name, protocol.clone())?);
        let inside = timeout(limits::HANDSHAKE, handshake).await??;
        Ok((Link::tls(inside), outside, protocol))
    }

    /// The value to log in to a database with, if `password` is the handle of one of its secrets.
    /// The error is for the client.
    async fn log_in(&self, password: &[u8], place: &str) -> Result<Option<Value>, String> {
        let (connection, secrets) = (&self.connection, &self.connection.shared.setup.secrets);
        let is_it = |lease: &&Arc<Lease>| lease.handle().as_bytes() == password;
        let Some(lease) = secrets.leases.iter().find(is_it) else { return Ok(None) };
        if !self.bound.has(lease) {
            secrets::record(connection, lease, place, Reason::Misplaced);
            return Ok(None);
        }
        let value = match self.origin.tls || !lease.secret().database_tls {
            true => secrets::spend(lease).await,
            false => Err(Reason::NeedsTls),
        };
        let reason = value.as_ref().map_or_else(|reason| *reason, |_| Reason::Bound);
        let refusal = |why| format!("Bulkhead refused to send {}: {why}", lease.secret().name);
        if !secrets::record(connection, lease, place, reason) {
            return Err(refusal("its use cannot be recorded".into()));
        }
        self.in_use.add(lease);
        value.map(Some).map_err(|reason| refusal(reason.to_string()))
    }
}
