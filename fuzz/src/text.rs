//! Hosts, and the other short texts that a client writes.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use bulkhead_gateway::explain;
use bulkhead_image::{Digest, Reference};
use bulkhead_plan::host::{Host, HostName, HostRule};
use bulkhead_plan::text::{ascii_json, write_safely};
use bulkhead_plan::{Network, Screen};
use bulkhead_vault::Import;
use serde_json::Value;

use crate::{accepted, assert_printable, texts};

/// Parses `text`. The way that it is shown reads back as the same.
#[track_caller]
fn stable<T: FromStr<Err: Display> + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    let value: T = accepted(text.parse())?;
    assert_eq!(value.to_string().parse().ok().as_ref(), Some(&value), "as {value}");
    Some(value)
}

/// A rule and a host. Each is stable, and deny wins. Nothing is dialled.
pub fn hosts(input: &[u8]) -> Option<()> {
    let [rule, host] = texts(input)?[..] else { return None };
    if let Some(name) = stable::<HostName>(host) {
        let is_plain = |it: u8| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.');
        assert!(name.as_str().len() <= 253 && name.as_str().bytes().all(is_plain));
        assert_eq!(name.as_str().parse(), Ok(Host::Name(name)));
    }
    let (rule, host) = stable::<HostRule>(rule).zip(stable::<Host>(host))?;
    let port = rule.ports.map_or(443, |(first, _)| first);
    let mut network = Network::default();
    network.allow.push(rule);
    let is_allowed = explain(&network, &host, port).decision.allowed;
    network.deny.clone_from(&network.allow);
    assert!(!explain(&network, &host, port).decision.allowed);
    is_allowed.then_some(())
}

/// Sizes, durations, ports, screens and the names of images, and the escaping of any text.
pub fn words(input: &[u8]) -> Option<()> {
    let mut shown = String::new();
    write_safely(input, &mut shown);
    shown.replace("\r\n", "\n").split(['\n', '\t']).for_each(assert_printable);

    let text = str::from_utf8(input).ok()?;
    let json = ascii_json(Value::from(text).to_string());
    assert!(json.is_ascii() && serde_json::from_str::<String>(&json).unwrap() == text);
    let size = bulkhead_policy::bytes(text).ok().flatten().map(|size| {
        assert_eq!(bulkhead_policy::bytes(&size.to_string()), Ok(Some(size)));
    });
    let time = bulkhead_policy::duration(text).ok().flatten().map(|time| {
        assert_eq!(bulkhead_policy::duration(&format!("{}ms", time.as_millis())), Ok(Some(time)));
    });
    let ports = bulkhead_policy::publish(text).ok().map(|it| assert_ne!(it.port, 0));
    let names = stable::<Reference>(text).map(drop).or(stable::<Digest>(text).map(drop));
    size.or(time).or(ports).or(names).or(stable::<Screen>(text).map(drop))
}

/// A browser's export. Each cookie is the site's, and fits in a header.
pub fn cookies(input: &[u8]) -> Option<()> {
    for cookie in accepted(Import::read(input, &["a.test".parse().unwrap()]))?.cookies {
        assert!(cookie.check().is_ok() && cookie.is_within("a.test"), "{cookie:?}");
    }
    Some(())
}
