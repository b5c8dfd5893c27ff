//! The flags that make a server a pod of a fleet.

use std::net::SocketAddr;

use bulkhead_server::FleetSettings;
use clap::Args;

use super::address;
use crate::error::Error;
use crate::output::shown;

#[derive(Args)]
pub struct FleetFlags {
    /// Be a pod of this fleet on Kubernetes [default: $BULKHEAD_FLEET]
    #[arg(long, value_name = "NAME")]
    fleet: Option<String>,
    /// This pod's name [default: $BULKHEAD_POD, or the host's name]
    #[arg(long, value_name = "NAME")]
    pod: Option<String>,
    /// Where to listen for the other pods [default: 0.0.0.0:8701]
    #[arg(long, value_name = "ADDR:PORT")]
    peer_listen: Option<String>,
    /// What the other pods dial [default: $BULKHEAD_POD_IP, with that port]
    #[arg(long, value_name = "ADDR:PORT")]
    peer_address: Option<String>,
    /// Keep snapshots, audit logs and paused sandboxes here. AWS_* variables give its keys
    #[arg(long, value_name = "s3://BUCKET[/PREFIX]")]
    store: Option<String>,
    /// How long a pod that is told to stop may take to hand its sandboxes over [default: 90s]
    #[arg(long, value_name = "TIME")]
    drain_time: Option<String>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|it| it.trim().to_owned()).filter(|it| !it.is_empty())
}

/// Kubernetes puts these names into labels and into other names.
fn checked(flag: &str, name: String) -> Result<String, Error> {
    let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    if (1..=63).contains(&name.len())
        && name.bytes().all(is_plain)
        && name.trim_matches('-') == name
    {
        return Ok(name);
    }
    Err(Error::new(format!(
        "{flag} {} must be up to 63 lower-case letters, digits and inner dashes",
        shown(name)
    )))
}

/// The fleet that the flag names, or else the environment.
pub fn name(flag: Option<String>) -> Result<Option<String>, Error> {
    flag.or_else(|| variable("BULKHEAD_FLEET")).map(|it| checked("--fleet", it)).transpose()
}

impl FleetFlags {
    /// A server that ends with its caller is in no fleet unless a flag says so.
    pub fn settings(self, ephemeral: bool) -> Result<Option<FleetSettings>, Error> {
        let given = self.fleet.is_some();
        let Some(name) = name(self.fleet)?.filter(|_| given || !ephemeral) else {
            let others =
                [self.pod, self.peer_listen, self.peer_address, self.store, self.drain_time];
            return match others.iter().all(Option::is_none) {
                true => Ok(None),
                false => Err(Error::new("a pod's flags, such as --store, need --fleet NAME")),
            };
        };
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let pod = self.pod.or_else(|| variable("BULKHEAD_POD")).unwrap_or_else(host);
        let mut settings = FleetSettings::new(name, checked("--pod", pod)?);
        if let Some(text) = &self.peer_listen {
            settings.peer_listen = address("--peer-listen", text)?;
        }
        settings.peer_address = match (&self.peer_address, variable("BULKHEAD_POD_IP")) {
            (Some(text), _) => Some(address("--peer-address", text)?),
            (None, Some(text)) => {
                let bad = |_| Error::new(format!("BULKHEAD_POD_IP {} is no address", shown(&text)));
                Some(SocketAddr::new(text.parse().map_err(bad)?, 0))
            }
            (None, None) => None,
        };
        if self.peer_listen.is_none() && settings.peer_address.is_some_and(|it| it.is_ipv6()) {
            settings.peer_listen.set_ip(std::net::Ipv6Addr::UNSPECIFIED.into());
        }
        if let Some(text) = &self.drain_time {
            settings.drain_time = super::time("--drain-time", text)?;
        }
        settings.store = self.store;
        Ok(Some(settings))
    }
}
