//! What the gateway decided, one event at a time.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::host::{Host, HostRule};

/// One decision, or the end of one connection. Fields that do not apply to its kind are absent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub kind: Kind,
    /// A number that the events of one connection share, unique within a sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection: Option<u64>,
    /// The name or address that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Host>,
    /// The port that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The address on the host's side.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<SocketAddr>,
    /// The DNS record type, such as `AAAA`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub record: Option<String>,
    /// The host that a TLS hello or an HTTP request named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claimed: Option<Host>,
    /// An HTTP request's method.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// Its path and query, cut at 2 KiB. Query values are left out unless the plan asks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The request rule that matched it, such as `deny DELETE example.com /**`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_rule: Option<String>,
    /// A piece of its body, with bytes that are not UTF-8 replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    /// The name of a secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// Where its handle stood, such as `header x-api-key`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<String>,
    /// The name of the login whose cookies a request carries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub login: Option<String>,
    /// What changed in the rules, such as `deny example.com`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<String>,
    /// What was decided.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decision: Option<Decision>,
    /// Bytes relayed out of the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<u64>,
    /// Bytes relayed into the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub received: Option<u64>,
    /// Why a connection did not end cleanly, or what was wrong with a certificate or the proxy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Event {
    /// An event with nothing but its kind.
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            connection: None,
            host: None,
            port: None,
            address: None,
            record: None,
            claimed: None,
            method: None,
            path: None,
            request_rule: None,
            body: None,
            secret: None,
            place: None,
            login: None,
            change: None,
            decision: None,
            sent: None,
            received: None,
            error: None,
        }
    }
}

/// What an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// A DNS query.
    Lookup,
    /// An outbound TCP connection.
    Connect,
    /// An address that a connection's name led to.
    Address,
    /// The server name of a TLS hello.
    ServerName,
    /// An HTTP request that the gateway can see.
    Request,
    /// A piece of the start of a request's body, where the plan asks for those.
    Body,
    /// A secret's handle: its value is sent, or is withheld.
    Secret,
    /// A change to the rules of a running sandbox.
    Change,
    /// A UDP datagram.
    Datagram,
    /// A connection from the host to a published port.
    Publish,
    /// The end of a connection that was allowed.
    Close,
    /// The kernel refused packets faster than they could be recorded.
    Lost,
}

/// Whether something was let through, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decision {
    /// Whether it was let through.
    pub allowed: bool,
    /// Why.
    pub reason: Reason,
    /// The allow or deny rule that matched.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<HostRule>,
}

impl Decision {
    /// Lets something through.
    pub fn allow(reason: Reason, rule: Option<&HostRule>) -> Self {
        Self { allowed: true, reason, rule: rule.cloned() }
    }

    /// Refuses something.
    pub fn refuse(reason: Reason, rule: Option<&HostRule>) -> Self {
        Self { allowed: false, reason, rule: rule.cloned() }
    }
}

/// The ground for a decision. It displays as a few words for a person.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// An allow rule covers it.
    AllowRule,
    /// A pin names the address.
    Pinned,
    /// The address is on the public internet.
    PublicAddress,
    /// The port is a granted host port.
    HostPort,
    /// The port is published.
    Published,
    /// The name is `localhost` or under it, so it stays inside.
    Localhost,
    /// The name in the hello or request is the one that was dialled.
    SameName,
    /// No allow rule covers it.
    NotAllowed,
    /// A deny rule covers it.
    DenyRule,
    /// The query is for no host: a reverse lookup, a service record, or not a name.
    NotAHost,
    /// The address is a placeholder that no lookup returned, or cannot be dialled at all.
    NoSuchAddress,
    /// The address is on a private network.
    PrivateAddress,
    /// The address is the host's own, on loopback or not.
    HostAddress,
    /// The address is link-local.
    LinkLocalAddress,
    /// The address is a cloud's metadata service.
    MetadataAddress,
    /// The address is set aside for another purpose.
    ReservedAddress,
    /// The name in the hello or request is not the one that was dialled.
    OtherName,
    /// The hello or request names no host.
    NoName,
    /// What was sent to port 443 is not a TLS hello.
    NotTls,
    /// What was sent to port 80 is not an HTTP/1 request with only one reading.
    BadRequest,
    /// The request asks for a tunnel.
    Tunnel,
    /// UDP other than DNS is never carried.
    Udp,
    /// The sandbox has too many connections open.
    TooManyConnections,
    /// The sandbox has looked up too many names.
    TooManyNames,
    /// No rule covers it, and the plan lets such destinations through or asks about them.
    Unlisted,
    /// Someone outside was asked.
    Answered,
    /// The sandbox has reached a private host, and this is not among what stays allowed.
    Tightened,
    /// A request rule allows or denies it.
    RequestRule,
    /// The host has request rules, and none allows it.
    NoRequestRule,
    /// Servers differ on what its path means.
    BadPath,
    /// The server's certificate could not be verified.
    BadCertificate,
    /// The handle is where its secret belongs.
    Bound,
    /// The handle is somewhere else, so it is passed on as it is.
    Misplaced,
    /// The secret was removed, or cannot be read.
    Revoked,
    /// The handle's time is over.
    Expired,
    /// The handle's requests are used up.
    BudgetSpent,
    /// The handle is used faster than its rate.
    RateLimited,
    /// The value cannot be put into this request.
    Unusable,
    /// The login is not over TLS, and the secret demands that.
    NeedsTls,
    /// The client of an inspected port did not speak first.
    OtherProtocol,
    /// The caller's proxy refused the connection, or cannot be reached.
    Proxy,
    /// The cookies that a site has set could not be written to the vault.
    NotSaved,
}

