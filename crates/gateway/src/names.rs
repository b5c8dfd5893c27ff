//! The placeholder address of each name that a sandbox has looked up.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use bulkhead_plan::Network;
use bulkhead_plan::endpoint::{OPEN_BLOCK, Placeholders};
use bulkhead_plan::host::{Host, HostName, HostRule};

use crate::limits;

/// An address is never reused, so one that a client has cached cannot come to mean another name.
pub struct Names {
    layout: Placeholders,
    addresses: BTreeMap<HostName, Ipv4Addr>,
    names: BTreeMap<Ipv4Addr, HostName>,
    through_wildcards: usize,
    refused: usize,
}

impl Names {
    pub fn new(network: &Network) -> Self {
        Self {
            layout: Placeholders::new(network),
            addresses: BTreeMap::new(),
            names: BTreeMap::new(),
            through_wildcards: 0,
            refused: 0,
        }
    }

    /// The placeholder for a name that `network` allows, unless the sandbox has used up its names.
    pub fn assign(&mut self, name: &HostName, network: &Network) -> Option<Ipv4Addr> {
        let block = self.block_for(name, network);
        if let Some(address) = self.addresses.get(name).filter(|it| block.contains(*it)) {
            return Some(*address);
        }
        let through_wildcard = !self.layout.spells_out(name);
        if through_wildcard && self.through_wildcards == limits::WILDCARD_NAMES {
            return None;
        }
        let address = self.take(name, block)?;
        self.through_wildcards += usize::from(through_wildcard);
        Some(address)
    }

    /// The placeholder for a name that is refused. These have a limit of their own, so that a page
    /// cannot use up the names that are allowed.
    pub fn assign_refused(&mut self, name: &HostName) -> Option<Ipv4Addr> {
        if !self.addresses.contains_key(name) && self.refused < limits::REFUSED_NAMES {
            self.take(name, OPEN_BLOCK)?;
            self.refused += 1;
        }
        self.addresses.get(name).copied()
    }

    fn take(&mut self, name: &HostName, block: RangeInclusive<Ipv4Addr>) -> Option<Ipv4Addr> {
        let taken = self.names.range(block.clone()).next_back();
        let address = taken.map_or(*block.start(), |(last, _)| (last.to_bits() + 1).into());
        if !block.contains(&address) {
            return None;
        }
        self.addresses.insert(name.clone(), address);
        self.names.insert(address, name.clone());
        Some(address)
    }

    /// The name's own block, unless it is now allowed on a port that the kernel refuses there.
    fn block_for(&self, name: &HostName, network: &Network) -> RangeInclusive<Ipv4Addr> {
        let host = Host::Name(name.clone());
        let rules = network.allow.iter().filter(|rule| rule.pattern.covers(&host));
        let mut ports = rules.flat_map(HostRule::allowed_ports);
        match self.layout.block_of(name) {
            Some(block) if ports.all(|range| block.ports.contains(&range)) => {
                block.addresses.clone()
            }
            _ => OPEN_BLOCK,
        }
    }

    /// What the sandbox means by `address`. `Err` is an address of its own that stands for no name.
    pub fn host(&self, address: IpAddr) -> Result<Host, Host> {
        match address.to_canonical() {
            IpAddr::V4(address) if matches!(address.octets(), [198, 18 | 19, ..]) => {
                let name = self.names.get(&address).cloned();
                name.map(Host::Name).ok_or(Host::Address(address.into()))
            }
            address if address.is_loopback() => Err(Host::Address(address)),
            address => Ok(Host::Address(address)),
        }
    }
}
