//! Which packets go to the gateway and which are refused, as data.
//!
//! These rules only steer. They may let through more than the plan allows (they ignore deny
//! rules), because the gateway makes the exact decision.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use bulkhead_plan::Network;
use bulkhead_plan::endpoint::{OPEN_BLOCK, OWN_ADDRESS, Placeholders, RESOLVER};
use bulkhead_plan::host::HostPattern;
use bulkhead_plan::network::Unlisted;

const TCP: u8 = 6;

/// One step of a rule. A test that fails ends the rule.
#[derive(Clone, Copy)]
pub enum Step {
    /// Tests that the destination is between two addresses, inclusive.
    To(IpAddr, IpAddr),
    /// Tests the transport protocol.
    Protocol(u8),
    /// Tests that the destination port is between two ports, inclusive.
    Port(u16, u16),
    /// Tests that a TCP segment does not open a connection.
    NotSyn,
    /// Hands a TCP or UDP packet, unchanged, to the socket at this address, or ends the rule.
    Deliver(SocketAddr),
    /// Copies the packet's headers to the gateway.
    Log,
    /// Answers with a TCP reset, so that `connect` fails at once.
    Reset,
    /// Lets the packet go on.
    Accept,
}

/// The rules of one address family. A packet that no rule accepts is dropped.
pub struct Table {
    pub ipv6: bool,
    /// Rules for a packet as it is sent. A drop here fails `sendto` with `EPERM`.
    pub output: Vec<Vec<Step>>,
    /// Rules for the same packet as it comes back in through `lo`.
    pub prerouting: Vec<Vec<Step>>,
}

/// Whether the plan may allow IPv6 addresses beyond loopback.
pub fn names_ipv6(network: &Network) -> bool {
    network.unlisted != Unlisted::Refuse || address_rules(network, true).next().is_some()
}

/// The rules for the family of `gateway`, which is where the gateway's sockets are bound.
pub fn table(network: &Network, gateway: SocketAddr) -> Table {
    use Step::{Accept, Deliver, Log, NotSyn, Port, Protocol, Reset, To};

    let ipv6 = gateway.is_ipv6();
    let only = |address: IpAddr| To(address, address);
    let stays_inside = if ipv6 {
        vec![vec![only(gateway.ip()), Accept]]
    } else {
        let loopback = To([127, 0, 0, 0].into(), Ipv4Addr::new(127, 255, 255, 255).into());
        vec![vec![loopback, Accept], vec![only(OWN_ADDRESS.into()), Accept]]
    };

    let mut allowed: Vec<_> = address_rules(network, ipv6).collect();
    let mut output = stays_inside.clone();
    if !ipv6 {
        output.push(vec![only(RESOLVER.into()), Port(53, 53), Accept]);
        let open = To((*OPEN_BLOCK.start()).into(), (*OPEN_BLOCK.end()).into());
        output.push(vec![open, Protocol(TCP), Accept]);
        for block in Placeholders::new(network).blocks() {
            let to = To((*block.addresses.start()).into(), (*block.addresses.end()).into());
            allowed.extend(block.ports.iter().map(|&(first, last)| (to, Port(first, last))));
        }
    }
    if network.unlisted != Unlisted::Refuse || network.blocked_pages {
        output.push(vec![Protocol(TCP), Accept]);
    } else if !allowed.is_empty() {
        // Only the first segment of a connection pays for the list.
        output.push(vec![Protocol(TCP), NotSyn, Accept]);
    }
    output.extend(allowed.into_iter().map(|(to, port)| vec![to, Protocol(TCP), port, Accept]));
    output.push(vec![Log, Protocol(TCP), Reset]);

    let mut prerouting = stays_inside;
    prerouting.push(vec![Deliver(gateway), Accept]);
    Table { ipv6, output, prerouting }
}

/// The address test and port test for each port range of each address rule in one family.
fn address_rules(network: &Network, ipv6: bool) -> impl Iterator<Item = (Step, Step)> {
    network.allow.iter().flat_map(move |rule| match rule.pattern {
        HostPattern::Addresses(net)
            if net.addr().is_ipv6() == ipv6 && !net.addr().is_loopback() =>
        {
            let to = Step::To(net.network(), net.broadcast());
            let ports = rule.allowed_ports().into_iter();
            ports.map(|(first, last)| (to, Step::Port(first, last))).collect()
        }
        _ => Vec::new(),
    })
}
