//! Wires a sandbox to its gateway.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bulkhead_gateway::{Caller, Denials, Gateway, Inside, Prepared};
use bulkhead_jail::SocketSource;
use bulkhead_plan::Plan;
use bulkhead_plan::endpoint::Endpoint;
use bulkhead_plan::report::Denied;
use bulkhead_sys::signal::Signals;
use bulkhead_vault::Vault;

use crate::Home;
use crate::error::{Error, Result};
use crate::files::{self, View};

/// A sandbox's gateway, from before the sandbox stands until after it has gone.
#[derive(Debug)]
pub struct Network {
    prepared: Option<Prepared>,
    gateway: Option<Gateway>,
    denials: Arc<Denials>,
}

impl Network {
    /// Does all that can fail before the start, and adds what the sandbox must see.
    pub fn prepare(plan: &Plan, view: &mut View) -> Result<Self> {
        let mut trusted = files::read_authorities(&plan.network.ca)?;
        let mut caller = Caller::new(&|name| std::env::var_os(name));
        caller.vault = Home::find().map(|home| Vault::at(home.path().join(Vault::FOLDER)));
        caller.system_roots = files::SYSTEM_BUNDLES.map(Into::into).into();
        caller.authorities = trusted.clone();
        let prepared = Gateway::prepare(&plan.network, caller)?;

        for (variable, text) in &plan.env {
            if let Some(secret) = prepared.secret_in(&text.to_string_lossy()) {
                return Err(Error::Refused(format!(
                    "${variable} would carry the value of the secret {secret} into the sandbox; \
                     do not pass or set it"
                )));
            }
        }
        prepared.handles().for_each(|(name, handle)| view.set(name, handle));
        trusted.extend(prepared.authority().cloned());
        files::trust(view, &trusted);
        Ok(Self { prepared: Some(prepared), gateway: None, denials: Arc::default() })
    }

    /// Serves the sockets that came with init's first notice.
    pub fn serve(&mut self, endpoints: Vec<Endpoint>, mut fds: Vec<OwnedFd>) -> Result<()> {
        let Some(prepared) = self.prepared.take() else { return Ok(()) };
        let door = fds.split_off(endpoints.len().min(fds.len())).pop().map(SocketSource::new);
        let endpoints = endpoints.into_iter().zip(fds).collect();
        // The gateway's thread must never be the one that takes a signal.
        let mask = Signals::all().block();
        let gateway = prepared.start(endpoints, Box::new(Door(door)), self.denials.clone());
        mask.restore();
        self.gateway = Some(gateway?);
        Ok(())
    }

    /// Call once the sandbox's processes are gone. Returns what they were refused.
    pub fn stop(self) -> Vec<Denied> {
        drop(self.gateway);
        self.denials.summary()
    }
}

struct Door(Option<SocketSource>);

impl Inside for Door {
    fn tcp_socket(&self, ipv6: bool) -> io::Result<OwnedFd> {
        self.0.as_ref().ok_or(io::ErrorKind::NotConnected)?.tcp_socket(ipv6)
    }
}
