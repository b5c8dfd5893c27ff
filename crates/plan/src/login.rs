//! Where a stored login's cookies may go. No cookie is ever part of a plan.

use serde::{Deserialize, Serialize};

use crate::host::{Host, HostRule};

/// Cookies in the vault, which the gateway adds to a site's requests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Login {
    /// Its name in the vault.
    pub name: String,
    /// The only destinations that get its cookies. Without a port, 80 and 443.
    pub hosts: Vec<HostRule>,
    /// The cookies that the sandbox gets too, such as a CSRF token that a page's scripts read.
    #[serde(default)]
    pub readable: Vec<String>,
    /// Whether what the site sets goes to the vault. If not, it lasts as long as the gateway.
    pub save: bool,
}

impl Login {
    /// The login of that name, bound to no host.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), hosts: Vec::new(), readable: Vec::new(), save: true }
    }

    /// Whether it is bound to a destination.
    pub fn covers(&self, host: &Host, port: u16) -> bool {
        self.hosts.iter().any(|rule| rule.allows(host, port))
    }
}
