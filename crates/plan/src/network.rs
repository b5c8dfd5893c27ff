//! A sandbox's network grants.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::host::{HostName, HostRule};

/// What a sandbox may reach, and what may reach it. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Network {
    /// Destinations that may be dialled, with presets expanded.
    pub allow: Vec<HostRule>,
    /// Exceptions to `allow`. They always win.
    pub deny: Vec<HostRule>,
    /// Addresses to dial in place of a lookup. A pin grants nothing.
    pub resolve: Vec<Pin>,
    /// PEM files of further certificate authorities to trust.
    pub ca: Vec<PathBuf>,
    /// Ports inside that the host can reach.
    pub publish: Vec<Publish>,
    /// Ports on the host's loopback that appear on the sandbox's loopback.
    pub host_ports: Vec<u16>,
}

/// `--resolve HOST:PORT=ADDR:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pin {
    /// The name that the sandbox dials.
    pub host: HostName,
    /// The port that it dials.
    pub port: u16,
    /// Where the gateway connects.
    pub address: SocketAddr,
}

impl Pin {
    /// Sends `host:port` to `address`.
    pub fn new(host: HostName, port: u16, address: SocketAddr) -> Self {
        Self { host, port, address }
    }
}

/// `--publish HOSTPORT:PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Publish {
    /// The port on the host's loopback.
    pub host_port: u16,
    /// The port on the sandbox's loopback.
    pub port: u16,
}

impl Publish {
    /// Forwards the host's `host_port` to the sandbox's `port`.
    pub fn new(host_port: u16, port: u16) -> Self {
        Self { host_port, port }
    }
}
