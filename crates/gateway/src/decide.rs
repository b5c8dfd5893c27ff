//! The decisions. Nothing here does I/O, and only this file can make an address to dial.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bulkhead_plan::Network;
use bulkhead_plan::event::{Decision, Reason};
use bulkhead_plan::host::{Host, HostName, HostRule};
use bulkhead_plan::network::Unlisted;

use crate::classify::{classify, embedded};

const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// What was allowed and on what ground, or the refusal.
pub type Verdict<T> = Result<(T, Decision), Decision>;

/// Proof that the rules allow a host and port. It says nothing yet about addresses.
#[derive(Debug)]
pub struct Grant {
    host: Host,
    port: u16,
    pin: Option<SocketAddr>,
    /// Given by an answer for this one connection, so no rule needs to cover it.
    once: bool,
    /// For a host port: where on the host's loopback it leads.
    loopback: Vec<Approved>,
}

/// Where a grant's addresses come from.
pub enum Source<'a> {
    /// A pin, or the address that the sandbox dialled.
    Known(IpAddr),
    /// An upstream lookup of this name.
    Lookup(&'a HostName),
    /// The addresses behind a host port.
    Loopback(&'a [Approved]),
}

impl Grant {
    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn pin(&self) -> Option<SocketAddr> {
        self.pin
    }

    pub fn source(&self) -> Source<'_> {
        match (&self.host, self.pin) {
            _ if !self.loopback.is_empty() => Source::Loopback(&self.loopback),
            (_, Some(pin)) => Source::Known(pin.ip()),
            (Host::Address(address), None) => Source::Known(*address),
            (Host::Name(name), None) => Source::Lookup(name),
        }
    }

    /// What would be dialled if `address` were approved.
    pub fn destination(&self, address: IpAddr) -> SocketAddr {
        self.pin.unwrap_or(SocketAddr::new(address.to_canonical(), self.port))
    }
}

/// An address that may be dialled. The dialler takes nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Approved(SocketAddr);

impl Approved {
    /// An address of the proxy. The caller chose it and the sandbox cannot, so no rule applies.
    pub fn proxy(address: IpAddr, port: u16) -> Self {
        Self(SocketAddr::new(address, port))
    }

    pub fn address(self) -> SocketAddr {
        self.0
    }
}

/// A sandbox's network rules.
pub struct Rules {
    pub network: Network,
    /// Whether the sandbox has reached a private host. It is never cleared.
    pub tightened: bool,
}

impl Rules {
    pub fn new(network: Network) -> Self {
        Self { network, tightened: false }
    }

    /// Whether `name` is allowed on at least one port.
    pub fn lookup(&self, name: &HostName) -> Decision {
        let host = Host::Name(name.clone());
        let covering = |rule: &&HostRule| rule.pattern.covers(&host);
        let mut blocker =
            self.network.deny.iter().filter(covering).find(|rule| rule.ports.is_none());
        for rule in self.network.allow.iter().filter(covering) {
            for (first, last) in rule.allowed_ports() {
                // Steps over each denied range until a port is free or none is left.
                let mut next = Some(first);
                while let Some(port) = next.filter(|port| *port <= last) {
                    let Some(deny) = self.denying(&host, port) else {
                        return Decision::allow(Reason::AllowRule, Some(rule));
                    };
                    blocker = Some(deny);
                    next = deny.ports.and_then(|(_, end)| end.checked_add(1));
                }
            }
        }
        let denied = blocker.is_some_and(|rule| rule.ports.is_none());
        // A name without a dot is the sandbox's own, or on a private network.
        if self.network.unlisted != Unlisted::Refuse && !denied && name.as_str().contains('.') {
            return Decision::allow(Reason::Unlisted, None);
        }
        let reason = if blocker.is_some() { Reason::DenyRule } else { Reason::NotAllowed };
        Decision::refuse(reason, blocker)
    }

    /// Whether the sandbox may connect to `host` on `port`.
    pub fn connect(&self, host: &Host, port: u16) -> Verdict<Grant> {
        self.grant(host, port, false)
    }

    /// The same, for a connection that was allowed at the prompt.
    pub fn connect_once(&self, host: &Host, port: u16) -> Verdict<Grant> {
        self.grant(host, port, true)
    }

    /// Whether the destination is one to ask about.
    pub fn would_ask(&self, host: &Host, port: u16) -> bool {
        self.network.unlisted == Unlisted::Ask
            && self.connect(host, port).is_err()
            && self.connect_once(host, port).is_ok()
    }

