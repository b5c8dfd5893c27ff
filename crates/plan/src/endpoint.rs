//! The meeting point of a tier and the gateway: the addresses that a sandbox sees, and the
//! sockets that a tier opens inside for the gateway to serve.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::Network;
use crate::host::{HostName, HostPattern, HostRule};
use crate::network::Unlisted;

/// The sandbox's own address. It is in the benchmarking range, which no real host uses.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The name server in the sandbox's `resolv.conf`.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 53);

/// 198.18.0.0/15 is cut into 16 blocks. The first holds the two addresses above, and the
/// last is [`OPEN_BLOCK`].
const FIRST_BLOCK: u32 = Ipv4Addr::new(198, 18, 32, 0).to_bits();
const BLOCK_SIZE: u32 = 8192;
const BLOCKS: usize = 14;

/// Placeholders for names that the plan did not foresee. A tier hands the gateway their
/// connections on every port.
pub const OPEN_BLOCK: RangeInclusive<Ipv4Addr> =
    Ipv4Addr::new(198, 19, 224, 0)..=Ipv4Addr::new(198, 19, 255, 255);

/// The role of one socket that was opened in the sandbox's network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Endpoint {
    /// A listener that gets outbound connections, DNS over TCP among them. An accepted socket's
    /// local address is the one that was dialled.
    Egress,
    /// A listener on the sandbox's loopback that stands for the same port on the host's.
    HostPort,
    /// A UDP socket that gets the queries sent to [`RESOLVER`].
    DnsQueries,
    /// A send-only raw socket for the answers. They must come from port 53, and a UDP socket
    /// there would keep a server inside from binding that port.
    DnsAnswers,
    /// An nflog socket that gets the headers of each packet that the kernel refused.
    Refusals,
    /// A Unix datagram socket, for a tier with no network namespace. Each message is an address
    /// that was dialled, as text, with the far end of that connection.
    Handover,
}

/// The loopback addresses inside that lead to the host's loopback: each host port in both
/// families, and each allow rule that names one loopback address and one port.
pub fn host_listeners(network: &Network) -> BTreeSet<SocketAddr> {
    let localhost = [IpAddr::from(Ipv4Addr::LOCALHOST), IpAddr::from(Ipv6Addr::LOCALHOST)];
    let ports = network.host_ports.iter().map(|&port| SocketAddr::new(localhost[0], port));
    let mut listeners = BTreeSet::new();
    for address in ports.chain(network.allow.iter().filter_map(loopback_port)) {
        if localhost.contains(&address.ip()) {
            listeners.extend(localhost.map(|ip| SocketAddr::new(ip, address.port())));
        } else {
            listeners.insert(address);
        }
    }
    listeners
}

/// Whether a sandbox that was set up for `network` sends the gateway all that `rule` allows.
/// Loopback is a matter of [`host_listeners`].
pub fn steers(network: &Network, rule: &HostRule) -> bool {
    let HostPattern::Addresses(net) = &rule.pattern else { return true };
    let covers = |wider: &HostRule, (first, last): (u16, u16)| {
        matches!(&wider.pattern, HostPattern::Addresses(wider) if wider.contains(net))
            && wider.allowed_ports().iter().any(|range| range.0 <= first && last <= range.1)
    };
    let planned = |ports| network.allow.iter().any(|wider| covers(wider, ports));
    network.unlisted != Unlisted::Refuse || rule.allowed_ports().into_iter().all(planned)
}

fn loopback_port(rule: &HostRule) -> Option<SocketAddr> {
    let (HostPattern::Addresses(net), Some((first, last))) = (&rule.pattern, rule.ports) else {
        return None;
    };
    let exact = net.prefix_len() == net.max_prefix_len() && first == last;
    (exact && net.addr().is_loopback()).then(|| SocketAddr::new(net.addr(), first))
}

/// Placeholder addresses for names that are allowed on the same ports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// The addresses.
    pub addresses: RangeInclusive<Ipv4Addr>,
    /// The first and last port of each range that one of its names may be dialled on.
    pub ports: BTreeSet<(u16, u16)>,
}

/// Which placeholder addresses stand for which names.
///
/// Names with the same ports share a block, so a tier can make `connect` fail on any other port
/// without knowing the names. Once the blocks run out, the last one takes all further port sets.
#[derive(Clone, Debug)]
pub struct Placeholders {
    blocks: Vec<Block>,
    /// The block for each name rule, keyed by whether it is a wildcard, and its name.
    patterns: BTreeMap<(bool, String), usize>,
}

