//! Wires a sandbox to its gateway.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bulkhead_gateway::{Caller, Control, Gateway, Inside, Prepared, Sink};
use bulkhead_jail::SocketSource;
use bulkhead_plan::Plan;
use bulkhead_plan::endpoint::Endpoint;
use bulkhead_plan::network::Unlisted;
use bulkhead_sys::signal::with_all_blocked;
use bulkhead_vault::{Lease, Vault};

use crate::ask::{self, Prompter};
use crate::error::{Error, Result};
use crate::files::{self, View};
use crate::nest::Above;
use crate::stored::Carried;
use crate::{Command, Home, secret_sources};

/// A sandbox's gateway, from before the sandbox stands until after it has gone. Dropping it
/// delivers and records the last traffic.
#[derive(Debug)]
pub struct Network {
    prepared: Option<Prepared>,
    gateway: Option<Gateway>,
    pub leases: Vec<Arc<Lease>>,
}

impl Network {
    /// Does all that can fail before the start, and adds what the sandbox must see. There is a
    /// prompter if the plan says to ask.
    pub fn prepare(
        plan: &Plan,
        home: Option<&Home>,
        view: &mut View,
        carried: Option<&Carried>,
        above: Option<&Arc<Above>>,
    ) -> Result<(Self, Option<Prompter>)> {
        let mut trusted = files::read_authorities(&plan.network.ca)?;
        secret_sources::check(&plan.network.secrets, view)?;
        let variable = |name: &str| secret_sources::variable(name, view);
        let mut caller = Caller::new(&variable);
        caller.vault = home.map(|home| Vault::at(home.path().join(Vault::FOLDER)));
        caller.system_roots = files::SYSTEM_BUNDLES.map(Into::into).into();
        caller.authorities = trusted.clone();
        caller.leases = carried.map(|it| it.leases.clone()).unwrap_or_default();
        let mut prepared = Gateway::prepare(&plan.network, caller)?;
        if carried.is_some_and(|it| it.private) && !plan.network.private.is_empty() {
            prepared = prepared.tightened();
        }
        let leases = prepared.leases().to_vec();
        if let Some(above) = above {
            leases.iter().for_each(|lease| lease.draw_on(above.clone()));
        }

        for (variable, text) in &plan.env {
            refuse_value(&leases, &format_args!("${variable}"), text)?;
        }
        if !plan.network.allow.is_empty() {
            // Placeholders are IPv4, so this spares glibc half its queries. In `resolv.conf`, the
            // option would trip stricter parsers.
            view.set("RES_OPTIONS", "no-aaaa");
        }
        prepared.handles().for_each(|(name, handle)| view.set(name, handle));
        trusted.extend(prepared.authority().cloned());
        files::trust(view, &trusted);
        let (prepared, prompter) = match plan.network.unlisted {
            Unlisted::Ask => {
                ask::pair().map(|(asker, it)| (prepared.asking(Arc::new(asker)), Some(it)))?
            }
            _ => (prepared, None),
        };
        Ok((Self { prepared: Some(prepared), gateway: None, leases }, prompter))
    }

    /// Serves the sockets that came with init's first notice.
    pub fn serve(
        &mut self,
        endpoints: Vec<Endpoint>,
        mut fds: Vec<OwnedFd>,
        sink: Arc<dyn Sink>,
    ) -> Result<()> {
        let Some(prepared) = self.prepared.take() else { return Ok(()) };
        let door = fds.split_off(endpoints.len().min(fds.len())).pop().map(SocketSource::new);
        let endpoints = endpoints.into_iter().zip(fds).collect();
        // The gateway's thread must never be the one that takes a signal.
        let gateway = with_all_blocked(|| prepared.start(endpoints, Box::new(Door(door)), sink));
        self.gateway = Some(gateway?);
        Ok(())
    }

    /// Refuses a command whose arguments or variables hold a secret's value.
    pub fn check(&self, command: &Command) -> Result<()> {
        for (variable, text) in &command.env {
            refuse_value(&self.leases, &format_args!("${variable}"), text)?;
        }
        command.argv.iter().try_for_each(|word| refuse_value(&self.leases, &"an argument", word))
    }

    /// There is one once the sockets are served.
    pub fn control(&self) -> Option<Control> {
        self.gateway.as_ref().map(Gateway::control)
    }
}

fn refuse_value(leases: &[Arc<Lease>], carrier: &dyn Display, text: &OsStr) -> Result<()> {
    let found = leases.iter().find(|lease| lease.is_in(&text.to_string_lossy()));
    found.map(|lease| &lease.secret().name).map_or(Ok(()), |secret| {
        Err(Error::Refused(format!(
            "{carrier} would carry the value of the secret {secret} into the sandbox; leave it \
             out, and use ${secret} inside"
        )))
    })
}

struct Door(Option<SocketSource>);

impl Inside for Door {
    fn tcp_socket(&self, ipv6: bool) -> io::Result<OwnedFd> {
        self.0.as_ref().ok_or(io::ErrorKind::NotConnected)?.tcp_socket(ipv6)
    }
}
