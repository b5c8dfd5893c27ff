//! Host names and host rules. Every name is normalised here and nowhere else.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use idna::AsciiDenyList;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::text::Printable;

/// Text that is not a host or a host rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{}` {problem}", Printable(.text))]
pub struct InvalidHost {
    text: String,
    problem: &'static str,
}

fn invalid(text: &str, problem: &'static str) -> InvalidHost {
    InvalidHost { text: text.chars().take(300).collect(), problem }
}

/// Implements serde through `Display` and `FromStr`, so that no unchecked value can be read in.
macro_rules! serde_as_text {
    ($($name:ty),*) => {$(
        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}
serde_as_text!(HostName, Host, HostRule);

/// A DNS name in lower-case ASCII, with no trailing dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName(String);

impl HostName {
    /// The normalised name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn is_under(&self, parent: &Self) -> bool {
        self.0.strip_suffix(&parent.0).is_some_and(|rest| rest.ends_with('.'))
    }
}

impl FromStr for HostName {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        let too_long = || invalid(text, "is longer than the 253 characters that DNS allows");
        let malformed = || invalid(text, "is not a host name; write one such as example.com");
        if text.len() > 1024 {
            return Err(too_long());
        }
        let ascii = idna::domain_to_ascii_cow(text.as_bytes(), AsciiDenyList::URL)
            .map_err(|_| malformed())?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if name.len() > 253 {
            return Err(too_long());
        }
        let well_formed = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
        };
        if !name.split('.').all(well_formed) {
            return Err(malformed());
        }
        // Resolvers read `2130706433` and `0x7f.1` as addresses, so they must not pass as names.
        let last = name.rsplit('.').next().unwrap_or(name);
        let hex = last.strip_prefix("0x").is_some_and(|x| x.bytes().all(|b| b.is_ascii_hexdigit()));
        if hex || last.bytes().all(|b| b.is_ascii_digit()) {
            return Err(invalid(text, "is neither a name nor an address such as 192.0.2.1"));
        }
        Ok(Self(name.to_owned()))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// What a sandbox dialled. An IPv6 address is displayed in brackets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    /// A name.
    Name(HostName),
    /// An address.
    Address(IpAddr),
}

impl Host {
    /// Gives `localhost` and `::1` as `127.0.0.1`, since a host port answers to all three.
    #[must_use]
    pub fn one_localhost(self) -> Self {
        let is_localhost = match &self {
            Self::Name(name) => name.as_str() == "localhost",
            Self::Address(address) => *address == Ipv6Addr::LOCALHOST,
        };
        if is_localhost { Self::Address(Ipv4Addr::LOCALHOST.into()) } else { self }
    }
}

impl FromStr for Host {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        match unbracket(text).parse::<IpAddr>() {
            Ok(address) => Ok(Self::Address(address.to_canonical())),
            Err(_) => text.parse().map(Self::Name),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(out),
            Self::Address(IpAddr::V4(address)) => address.fmt(out),
            Self::Address(IpAddr::V6(address)) => write!(out, "[{address}]"),
        }
    }
}

fn unbracket(text: &str) -> &str {
    text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text)
}

/// The hosts that a rule covers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum HostPattern {
    /// `example.com`.
    Name(HostName),
    /// `*.example.com`: every name under it, at any depth, but not the name itself.
    Under(HostName),
    /// `192.0.2.1` or `192.0.2.0/24`.
    Addresses(IpNet),
}

impl HostPattern {
    /// Whether the pattern covers `host`.
    pub fn covers(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Name(own), Host::Name(name)) => own == name,
            (Self::Under(parent), Host::Name(name)) => name.is_under(parent),
            (Self::Addresses(net), Host::Address(address)) => net.contains(&address.to_canonical()),
            _ => false,
        }
    }
}