    fn grant(&self, host: &Host, port: u16, once: bool) -> Verdict<Grant> {
        self.check_not_denied(host, port)?;
        if matches!(host, Host::Address(address) if classify(*address) == Reason::NoSuchAddress) {
            return Err(Decision::refuse(Reason::NoSuchAddress, None));
        }
        let decision = match self.allowing(host, port) {
            Some(rule) => Decision::allow(Reason::AllowRule, Some(rule)),
            None if once => Decision::allow(Reason::Answered, None),
            None if self.network.unlisted == Unlisted::AllowPublic => {
                Decision::allow(Reason::Unlisted, None)
            }
            None => return Err(Decision::refuse(Reason::NotAllowed, None)),
        };
        self.check_not_tightened(host, port)?;
        let mut pins = self.network.resolve.iter().filter(|pin| pin.port == port);
        let pin = pins.find(|pin| matches!(host, Host::Name(name) if *name == pin.host));
        let pin = pin.map(|pin| pin.address);
        Ok((Grant { host: host.clone(), port, pin, once, loopback: Vec::new() }, decision))
    }

    /// Whether a connection that is open, perhaps to `address`, would still be allowed.
    pub fn uphold(&self, grant: &Grant, address: Option<SocketAddr>) -> Result<(), Decision> {
        if let Some(first) = grant.loopback.first() {
            return self.host_port(first.address()).map(drop);
        }
        self.grant(&grant.host, grant.port, grant.once)?;
        address.map_or(Ok(()), |address| self.approve(grant, address.ip(), |_| false).map(drop))
    }

    /// Whether connecting to this destination tightens the rules.
    pub fn is_private(&self, host: &Host, port: u16) -> bool {
        self.network.private.iter().any(|rule| rule.denies(host, port))
    }

    fn check_not_tightened(&self, host: &Host, port: u16) -> Result<(), Decision> {
        let stays = || self.network.after_private.iter().any(|rule| rule.allows(host, port));
        if self.tightened && !self.is_private(host, port) && !stays() {
            return Err(Decision::refuse(Reason::Tightened, None));
        }
        Ok(())
    }

    /// Whether a granted connection may go to `address`. `is_own` tells whether an address that
    /// looks public belongs to this machine.
    pub fn approve(
        &self,
        grant: &Grant,
        address: IpAddr,
        is_own: impl FnOnce(IpAddr) -> bool,
    ) -> Verdict<Approved> {
        let destination = grant.destination(address);
        let (address, port) = (destination.ip(), destination.port());
        let host = Host::Address(address);
        self.check_not_denied(&host, port)?;
        let allow = |reason, rule| Ok((Approved(destination), Decision::allow(reason, rule)));
        match (classify(address), self.allowing(&host, port)) {
            (Reason::NoSuchAddress, _) => Err(Decision::refuse(Reason::NoSuchAddress, None)),
            _ if grant.pin.is_some() => allow(Reason::Pinned, None),
            (_, Some(rule)) => allow(Reason::AllowRule, Some(rule)),
            _ if grant.once && grant.host == host => allow(Reason::Answered, None),
            (Reason::PublicAddress, None) => {
                if is_own(embedded(address).map_or(address, IpAddr::V4)) {
                    return Err(Decision::refuse(Reason::HostAddress, None));
                }
                allow(Reason::PublicAddress, None)
            }
            (class, None) => Err(Decision::refuse(class, None)),
        }
    }

    /// Where on the host's loopback a connection to `dialled`, on the sandbox's, may go.
    pub fn host_port(&self, dialled: SocketAddr) -> Verdict<Grant> {
        let (address, port) = (dialled.ip(), dialled.port());
        let is_localhost = LOCALHOST.contains(&address);
        let mut addresses = vec![address];
        // `localhost` has two addresses, and the server may be bound to either.
        addresses.extend(LOCALHOST.iter().filter(|other| is_localhost && **other != address));
        let hosts = || addresses.iter().copied().map(Host::Address);
        hosts().try_for_each(|host| self.check_not_denied(&host, port))?;
        let decision = if is_localhost && self.network.host_ports.contains(&port) {
            Decision::allow(Reason::HostPort, None)
        } else if let Some(rule) = hosts().find_map(|host| self.allowing(&host, port)) {
            Decision::allow(Reason::AllowRule, Some(rule))
        } else {
            return Err(Decision::refuse(Reason::NotAllowed, None));
        };
        let host = Host::Address(address).one_localhost();
        self.check_not_tightened(&host, port)?;
        let loopback = addresses.iter().map(|ip| Approved(SocketAddr::new(*ip, port))).collect();
        Ok((Grant { host, port, pin: None, once: false, loopback }, decision))
    }

