//! What one sandbox can make the gateway hold or wait for. `docs/network.md` lists the same.

use std::time::Duration;

/// Open connections of every kind. One more is reset.
pub const CONNECTIONS: usize = 1024;
/// Names that get a placeholder through a wildcard. Those that a rule spells out always get one.
pub const WILDCARD_NAMES: usize = 4096;
/// Refused names that get a placeholder, for a blocked page. Further ones do not resolve.
pub const REFUSED_NAMES: usize = 2048;
/// Allow rules, and deny rules, that changes to a running gateway can lead to.
pub const RULES: usize = 4096;
/// DNS queries, and separately refused packets, that are handled in a second.
pub const PACKETS_PER_SECOND: u32 = 5000;
/// Upstream lookups in flight.
pub const LOOKUPS: usize = 32;
/// Addresses that are tried for one connection.
pub const ADDRESSES: usize = 8;

/// One read. A stalled connection holds at most this much in each direction, or a pipe.
pub const BUFFER_BYTES: usize = 16 * 1024;
/// Pipes for `splice`. Without one, a connection copies through its buffer.
pub const PIPES: usize = 8;
pub const PIPE_BYTES: usize = 1024 * 1024;
/// Directions whose socket buffers may grow as far as the kernel likes, which is many megabytes.
pub const WIDE_FLOWS: usize = 32;
/// The socket buffers of any other direction, once it has carried this much. The kernel doubles it.
pub const NARROW_BYTES: usize = 128 * 1024;
/// A TLS hello or an HTTP head.
pub const HEAD_BYTES: usize = 64 * 1024;
pub const HEADERS: usize = 128;
/// The part of a request's target that an event has.
pub const RECORDED_PATH_BYTES: usize = 2048;
/// HTTP requests that await their response on one connection. The next is not read until then.
pub const PIPELINED: usize = 64;

/// One read of an inspected connection.
pub const LINK_BYTES: usize = 64 * 1024;
/// What HTTP/1 may buffer in each direction, on the first [`WIDE_FLOWS`] inspected connections.
pub const WIDE_BUFFER_BYTES: usize = 256 * 1024;
/// What a server may send ahead on an HTTP/2 stream, on those connections and on the others.
pub const WIDE_WINDOW_BYTES: u32 = 2 * 1024 * 1024;
pub const WINDOW_BYTES: u32 = 128 * 1024;
/// HTTP/2 streams on one connection.
pub const STREAMS: u32 = 256;
/// Inspected requests that are under way. One more is refused.
pub const EXCHANGES: usize = 2048;
/// Handles in one request's head, each in each place. Further ones are not swapped.
pub const HANDLES: usize = 32;
/// A body that must be hashed for an AWS signature. Twice this is held at once.
pub const SIGNED_BYTES: u32 = 32 * 1024 * 1024;
/// The part of a request's body that events have.
pub const RECORDED_BODY_BYTES: usize = 64 * 1024;
/// Certificates that are kept for reuse.
pub const LEAVES: usize = 256;
/// For secrets' commands and for requests to init.
pub const BLOCKING_THREADS: usize = 4;

/// How long a sandbox's certificate authority is valid.
pub const AUTHORITY: Duration = Duration::from_hours(30 * 24);
/// A server's silence after which an unfinished line of a scrubbed body is passed on.
pub const PAUSE: Duration = Duration::from_millis(200);
/// For what came before an abort to be written.
pub const BEFORE_ABORT: Duration = Duration::from_millis(10);
/// How often an open session's secrets are checked for revocation and expiry.
pub const RECHECK: Duration = Duration::from_secs(1);
/// For a database login, during which a secret's command may run.
pub const LOGIN: Duration = Duration::from_secs(180);
/// For a TLS hello, the first HTTP request, or a DNS query over TCP.
pub const HANDSHAKE: Duration = Duration::from_secs(60);
/// For the lookup, and again for the dial.
pub const DIAL: Duration = Duration::from_secs(30);
/// An address's head start before the next is tried too, as RFC 8305 recommends.
pub const HEAD_START: Duration = Duration::from_millis(250);
/// For what a vanished peer had already sent to be passed on.
pub const LINGER: Duration = Duration::from_secs(10);
/// Stopping waits for uploads until none has moved for this long, and for [`LINGER`] at most.
pub const STALL: Duration = Duration::from_secs(2);
