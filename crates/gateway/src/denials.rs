//! Sums up a run's refusals for a person.

use std::io;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard};

use bulkhead_plan::event::{Decision, Event, Kind, Reason};
use bulkhead_plan::host::Host;
use bulkhead_plan::report::Denied;
use bulkhead_plan::secret::Secret;
use bulkhead_plan::sync::lock;

use crate::{Sink, blocked, verify};

/// Different refusals that are kept. Further ones are only counted.
const ENTRIES: usize = 64;

/// A [`Sink`] that keeps each different refusal once, with a count, in bounded memory.
#[derive(Debug, Default)]
pub struct Denials(Mutex<Tally>);

#[derive(Debug, Default)]
struct Tally {
    entries: Vec<Entry>,
    overflow: u64,
    lost: bool,
    /// The entry of the last refused lookup.
    last_lookup: Option<usize>,
}

#[derive(Debug)]
struct Entry {
    denied: Denied,
    /// Refusals that were not lookups or were for `A`; for `AAAA`; and for other records. One
    /// attempt by a program asks for several types, so the largest is the number of attempts.
    counts: [u64; 3],
    is_lookup: bool,
}

impl Denials {
    /// No refusals yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The refusals so far, in the order of their first occurrence.
    pub fn summary(&self) -> Vec<Denied> {
        let tally = self.tally();
        let mut summary: Vec<_> = tally.entries.iter().filter_map(Entry::shown).collect();
        if tally.overflow > 0 || tally.lost {
            let reason = if tally.lost { "too many to count" } else { "too many to list" };
            let mut rest = Denied::new("other destinations".into(), reason.into(), None);
            rest.count = tally.overflow.max(1);
            summary.push(rest);
        }
        summary
    }

    /// The same, and then starts afresh.
    pub fn take(&self) -> Vec<Denied> {
        Self(Mutex::new(std::mem::take(&mut self.tally()))).summary()
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        lock(&self.0)
    }
}

impl Sink for Denials {
    fn record(&self, event: Event) -> io::Result<()> {
        match (&event.decision, event.kind) {
            (_, Kind::Lost) => match event.error {
                Some(error) => {
                    let reason = format!("the gateway failed: {error}");
                    self.tally().add(Denied::new("all hosts".into(), reason, None), None);
                }
                None => self.tally().lost = true,
            },
            // A name may have other addresses. If it has none, its connection is refused too.
            (_, Kind::Address) => {}
            // A model's conversation quotes handles all the time.
            (_, Kind::Secret) if event.place.as_deref() == Some(Secret::IN_BODY) => {}
            // What a blocked page adds to the refusal of its connection, or of its lookup.
            (Some(decision), Kind::Request) if blocked::explains(decision) => {}
            (Some(decision), Kind::Connect)
                if blocked::explains(decision) && self.tally().has_lookup_for(&event) => {}
            (Some(decision), _) if !decision.allowed && decision.reason != Reason::NotAHost => {
                self.tally().add(describe(&event, decision), event.record.as_deref());
            }
            _ => {}
        }
        Ok(())
    }
}

impl Tally {
    fn has_lookup_for(&self, event: &Event) -> bool {
        let (Some(Host::Name(name)), Some(80 | 443)) = (&event.host, event.port) else {
            return false;
        };
        self.entries.iter().any(|entry| entry.is_lookup && entry.denied.target == name.as_str())
    }

    fn add(&mut self, denied: Denied, record: Option<&str>) {
        let column = match record {
            None | Some("A") => 0,
            Some("AAAA") => 1,
            Some(_) => 2,
        };
        let same = |entry: &Entry| entry.denied == denied;
        let mut index = self.entries.iter().position(same);
        if index.is_none() && record.is_some() && self.merge_search_attempt(&denied, column) {
            return;
        }
        if index.is_none() && self.entries.len() < ENTRIES {
            index = Some(self.entries.len());
            self.entries.push(Entry { denied, counts: [0; 3], is_lookup: record.is_some() });
        }
        match index {
            Some(index) => self.entries[index].counts[column] += 1,
            None => self.overflow += u64::from(column == 0),
        }
        if record.is_some() {
            self.last_lookup = index;
        }
    }

