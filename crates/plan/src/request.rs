//! Rules for the HTTP requests to a host.

use serde::{Deserialize, Serialize};

use crate::host::HostRule;

/// Allows or denies requests. A host with an allow rule takes only the requests that one matches,
/// and a deny rule always wins.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RequestRule {
    /// The hosts and ports. Without a port, 80 and 443.
    pub host: HostRule,
    /// What happens to a request that matches.
    pub action: Action,
    /// Methods in upper case. None means all.
    pub methods: Vec<String>,
    /// Globs for the decoded path, in which `*` stops at `/` and a `**` segment stands for any
    /// number of segments. None means all.
    pub paths: Vec<String>,
}

impl RequestRule {
    /// A rule that allows every request to `host`.
    pub fn new(host: HostRule) -> Self {
        Self { host, action: Action::Allow, methods: Vec::new(), paths: Vec::new() }
    }
}

impl std::fmt::Display for RequestRule {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let list = |items: &[String], all: &str| match items {
            [] => all.to_owned(),
            _ => items.join(","),
        };
        let action = if self.action == Action::Allow { "allow" } else { "deny" };
        let (methods, paths) = (list(&self.methods, "*"), list(&self.paths, "/**"));
        write!(out, "{action} {methods} {} {paths}", self.host)
    }
}

/// What a rule does with the requests that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// Lets them through, unless a deny rule matches too.
    Allow,
    /// Refuses them.
    Deny,
}