impl fmt::Display for Reason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::AllowRule => "allowed by a rule",
            Self::Pinned => "a pinned address",
            Self::PublicAddress => "a public address",
            Self::HostPort => "a granted host port",
            Self::Published => "a published port",
            Self::Localhost => "the sandbox's own loopback",
            Self::SameName => "names the host that was dialled",
            Self::NotAllowed => "not allowed",
            Self::DenyRule => "denied by a rule",
            Self::NotAHost => "not a lookup of a host",
            Self::NoSuchAddress => "not the address of any host",
            Self::PrivateAddress => "a private address",
            Self::HostAddress => "an address of this machine",
            Self::LinkLocalAddress => "a link-local address",
            Self::MetadataAddress => "a cloud metadata address",
            Self::ReservedAddress => "a reserved address",
            Self::OtherName => "names another host",
            Self::NoName => "names no host",
            Self::NotTls => "not TLS",
            Self::BadRequest => "malformed or ambiguous HTTP",
            Self::Tunnel => "CONNECT tunnels are not carried",
            Self::Udp => "UDP is not carried",
            Self::TooManyConnections => "too many open connections",
            Self::TooManyNames => "too many names looked up",
            Self::Unlisted => "unlisted hosts are open",
            Self::Answered => "decided at the prompt",
            Self::Tightened => "closed since the sandbox reached a private host",
            Self::RequestRule => "a request rule matches it",
            Self::NoRequestRule => "no request rule allows it",
            Self::BadPath => "its path can be read in two ways",
            Self::BadCertificate => "the server's certificate cannot be verified",
            Self::Bound => "the secret is bound to this host",
            Self::Misplaced => "its handle was not swapped there",
            Self::Revoked => "the secret was revoked",
            Self::Expired => "the secret's handle has expired",
            Self::BudgetSpent => "the secret's budget of requests is spent",
            Self::RateLimited => "the secret is used faster than its rate",
            Self::Unusable => "the secret cannot be used in this request",
            Self::NeedsTls => "the login is not over TLS; use TLS, or set `database_tls = false`",
            Self::OtherProtocol => {
                "only HTTP, PostgreSQL and Redis pass where a secret or a rule applies"
            }
            Self::Proxy => "the proxy failed",
            Self::NotSaved => "the login's new cookies could not be saved",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_one_flat_object_without_its_absent_fields() {
        let mut event = Event::new(Kind::Connect);
        event.host = Some("a.test".parse().unwrap());
        event.port = Some(22);
        event.decision = Some(Decision::refuse(Reason::DenyRule, Some(&"*.test".parse().unwrap())));
        let json = r#"{"kind":"connect","host":"a.test","port":22,"decision":{"allowed":false,"reason":"deny_rule","rule":"*.test"}}"#;
        assert_eq!(serde_json::to_string(&event).unwrap(), json);
        assert_eq!(serde_json::from_str::<Event>(json).unwrap(), event);
    }
}