    /// A resolver with a search list tries `name.suffix` just before or after `name`. Only the
    /// shorter is what the program asked for.
    fn merge_search_attempt(&mut self, denied: &Denied, column: usize) -> bool {
        let Some(last) = self.last_lookup.and_then(|index| self.entries.get_mut(index)) else {
            return false;
        };
        let extends = |long: &Denied, short: &Denied| {
            long.target.strip_prefix(&short.target).is_some_and(|rest| rest.starts_with('.'))
        };
        if extends(&last.denied, denied) && last.counts.iter().all(|count| *count <= 1) {
            last.denied = denied.clone();
            last.counts = [0; 3];
            last.counts[column] = 1;
            return true;
        }
        extends(denied, &last.denied)
    }
}

impl Entry {
    fn shown(&self) -> Option<Denied> {
        // `/etc/hosts` has only an IPv4 address for the sandbox's own name, so libc asks for more.
        if self.is_lookup && self.counts[0] == 0 && !self.denied.target.contains('.') {
            return None;
        }
        let mut denied = self.denied.clone();
        denied.count = self.counts.into_iter().max()?;
        Some(denied)
    }
}

fn describe(event: &Event, decision: &Decision) -> Denied {
    let target = match (decision.reason, &event.host, event.port) {
        (Reason::TooManyNames, ..) => "further names".into(),
        (Reason::TooManyConnections, ..) | (_, None, _) => "further connections".into(),
        (_, Some(host), Some(port)) => format!("{host}:{port}"),
        (_, Some(host), None) => host.to_string(),
    };
    let mut reason = match (&decision.rule, &event.claimed, event.kind) {
        (Some(rule), ..) => format!("denied by the rule {rule}"),
        (_, Some(claimed), Kind::ServerName) => format!("the TLS server name was {claimed}"),
        (_, Some(claimed), _) => format!("the request was for {claimed}"),
        (_, None, Kind::ServerName) if decision.reason == Reason::NoName => {
            "the TLS hello names no host".into()
        }
        (_, None, _) if decision.reason == Reason::NoName => "the request names no host".into(),
        _ => decision.reason.to_string(),
    };
    if let Some(rule) =
        event.request_rule.as_ref().filter(|_| decision.reason == Reason::RequestRule)
    {
        reason = format!("denied by the rule `{rule}`");
    }
    if let Some(problem) = &event.error {
        reason = format!("{reason}: {problem}");
    }
    match (&event.secret, &event.place, event.method.as_ref().zip(event.path.as_ref())) {
        (Some(secret), Some(place), _) => reason = format!("{secret} in {place}: {reason}"),
        (Some(secret), ..) => reason = format!("{secret}: {reason}"),
        (.., Some((method, path))) => reason = format!("{method} {path:.80}: {reason}"),
        _ => {}
    }
    let resolved = event.address.filter(|_| event.kind == Kind::Connect);
    if let Some(address) = resolved {
        reason = format!("it resolves to {}, {reason}", address.ip());
    }
    let flag = match decision.reason {
        Reason::NotAllowed => Some(allow_flag(&target)),
        Reason::BadCertificate if event.error.as_deref() == Some(verify::UNKNOWN_ISSUER) => {
            Some("--ca FILE".into())
        }
        Reason::PrivateAddress
        | Reason::HostAddress
        | Reason::LinkLocalAddress
        | Reason::MetadataAddress
        | Reason::ReservedAddress => resolved.map(address_flag),
        _ => None,
    };
    Denied::new(target, reason, flag)
}

fn address_flag(address: SocketAddr) -> String {
    allow_flag(&format!("{}:{}", Host::Address(address.ip()), address.port()))
}