    fn check_not_denied(&self, host: &Host, port: u16) -> Result<(), Decision> {
        let carried = match host {
            Host::Address(address) => embedded(*address).map(|inner| Host::Address(inner.into())),
            Host::Name(_) => None,
        };
        match self.denying(host, port).or_else(|| self.denying(&carried?, port)) {
            Some(rule) => Err(Decision::refuse(Reason::DenyRule, Some(rule))),
            None => Ok(()),
        }
    }

    fn denying(&self, host: &Host, port: u16) -> Option<&HostRule> {
        self.network.deny.iter().find(|rule| rule.denies(host, port))
    }

    fn allowing(&self, host: &Host, port: u16) -> Option<&HostRule> {
        self.network.allow.iter().find(|rule| rule.allows(host, port))
    }
}

/// Whether the host that a TLS hello or an HTTP request names is the one that was dialled.
pub fn same_name(dialled: &Host, claimed: Option<&Host>) -> Decision {
    match claimed {
        Some(claimed) if claimed.clone().one_localhost() == *dialled => {
            Decision::allow(Reason::SameName, None)
        }
        Some(_) => Decision::refuse(Reason::OtherName, None),
        None => Decision::refuse(Reason::NoName, None),
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_plan::event::Reason::{
        AllowRule, DenyRule, HostAddress, MetadataAddress, NoSuchAddress, NotAllowed,
        PrivateAddress, PublicAddress, ReservedAddress, Tightened,
    };
    use bulkhead_plan::network::Pin;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::network;

    fn reason<T>(verdict: Verdict<T>) -> Reason {
        let allowed = verdict.is_ok();
        let decision = verdict.map_or_else(|refusal| refusal, |(_, decision)| decision);
        assert_eq!(decision.allowed, allowed);
        decision.reason
    }

    #[test]
    fn connections_are_decided_by_host_and_port_and_deny_wins() {
        for (rules, host, port, expected) in [
            ("", "a.test", 443, NotAllowed),
            ("a.test", "a.test", 443, AllowRule),
            ("a.test", "a.test", 22, NotAllowed),
            ("a.test", "x.a.test", 443, NotAllowed),
            ("*.a.test", "x.y.a.test", 80, AllowRule),
            ("*.a.test", "a.test", 80, NotAllowed),
            ("*.a.test", "xa.test", 80, NotAllowed),
            ("x.a.test !*.a.test", "x.a.test", 443, DenyRule),
            ("a.test !a.test:80", "a.test", 80, DenyRule),
            ("a.test !a.test:80", "a.test", 443, AllowRule),
            ("10.0.0.0/8:5432", "10.1.2.3", 5432, AllowRule),
            ("10.0.0.0/8:5432 !10.1.0.0/16", "10.1.2.3", 5432, DenyRule),
            ("[::/0] !10.0.0.0/8", "64:ff9b::10.0.0.1", 80, DenyRule),
            ("0.0.0.0/0", "0.0.0.0", 80, NoSuchAddress),
            ("0.0.0.0/0", "a.test", 80, NotAllowed),
        ] {
            let verdict = Rules::new(network(rules)).connect(&host.parse().unwrap(), port);
            assert_eq!(reason(verdict), expected, "{host}:{port} under {rules}");
        }
    }

    #[test]
    fn a_name_leads_to_an_address_that_is_not_public_only_if_a_rule_covers_it() {
        let own: IpAddr = "11.0.0.1".parse().unwrap();
        for (more, address, expected) in [
            ("", "11.0.0.2", PublicAddress),
            ("", "11.0.0.1", HostAddress),
            ("", "64:ff9b::11.0.0.1", HostAddress),
            ("11.0.0.1", "11.0.0.1", AllowRule),
            ("", "127.0.0.1", HostAddress),
            ("", "::ffff:127.0.0.1", HostAddress),
            ("", "169.254.169.254", MetadataAddress),
            ("", "198.18.32.0", ReservedAddress),
            ("", "10.0.0.1", PrivateAddress),
            ("10.0.0.0/8", "10.0.0.1", AllowRule),
            ("10.0.0.0/8", "::ffff:10.0.0.1", AllowRule),
            ("10.0.0.0/8:22", "10.0.0.1", PrivateAddress),
            ("10.0.0.0/8 !10.0.0.1", "10.0.0.1", DenyRule),
            ("!11.0.0.0/8", "11.0.0.2", DenyRule),
            ("!11.0.0.0/8", "2002:b00:2::1", DenyRule),
            ("0.0.0.0/0", "0.0.0.0", NoSuchAddress),
        ] {
            let rules = Rules::new(network(&format!("a.test {more}")));
            let (grant, _) = rules.connect(&"a.test".parse().unwrap(), 443).unwrap();
            let verdict = rules.approve(&grant, address.parse().unwrap(), |ip| ip == own);
            assert_eq!(reason(verdict), expected, "{address} under {more}");
        }
    }

    #[test]
    fn a_pin_names_its_address_but_grants_nothing() {
        let target: SocketAddr = "127.0.0.1:8443".parse().unwrap();
        let dial = |rules: &str| {
            let mut network = network(rules);
            network.resolve.push(Pin::new("a.test".parse().unwrap(), 443, target));
            let rules = Rules::new(network);
            let (grant, _) = rules.connect(&"a.test".parse().unwrap(), 443)?;
            rules.approve(&grant, target.ip(), |_| true)
        };
        assert_eq!(dial("a.test").unwrap().0.address(), target);
        assert_eq!(reason(dial("")), NotAllowed);
        assert_eq!(reason(dial("a.test !127.0.0.0/8")), DenyRule);
    }

    #[test]
    fn a_host_port_leads_to_that_port_on_loopback_alone() {
        let dial = |rules: &str, dialled: &str| {
            let mut network = network(rules);
            network.host_ports.push(7);
            let verdict = Rules::new(network).host_port(dialled.parse().unwrap());
            let all = verdict.map_err(|refusal| refusal.reason)?.0.loopback;
            Ok(all.iter().map(|one| one.address().to_string()).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(dial("", "[::1]:7"), Ok("[::1]:7 127.0.0.1:7".into()));
        assert_eq!(dial("127.0.0.53:9", "127.0.0.53:9"), Ok("127.0.0.53:9".into()));
        assert_eq!(dial("", "127.0.0.1:8"), Err(NotAllowed));
        assert_eq!(dial("!127.0.0.1", "[::1]:7"), Err(DenyRule));
    }

    #[test]
    fn open_mode_reaches_public_addresses_and_no_others() {
        let mut network = network("!no.test");
        network.unlisted = Unlisted::AllowPublic;
        let rules = Rules::new(network);
        for (host, address, expected) in [
            ("a.test", "11.0.0.2", PublicAddress),
            ("11.0.0.2", "11.0.0.2", PublicAddress),
            ("a.test", "10.0.0.1", PrivateAddress),
            ("169.254.169.254", "169.254.169.254", MetadataAddress),
            ("no.test", "11.0.0.2", DenyRule),
        ] {
            let verdict = rules
                .connect(&host.parse().unwrap(), 22)
                .and_then(|(grant, _)| rules.approve(&grant, address.parse().unwrap(), |_| false));
            assert_eq!(reason(verdict), expected, "{host}");
        }
    }

    #[test]
    fn tightening_leaves_the_private_hosts_and_the_stated_list() {
        let mut network = network("git.test model.test paste.test 127.0.0.1:7");
        network.private.push("git.test".parse().unwrap());
        network.after_private.extend(["model.test", "new.test"].map(|it| it.parse().unwrap()));
        let mut rules = Rules::new(network);
        let connect = |rules: &Rules, host: &str| rules.connect(&host.parse().unwrap(), 443);
        let (open, _) = connect(&rules, "paste.test").unwrap();
        rules.tightened = true;
        assert_eq!(rules.uphold(&open, None).unwrap_err().reason, Tightened);
        assert_eq!(reason(rules.host_port("127.0.0.1:7".parse().unwrap())), Tightened);
        let hosts = ["git.test", "model.test", "paste.test", "new.test"];
        let reasons = hosts.map(|host| reason(connect(&rules, host)));
        assert_eq!(reasons, [AllowRule, AllowRule, Tightened, NotAllowed]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_name_resolves_exactly_if_some_port_is_open(
            rules in r"(!?(a\.test|\*\.test|b\.test)(:[1-3]-[3-6]|:[1-6]|:80|:443)? ){0,6}",
        ) {
            let rules = Rules::new(network(&rules));
            let name: HostName = "a.test".parse().unwrap();
            let host = Host::Name(name.clone());
            let open = (1..=6).chain([80, 443]).any(|port| rules.connect(&host, port).is_ok());
            prop_assert_eq!(rules.lookup(&name).allowed, open);
        }
    }
}
