//! What one sandbox can make the gateway hold or wait for. `docs/network.md` lists the same.

use std::time::Duration;

/// Open connections of every kind. One more is reset.
pub const CONNECTIONS: usize = 1024;
/// Names that get a placeholder through a wildcard. Those that a rule spells out always get one.
pub const WILDCARD_NAMES: usize = 4096;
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
