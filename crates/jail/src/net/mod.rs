//! The inside of the network namespace.
//!
//! The namespace has only `lo`, so no packet can leave it whatever happens here. This module
//! steers outbound traffic to sockets that the gateway serves from outside, and makes the rest
//! fail at once.

mod netlink;
mod nftables;
mod routes;
mod rules;
mod sockets;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use bulkhead_plan::Network;
use bulkhead_plan::endpoint::{self, Endpoint};
use bulkhead_plan::network::Unlisted;

/// The most allow rules in a plan. Each new connection is compared with them in turn.
const MAX_RULES: usize = 4096;
/// The most listeners for host ports, so that all sockets fit in one `SCM_RIGHTS` message.
const MAX_HOST_LISTENERS: usize = 200;
/// The gateway's port inside: the top of the ephemeral range, where no server expects to bind.
const GATEWAY_PORT: u16 = 60999;

/// Why the network could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The plan has more allow rules than can be steered.
    #[error("{0} allow rules are more than the limit of {MAX_RULES}; use wildcards or ranges")]
    TooManyRules(usize),
    /// The plan has too many host ports.
    #[error("more than {} host ports are granted", MAX_HOST_LISTENERS / 2)]
    TooManyHostPorts,
    /// The kernel would not take the rules.
    #[error(
        "allowing hosts needs nftables, and the kernel refused it: {0}; as root, run \
         `modprobe -a nf_tables nft_tproxy nft_reject_ipv4 nft_reject_ipv6 nft_log nfnetlink_log`"
    )]
    Nftables(io::Error),
    /// The loopback device, its address or its route could not be set up.
    #[error("cannot set up the sandbox's loopback device: {0}")]
    Loopback(io::Error),
    /// A socket for the gateway could not be opened.
    #[error("cannot open the gateway's socket at {0} inside the sandbox: {1}")]
    Socket(SocketAddr, io::Error),
}

/// Sets up the calling thread's fresh network namespace, and returns the gateway's sockets.
///
/// The caller needs `CAP_NET_ADMIN`, `CAP_NET_RAW` and `CAP_NET_BIND_SERVICE` there, and must keep
/// the sockets from the command. Where nftables is unavailable and the plan allows no host, the
/// sandbox gets loopback alone, and there is no [`Endpoint::Egress`].
pub fn configure(network: &Network) -> Result<Vec<(Endpoint, OwnedFd)>, Error> {
    configure_rest(network, None)
}

/// Shows that the part of [`configure`] which is the same for every plan has been done.
#[derive(Debug)]
pub struct Routed(());

impl Routed {
    /// Does that part, for a virtual machine that is saved before it has a plan.
    pub fn new() -> Result<Self, Error> {
        routes::install(true).map(Self).map_err(Error::Loopback)
    }

    /// The rest of [`configure`].
    pub fn configure(self, network: &Network) -> Result<Vec<(Endpoint, OwnedFd)>, Error> {
        configure_rest(network, Some(self))
    }
}

fn configure_rest(
    network: &Network,
    routed: Option<Routed>,
) -> Result<Vec<(Endpoint, OwnedFd)>, Error> {
    let host_listeners = endpoint::host_listeners(network);
    if network.allow.len() > MAX_RULES {
        return Err(Error::TooManyRules(network.allow.len()));
    }
    if host_listeners.len() > MAX_HOST_LISTENERS {
        return Err(Error::TooManyHostPorts);
    }
    let mut port = GATEWAY_PORT;
    while host_listeners.iter().any(|listener| listener.port() == port) {
        port -= 1;
    }
    let ipv4 = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let ipv6 = Some(SocketAddr::from((Ipv6Addr::LOCALHOST, port)))
        .filter(|_| rules::names_ipv6(network) && sockets::kernel_has_ipv6());

    let tables = [ipv4].into_iter().chain(ipv6).map(|gateway| rules::table(network, gateway));
    let refusals = match nftables::install(tables) {
        Ok(socket) => Some(socket),
        Err(_) if network.allow.is_empty() && network.unlisted == Unlisted::Refuse => None,
        Err(error) => return Err(Error::Nftables(error)),
    };
    if routed.is_none() {
        routes::install(refusals.is_some()).map_err(Error::Loopback)?;
    }
    if ipv6.is_some() {
        routes::steer_ipv6().map_err(Error::Loopback)?;
    }

    let mut endpoints = Vec::new();
    let mut keep = |role, address: SocketAddr, opened: io::Result<OwnedFd>| {
        match opened {
            Ok(socket) => endpoints.push((role, socket)),
            Err(error) if address.is_ipv6() && sockets::means_no_ipv6(&error) => {}
            Err(error) => return Err(Error::Socket(address, error)),
        }
        Ok(())
    };
    if let Some(refusals) = refusals {
        keep(Endpoint::Refusals, ipv4, Ok(refusals))?;
        keep(Endpoint::DnsQueries, ipv4, sockets::dns_queries(ipv4))?;
        keep(Endpoint::DnsAnswers, ipv4, sockets::dns_answers())?;
        for gateway in [ipv4].into_iter().chain(ipv6) {
            keep(Endpoint::Egress, gateway, sockets::egress(gateway))?;
        }
    }
    for address in host_listeners {
        keep(Endpoint::HostPort, address, sockets::host_port(address))?;
    }
    Ok(endpoints)
}
