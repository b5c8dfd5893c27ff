//! The meeting point of a tier and the gateway: the addresses that a sandbox sees, and the
//! sockets that a tier opens inside for the gateway to serve.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// The sandbox's own address. It is in the benchmarking range, which no real host uses.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The name server in the sandbox's `resolv.conf`.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 53);

/// The role of one socket that was opened in the sandbox's network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Endpoint {
    /// A listener that gets outbound connections. An accepted socket's local address is the
    /// one that was dialled.
    Egress,
}
