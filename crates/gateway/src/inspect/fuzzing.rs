//! An inspected connection between two streams in memory, for `fuzz/`.

use std::io;
use std::rc::Rc;

use bulkhead_plan::Network;
use bulkhead_plan::event::Kind;
use bulkhead_plan::host::Host;
use tokio::io::DuplexStream;

use super::{Session, postgres, redis, web};
use crate::connection::{Connection, refused};
use crate::http::Origin;
use crate::link::Link;
use crate::secrets::{InUse, Secrets};
use crate::setup::{Caller, Setup};

/// What is spoken inside the TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// With WebSocket.
    Http1,
    /// From its preface on.
    Http2,
    /// From before its request for TLS.
    Postgres,
    /// RESP, and inline commands.
    Redis,
}

/// Serves a connection to port 443 of `host`, as if its TLS were open. It needs a `LocalSet`.
pub async fn inspect(
    protocol: Protocol,
    network: &Network,
    caller: Caller<'_>,
    host: &Host,
    [inside, outside]: [DuplexStream; 2],
) -> io::Result<()> {
    let secrets = Secrets::open(network, &caller).map_err(io::Error::other)?;
    let shared = Rc::new(crate::fuzzing::shared(network, Setup { secrets, ..Setup::default() }));
    let connection = Connection::open(&shared, Kind::Connect, Some(host.clone()), 443);
    let session = Session {
        connection: Rc::new(connection.ok_or_else(refused)?),
        origin: Origin { host: host.clone(), port: 443, tls: true },
        bound: shared.bindings.of(&shared.setup.secrets, host, 443, None),
        in_use: InUse::default(),
        forward: None,
        wide: false,
    };
    let (mut inside, mut outside) = (Link::tls(inside), Link::tls(outside));
    match protocol {
        Protocol::Http1 => web::serve_http1(session, inside, outside).await,
        Protocol::Http2 => web::serve_http2(session, inside, outside).await,
        Protocol::Redis => redis::serve(&session, inside, outside).await,
        Protocol::Postgres => {
            postgres::negotiate(&mut inside, &mut outside).await?;
            postgres::serve(&session, inside, outside).await
        }
    }
}
