//! The placeholder address of each name that a sandbox has looked up.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use bulkhead_plan::Network;
use bulkhead_plan::endpoint::Placeholders;
use bulkhead_plan::host::{Host, HostName};

use crate::limits;

/// An address is never reused, so one that a client has cached cannot come to mean another name.
pub struct Names {
    layout: Placeholders,
    addresses: BTreeMap<HostName, Ipv4Addr>,
    names: BTreeMap<Ipv4Addr, HostName>,
    through_wildcards: usize,
}

impl Names {
    pub fn new(network: &Network) -> Self {
        Self {
            layout: Placeholders::new(network),
            addresses: BTreeMap::new(),
            names: BTreeMap::new(),
            through_wildcards: 0,
        }
    }

    /// The placeholder for an allowed name, unless the sandbox has used up its names.
    pub fn assign(&mut self, name: &HostName) -> Option<Ipv4Addr> {
        if let Some(address) = self.addresses.get(name) {
            return Some(*address);
        }
        let through_wildcard = !self.layout.spells_out(name);
        if through_wildcard && self.through_wildcards == limits::WILDCARD_NAMES {
            return None;
        }
        let block = &self.layout.block_of(name)?.addresses;
        let taken = self.names.range(block.clone()).next_back();
        let address = taken.map_or(*block.start(), |(last, _)| (last.to_bits() + 1).into());
        if !block.contains(&address) {
            return None;
        }
        self.through_wildcards += usize::from(through_wildcard);
        self.addresses.insert(name.clone(), address);
        self.names.insert(address, name.clone());
        Some(address)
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