impl Placeholders {
    /// Lays out the blocks for a network's allow rules.
    pub fn new(network: &Network) -> Self {
        let mut own: BTreeMap<(bool, &str), BTreeSet<(u16, u16)>> = BTreeMap::new();
        for rule in &network.allow {
            let key = match &rule.pattern {
                HostPattern::Name(name) => (false, name.as_str()),
                HostPattern::Under(parent) => (true, parent.as_str()),
                HostPattern::Addresses(_) => continue,
            };
            own.entry(key).or_default().extend(rule.allowed_ports());
        }
        let mut layout = Self { blocks: Vec::new(), patterns: BTreeMap::new() };
        for (&(wildcard, name), ports) in &own {
            let inherited = parents(name).filter_map(|parent| own.get(&(true, parent))).flatten();
            let block = layout.block_for(ports.iter().chain(inherited).copied().collect());
            layout.patterns.insert((wildcard, name.to_owned()), block);
        }
        layout
    }

    fn block_for(&mut self, ports: BTreeSet<(u16, u16)>) -> usize {
        if let Some(index) = self.blocks.iter().position(|block| block.ports == ports) {
            return index;
        }
        if let Some(last) = self.blocks.get_mut(BLOCKS - 1) {
            last.ports.extend(ports);
        } else {
            let first = FIRST_BLOCK + BLOCK_SIZE * self.blocks.len() as u32;
            self.blocks
                .push(Block { addresses: first.into()..=(first + BLOCK_SIZE - 1).into(), ports });
        }
        self.blocks.len() - 1
    }

    /// The blocks in use.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// Whether an allow rule has this very name, and not only a wildcard over it.
    pub fn spells_out(&self, name: &HostName) -> bool {
        self.patterns.contains_key(&(false, name.to_string()))
    }

    /// The block that `name` gets its address from, if an allow rule covers it.
    pub fn block_of(&self, name: &HostName) -> Option<&Block> {
        // The most specific rule's block also has the ports of every wider rule.
        let wildcards = parents(name.as_str()).map(|parent| (true, parent));
        let mut keys = [(false, name.as_str())].into_iter().chain(wildcards);
        let index =
            keys.find_map(|(wildcard, name)| self.patterns.get(&(wildcard, name.into())))?;
        self.blocks.get(*index)
    }
}

/// `b.c` and `c`, for `a.b.c`.
fn parents(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[dot + 1..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowing<T: AsRef<str>>(rules: impl IntoIterator<Item = T>) -> Network {
        let allow = rules.into_iter().map(|rule| rule.as_ref().parse().unwrap()).collect();
        Network { allow, ..Network::default() }
    }

    fn ports(layout: &Placeholders, name: &str) -> Option<Vec<u16>> {
        let block = layout.block_of(&name.parse().unwrap())?;
        Some(block.ports.iter().map(|range| range.0).collect())
    }

    #[test]
    fn a_block_has_the_ports_of_every_rule_that_covers_the_name() {
        let rules = ["*.a.test", "db.a.test:5432", "*.x.a.test:22", "b.test:25", "10.0.0.1:1"];
        let layout = Placeholders::new(&allowing(rules));
        assert_eq!(ports(&layout, "www.a.test"), Some(vec![80, 443]));
        assert_eq!(ports(&layout, "db.a.test"), Some(vec![80, 443, 5432]));
        assert_eq!(ports(&layout, "z.y.x.a.test"), Some(vec![22, 80, 443]));
        assert_eq!(ports(&layout, "b.test"), Some(vec![25]));
        assert_eq!(ports(&layout, "a.test"), None);
    }

    #[test]
    fn the_last_block_takes_all_further_port_sets() {
        let layout = Placeholders::new(&allowing((1..=40).map(|n| format!("h{n}.test:{n}"))));
        let last = layout.blocks().last().unwrap();
        assert_eq!(*last.addresses.end(), Ipv4Addr::new(198, 19, 223, 255));
        assert!((1..=40).all(|n| ports(&layout, &format!("h{n}.test")).unwrap().contains(&n)));
    }

    #[test]
    fn only_one_loopback_address_with_one_port_becomes_a_listener() {
        let rules = ["[::1]:2", "127.0.0.9:3", "127.0.0.1", "127.0.0.0/8:4", "127.0.0.1:5-6"];
        let network = Network { host_ports: vec![1], ..allowing(rules) };
        let listeners: Vec<_> = host_listeners(&network).iter().map(|a| a.to_string()).collect();
        assert_eq!(listeners, ["127.0.0.1:1", "127.0.0.1:2", "127.0.0.9:3", "[::1]:1", "[::1]:2"]);
    }
}
