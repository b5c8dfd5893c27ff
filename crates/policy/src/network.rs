//! Host rules, pins and ports.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use bulkhead_plan::host::{Host, HostPattern, HostRule, InvalidHost};
use bulkhead_plan::network::{Pin, Publish};

use crate::Preset;
use crate::error::quote;

/// One entry of `allow` or `deny`, with a preset expanded.
pub(crate) fn rules(text: &str) -> Result<Vec<HostRule>, String> {
    let rule = |text: &str| text.parse().map_err(|error: InvalidHost| error.to_string());
    match text.strip_prefix('@') {
        Some(name) => Preset::named(name)?.rules.iter().map(|text| rule(text)).collect(),
        None if Preset::ALL.iter().any(|preset| preset.name == text) => Err(format!(
            "did you mean the preset `@{text}`? For a host of that name, write `{text}.`"
        )),
        None => Ok(vec![one_localhost(rule(text)?)]),
    }
}

/// The same for hosts that will be inspected. A preset's ssh port would stop working, so it is
/// left out.
pub(crate) fn inspected(text: &str) -> Result<Vec<HostRule>, String> {
    let mut rules = rules(text)?;
    rules.retain(|rule| !text.starts_with('@') || rule.ports != Some((22, 22)));
    Ok(rules)
}

/// `localhost` is never looked up, so a rule for that name would match nothing.
fn one_localhost(mut rule: HostRule) -> HostRule {
    if matches!(&rule.pattern, HostPattern::Name(name) if name.as_str() == "localhost") {
        rule.pattern = HostPattern::Addresses(IpAddr::from(Ipv4Addr::LOCALHOST).into());
    }
    rule
}

/// Whether the deny rules leave nothing of `allow`.
pub(crate) fn cancelled<'a>(allow: &HostRule, deny: impl Iterator<Item = &'a HostRule>) -> bool {
    let mut closed: Vec<_> = deny
        .filter(|deny| includes(&deny.pattern, &allow.pattern))
        .map(|deny| deny.ports.unwrap_or((1, u16::MAX)))
        .collect();
    closed.sort_unstable();
    allow.allowed_ports().into_iter().all(|(first, last)| {
        let first_open = closed.iter().fold(u32::from(first), |open, &(from, to)| {
            if u32::from(from) <= open { open.max(u32::from(to) + 1) } else { open }
        });
        first_open > last.into()
    })
}

/// Whether every host of `inner` is one of `outer`.
pub(crate) fn includes(outer: &HostPattern, inner: &HostPattern) -> bool {
    match (outer, inner) {
        (HostPattern::Addresses(outer), HostPattern::Addresses(inner)) => outer.contains(inner),
        _ if outer == inner => true,
        (HostPattern::Under(parent), HostPattern::Name(name) | HostPattern::Under(name)) => {
            name.as_str().strip_suffix(parent.as_str()).is_some_and(|rest| rest.ends_with('.'))
        }
        _ => false,
    }
}

/// Reads `HOST:PORT=ADDR:PORT`.
pub(crate) fn pin(text: &str) -> Result<Pin, String> {
    let malformed = || {
        format!("{} is not HOST:PORT=ADDR:PORT, as in example.com:443=127.0.0.1:8443", quote(text))
    };
    let (name, address) = text.split_once('=').ok_or_else(malformed)?;
    let (host, dialled) = name.trim().rsplit_once(':').ok_or_else(malformed)?;
    let Host::Name(host) = host.parse().map_err(|error: InvalidHost| error.to_string())? else {
        return Err(format!("{} is an address; only a name can be pinned", quote(host)));
    };
    let address: SocketAddr = address.trim().parse().map_err(|_| malformed())?;
    let ip = address.ip().to_canonical();
    if address.port() == 0 || ip.is_unspecified() || ip.is_multicast() {
        return Err(format!("{} cannot be dialled", quote(address)));
    }
    let address = if ip.is_ipv4() { SocketAddr::new(ip, address.port()) } else { address };
    Ok(Pin::new(host, port(dialled)?, address))
}

/// Reads `HOSTPORT:PORT` or `PORT`.
pub(crate) fn publish(text: &str) -> Result<Publish, String> {
    let (outside, inside) = text.split_once(':').unwrap_or((text, text));
    if inside.contains(':') {
        let shown = quote(text);
        return Err(format!("{shown} is not HOSTPORT:PORT; the host's end is always loopback"));
    }
    Ok(Publish::new(port(outside)?, port(inside)?))
}

pub(crate) fn port(text: &str) -> Result<u16, String> {
    match text.trim().parse() {
        Ok(port @ 1..) => Ok(port),
        _ => Err(format!("{} is not a port from 1 to 65535", quote(text))),
    }
}
