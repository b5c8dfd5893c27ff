//! What the gateway takes from its caller before the sandbox starts.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use bulkhead_plan::Network;
use bulkhead_plan::network::Unlisted;
use bulkhead_vault::{Lease, Vault};
use rustls::pki_types::CertificateDer;

use crate::Error;
use crate::inspect::Authority;
use crate::proxy::Proxies;
use crate::secrets::Secrets;
use crate::verify::Verifier;

/// The facts about the caller that secrets, certificates and the proxy depend on.
#[non_exhaustive]
pub struct Caller<'a> {
    /// Looks up one of the caller's variables.
    pub variable: &'a dyn Fn(&str) -> Option<OsString>,
    /// Where stored secrets are.
    pub vault: Option<Vault>,
    /// The PEM files that may hold the system's roots. The first that exists is used.
    pub system_roots: Vec<PathBuf>,
    /// The certificates in the plan's `ca` files.
    pub authorities: Vec<CertificateDer<'static>>,
    /// Secrets from the same sandbox's last gateway. They keep their handles and budgets.
    pub leases: Vec<Arc<Lease>>,
}

impl<'a> Caller<'a> {
    /// A caller with these variables, no vault, and nothing that it trusts.
    pub fn new(variable: &'a dyn Fn(&str) -> Option<OsString>) -> Self {
        let (vault, system_roots, authorities, leases) = Default::default();
        Self { variable, vault, system_roots, authorities, leases }
    }
}

/// All of it is read now, so nothing that the sandbox writes later can change it.
#[derive(Default)]
pub struct Setup {
    pub secrets: Secrets,
    pub authority: Option<Box<Authority>>,
    pub verifier: Verifier,
    pub proxies: Proxies,
}

impl Setup {
    pub fn new(network: &Network, caller: Caller<'_>) -> Result<Self, Error> {
        let mut setup = Self { secrets: Secrets::open(network, &caller)?, ..Self::default() };
        if !network.ignore_proxy {
            let in_use = !network.allow.is_empty() || network.unlisted != Unlisted::Refuse;
            match Proxies::read(caller.variable) {
                Ok(proxies) => setup.proxies = proxies,
                Err(error) if in_use => return Err(error),
                // A rule that is added later must not find a way around the proxy.
                Err(_) => setup.proxies = Proxies::unusable(),
            }
        }
        if network.inspects_any() || network.blocked_pages {
            setup.authority = Some(Box::new(Authority::new().map_err(Error::Start)?));
        }
        if network.inspects_any() || setup.proxies.use_tls() {
            setup.verifier = Verifier::new(caller);
        }
        Ok(setup)
    }
}