impl FromStr for HostPattern {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        if let Some(parent) = text.strip_prefix("*.").filter(|parent| !parent.contains('*')) {
            return parent.parse().map(Self::Under);
        }
        if text.contains('*') {
            return Err(invalid(text, "has a misplaced `*`; write it as in *.example.com"));
        }
        if text.contains('/') {
            let net: IpNet = unbracket(text).parse().map_err(|_| {
                invalid(text, "is not a host or a range such as 10.0.0.0/8; leave out any path")
            })?;
            if net.addr().to_canonical() != net.addr() {
                return Err(invalid(text, "is an IPv4 range in IPv6 form; write it as IPv4"));
            }
            return Ok(Self::Addresses(net.trunc()));
        }
        Ok(match text.parse()? {
            Host::Name(name) => Self::Name(name),
            Host::Address(address) => Self::Addresses(address.into()),
        })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(out),
            Self::Under(parent) => write!(out, "*.{parent}"),
            Self::Addresses(net) if net.prefix_len() == net.max_prefix_len() => {
                Host::Address(net.addr()).fmt(out)
            }
            Self::Addresses(IpNet::V4(net)) => net.fmt(out),
            Self::Addresses(IpNet::V6(net)) => write!(out, "[{net}]"),
        }
    }
}

/// Hosts and, optionally, ports: `HOST`, `HOST:PORT`, `HOST:FIRST-LAST` or `HOST:*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct HostRule {
    /// The hosts.
    pub pattern: HostPattern,
    /// The first and last port. Without them an allow rule means 80 and 443, and a deny rule
    /// means every port.
    pub ports: Option<(u16, u16)>,
}

impl HostRule {
    /// The rule for one host and one port.
    pub fn exactly(host: &Host, port: u16) -> Self {
        let pattern = match host {
            Host::Name(name) => HostPattern::Name(name.clone()),
            Host::Address(address) => HostPattern::Addresses((*address).into()),
        };
        Self { pattern, ports: Some((port, port)) }
    }

    /// The inclusive port ranges that this opens as an allow rule.
    pub fn allowed_ports(&self) -> Vec<(u16, u16)> {
        self.ports.map_or_else(|| vec![(80, 80), (443, 443)], |range| vec![range])
    }

    /// Whether this, as an allow rule, covers the destination.
    pub fn allows(&self, host: &Host, port: u16) -> bool {
        self.pattern.covers(host) && self.names_port(port).unwrap_or(matches!(port, 80 | 443))
    }

    /// Whether this, as a deny rule, covers the destination.
    pub fn denies(&self, host: &Host, port: u16) -> bool {
        self.pattern.covers(host) && self.names_port(port).unwrap_or(true)
    }

    fn names_port(&self, port: u16) -> Option<bool> {
        self.ports.map(|(first, last)| (first..=last).contains(&port))
    }
}

impl FromStr for HostRule {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        if text.contains("://") {
            return Err(invalid(text, "is a URL; write only its host, and its port if it has one"));
        }
        // The colons of a bare IPv6 address do not start a port.
        let split = text.rsplit_once(':').filter(|(h, _)| !h.contains(':') || h.ends_with(']'));
        let Some((hosts, ports)) = split else {
            return Ok(Self { pattern: text.parse()?, ports: None });
        };
        let (first, last) = match ports {
            "*" => ("1", "65535"),
            _ => ports.split_once('-').unwrap_or((ports, ports)),
        };
        match (first.parse::<u16>(), last.parse::<u16>()) {
            (Ok(first @ 1..), Ok(last)) if first <= last && !ports.contains('+') => {
                Ok(Self { pattern: hosts.parse()?, ports: Some((first, last)) })
            }
            _ => Err(invalid(text, "has a bad port; write 1 to 65535, a range as in 80-90, or *")),
        }
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pattern.fmt(out)?;
        match self.ports {
            None => Ok(()),
            Some((1, u16::MAX)) => out.write_str(":*"),
            Some((first, last)) if first == last => write!(out, ":{first}"),
            Some((first, last)) => write!(out, ":{first}-{last}"),
        }
    }
}
