//! Says what the gateway would do with a connection, without making one.

use std::net::SocketAddr;

use bulkhead_plan::Network;
use bulkhead_plan::endpoint::host_listeners;
use bulkhead_plan::event::{Decision, Reason};
use bulkhead_plan::host::{Host, HostRule};
use bulkhead_plan::request::RequestRule;

use crate::decide::{Rules, Source};
use crate::denials::allow_flag;

/// The decision for one destination, and what goes with it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// Whether a connection is let through, and by which rule. A name's addresses are not known
    /// here, and are judged when it is dialled.
    pub decision: Decision,
    /// The flag that would allow it, where one would.
    pub flag: Option<String>,
    /// The address that is dialled in place of a lookup.
    pub pin: Option<SocketAddr>,
    /// Whether the gateway opens its TLS and reads its requests.
    pub inspected: bool,
    /// The request rules that apply.
    pub request_rules: Vec<RequestRule>,
    /// The names of the secrets that are bound to it.
    pub secrets: Vec<String>,
    /// The name of the login that is bound to it.
    pub login: Option<String>,
    /// Whether reaching it tightens the sandbox's egress.
    pub private: bool,
    /// Whether it is refused once egress has been tightened.
    pub closes_after_private: bool,
}

/// Explains the decision for `host` and `port` with the gateway's own rules. It does no I/O.
pub fn explain(network: &Network, host: &Host, port: u16) -> Explanation {
    let host = &host.clone().one_localhost();
    let mut rules = Rules::new(network.clone());
    let listeners = host_listeners(network);
    let judge = |rules: &Rules| {
        let (grant, decision) = match host {
            Host::Address(ip) if ip.is_loopback() => {
                let dialled = SocketAddr::new(*ip, port);
                let verdict = rules.host_port(dialled)?;
                let listens = listeners.contains(&dialled);
                listens.then_some(verdict).ok_or(Decision::refuse(Reason::NotAllowed, None))?
            }
            _ => rules.connect(host, port)?,
        };
        if let Source::Known(address) = grant.source() {
            rules.approve(&grant, address, |_| false)?;
        }
        Ok((grant.pin(), decision))
    };
    let (pin, decision) = judge(&rules).unwrap_or_else(|refusal| (None, refusal));
    rules.tightened = !network.private.is_empty();
    let flag = (decision.reason == Reason::NotAllowed).then(|| match host {
        Host::Address(ip) if ip.is_loopback() => format!("--host-port {port}"),
        _ => allow_flag(&HostRule::exactly(host, port).to_string()),
    });
    Explanation {
        flag,
        pin,
        inspected: decision.allowed && network.inspects(host, port),
        request_rules: network.rules_for(host, port).cloned().collect(),
        secrets: network.secrets_for(host, port).map(|secret| secret.name.clone()).collect(),
        login: network.login_for(host, port).map(|login| login.name.clone()),
        private: rules.is_private(host, port),
        closes_after_private: decision.allowed && judge(&rules).is_err(),
        decision,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::network;

    #[test]
    fn a_refusal_comes_with_the_flag_that_would_lift_it() {
        let network = network("a.test *.w.test !no.w.test 127.0.0.1:7");
        for (host, port, reason, flag) in [
            ("a.test", 443, Reason::AllowRule, None),
            ("a.test", 22, Reason::NotAllowed, Some("--allow a.test:22")),
            ("no.w.test", 443, Reason::DenyRule, None),
            ("localhost", 7, Reason::AllowRule, None),
            ("::1", 8, Reason::NotAllowed, Some("--host-port 8")),
        ] {
            let found = explain(&network, &host.parse().unwrap(), port);
            assert_eq!((found.decision.reason, found.flag.as_deref()), (reason, flag), "{host}");
        }
    }
}
