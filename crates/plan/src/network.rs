//! A sandbox's network grants.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::host::{Host, HostName, HostRule};
use crate::login::Login;
use crate::request::RequestRule;
use crate::secret::Secret;

/// What a sandbox may reach, and what may reach it. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Network {
    /// Destinations that may be dialled, with presets expanded.
    pub allow: Vec<HostRule>,
    /// Exceptions to `allow`. They always win.
    pub deny: Vec<HostRule>,
    /// Addresses to dial in place of a lookup. A pin grants nothing.
    pub resolve: Vec<Pin>,
    /// PEM files of further certificate authorities to trust.
    pub ca: Vec<PathBuf>,
    /// Ports inside that the host can reach.
    pub publish: Vec<Publish>,
    /// Ports on the host's loopback that appear on the sandbox's loopback.
    pub host_ports: Vec<u16>,
    /// What becomes of a destination that no rule covers.
    pub unlisted: Unlisted,
    /// Rules for HTTP requests. They grant no connection: their hosts are in `allow` too.
    pub rules: Vec<RequestRule>,
    /// Secrets that the sandbox may use. Their hosts are in `allow` too.
    pub secrets: Vec<Secret>,
    /// Whether every name is inspected on ports 80 and 443, and not only those that need it.
    pub inspect_all: bool,
    /// Whether `inspect_all` also covers addresses and the other ports. No policy sets it.
    #[serde(default)]
    pub inspect_every_port: bool,
    /// Whether the proxy in the caller's environment is passed over.
    pub ignore_proxy: bool,
    /// Destinations whose data must stay in. Without a port, every port.
    pub private: Vec<HostRule>,
    /// What stays allowed, besides `private`, once the sandbox has connected to one of those.
    pub after_private: Vec<HostRule>,
    /// Whether events have the values of query parameters.
    pub record_queries: bool,
    /// Whether events have the start of each visible request's body.
    pub record_bodies: bool,
    /// Stored logins that the sandbox may use. Their hosts are in `allow` too.
    #[serde(default)]
    pub logins: Vec<Login>,
    /// Whether a browser that is sent to a refused host gets a page that says so.
    #[serde(default)]
    pub blocked_pages: bool,
}

impl Network {
    /// Whether the sandbox may connect to anything outside.
    pub fn reaches_out(&self) -> bool {
        !self.allow.is_empty() || !self.host_ports.is_empty() || self.unlisted != Unlisted::Refuse
    }

    /// The request rules for a destination.
    pub fn rules_for(&self, host: &Host, port: u16) -> impl Iterator<Item = &RequestRule> {
        self.rules.iter().filter(move |rule| rule.host.allows(host, port))
    }

    /// The secrets that are bound to a destination.
    pub fn secrets_for(&self, host: &Host, port: u16) -> impl Iterator<Item = &Secret> {
        self.secrets.iter().filter(move |it| it.hosts.iter().any(|rule| rule.allows(host, port)))
    }

    /// The login that is bound to a destination.
    pub fn login_for(&self, host: &Host, port: u16) -> Option<&Login> {
        self.logins.iter().find(|login| login.covers(host, port))
    }

    /// Whether the gateway opens the TLS to a destination.
    pub fn inspects(&self, host: &Host, port: u16) -> bool {
        let is_web = matches!((host, port), (Host::Name(_), 80 | 443));
        (self.inspect_all && (self.inspect_every_port || is_web))
            || self.rules_for(host, port).next().is_some()
            || self.secrets_for(host, port).next().is_some()
            || self.login_for(host, port).is_some()
    }

    /// Whether it does so for any destination.
    pub fn inspects_any(&self) -> bool {
        self.inspect_all
            || !self.rules.is_empty()
            || !self.secrets.is_empty()
            || !self.logins.is_empty()
    }
}

/// What becomes of a destination that neither an allow rule nor a deny rule covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Unlisted {
    /// It is refused.
    #[default]
    Refuse,
    /// It is allowed on any port, if its address is public.
    AllowPublic,
    /// Its connection waits for an answer from outside.
    Ask,
}

/// `--resolve HOST:PORT=ADDR:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pin {
    /// The name that the sandbox dials.
    pub host: HostName,
    /// The port that it dials.
    pub port: u16,
    /// Where the gateway connects.
    pub address: SocketAddr,
}

impl Pin {
    /// Sends `host:port` to `address`.
    pub fn new(host: HostName, port: u16, address: SocketAddr) -> Self {
        Self { host, port, address }
    }
}

/// `--publish HOSTPORT:PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Publish {
    /// The port on the host's loopback.
    pub host_port: u16,
    /// The port on the sandbox's loopback.
    pub port: u16,
}

impl Publish {
    /// Forwards the host's `host_port` to the sandbox's `port`.
    pub fn new(host_port: u16, port: u16) -> Self {
        Self { host_port, port }
    }
}