pub fn allow_flag(rule: &str) -> String {
    match rule.chars().next() {
        // A shell would read the brackets as a pattern, and the parser the dash as a flag.
        Some('[') => format!("--allow '{rule}'"),
        Some('-') => format!("--allow={rule}"),
        _ => format!("--allow {rule}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(kind: Kind, host: &str, reason: Reason) -> Event {
        let mut event = Event::new(kind);
        event.host = host.parse().ok();
        event.port = (kind != Kind::Lookup).then_some(443);
        event.decision = Some(Decision::refuse(reason, None));
        event
    }

    /// Lookups, written as `name/TYPE`.
    fn lookups(queries: &str) -> impl Iterator<Item = Event> {
        queries.split_whitespace().map(|query| {
            let (name, record) = query.split_once('/').unwrap();
            let mut event = refusal(Kind::Lookup, name, Reason::NotAllowed);
            event.record = Some(record.into());
            event
        })
    }

    fn summary(events: impl IntoIterator<Item = Event>) -> Vec<Denied> {
        let denials = Denials::new();
        events.into_iter().for_each(|event| denials.record(event).unwrap());
        denials.summary()
    }

    #[test]
    fn a_resolvers_several_queries_are_one_attempt() {
        for (queries, expected) in [
            ("a.test/A a.test/AAAA a.test/HTTPS", "a.test*1"),
            ("a.test/AAAA a.test/A b.test/A a.test/A a.test/AAAA", "a.test*2 b.test*1"),
            ("a.test/TXT", "a.test*1"),
            ("a.test/A a.test/AAAA a.test.corp.test/A a.test.corp.test/AAAA", "a.test*1"),
            ("db.corp.test/A db.corp.test/AAAA db/A db/AAAA", "db*1"),
            ("a.test/A x.a.test/A", "a.test*1 x.a.test*1"),
            ("sandbox/AAAA", ""),
        ] {
            let entries = summary(lookups(queries)).into_iter();
            let shown: Vec<_> = entries.map(|it| format!("{}*{}", it.target, it.count)).collect();
            assert_eq!(shown.join(" "), expected, "{queries}");
        }
    }

    #[test]
    fn a_flag_is_given_only_where_it_would_help() {
        let mut private = refusal(Kind::Connect, "a.test", Reason::PrivateAddress);
        private.address = "10.0.0.5:443".parse().ok();
        for (event, flag) in [
            (refusal(Kind::Lookup, "a.test", Reason::NotAllowed), Some("--allow a.test")),
            (refusal(Kind::Connect, "a.test", Reason::NotAllowed), Some("--allow a.test:443")),
            (
                refusal(Kind::Connect, "fd00::1", Reason::NotAllowed),
                Some("--allow '[fd00::1]:443'"),
            ),
            (private, Some("--allow 10.0.0.5:443")),
            (refusal(Kind::Connect, "a.test", Reason::DenyRule), None),
            (refusal(Kind::ServerName, "a.test", Reason::OtherName), None),
            (refusal(Kind::Datagram, "a.test", Reason::Udp), None),
        ] {
            assert_eq!(summary([event])[0].flag.as_deref(), flag);
        }
    }

    #[test]
    fn what_did_not_stop_the_program_is_left_out() {
        let mut allowed = Event::new(Kind::Connect);
        allowed.decision = Some(Decision::allow(Reason::AllowRule, None));
        let reverse = refusal(Kind::Lookup, "1.2.0.192.in-addr.arpa", Reason::NotAHost);
        let one_of_several = refusal(Kind::Address, "a.test", Reason::PrivateAddress);
        assert_eq!(summary([allowed, reverse, one_of_several, Event::new(Kind::Close)]), []);
    }

    #[test]
    fn a_flood_is_counted_and_not_kept() {
        let queries: String = (0..1000).map(|n| format!("n{n}.test/A n{n}.test/AAAA ")).collect();
        let summary = summary(lookups(&queries));
        assert_eq!(summary.len(), ENTRIES + 1);
        assert_eq!(summary.iter().map(|denied| denied.count).sum::<u64>(), 1000);
    }
}
