//! `bulkhead serve`.

pub mod fleet;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use bulkhead_plan::host::HostName;
use bulkhead_server::{Prices, Server, Settings, Tls};
use clap::Args;
use serde_json::json;

use super::{Action, image};
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::output::{print, say, shown};
use crate::{load, reaper};

/// Serve sandboxes over HTTP: our API, E2B's, MCP and a dashboard. The policy is their ceiling
#[derive(Args)]
pub struct Serve {
    /// Where to listen [default: 127.0.0.1:8700]
    #[arg(long, value_name = "ADDR:PORT")]
    listen: Option<String>,
    /// Speak HTTPS with this PEM certificate and its chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Sandboxes' ports get the names PORT-ID.DOMAIN [default: localhost]
    #[arg(long, value_name = "DOMAIN[:PORT]")]
    domain: Option<String>,
    /// Make every port need its token. E2B's SDKs leave them open to whoever knows the name
    #[arg(long)]
    private_ports: bool,
    /// Let clients ask for an image by this name. It is pulled now if need be
    #[arg(long, value_name = "NAME=IMAGE")]
    template: Vec<String>,
    /// The price of a wall_second, cpu_second, gb_second, gpu_second or gb_transferred
    #[arg(long, value_name = "UNIT=PRICE")]
    price: Vec<String>,
    /// Sandboxes at once, of all tenants [default: 4096]
    #[arg(long, value_name = "N")]
    max_sandboxes: Option<usize>,
    /// End an MCP session, and its sandbox, this long after its client has gone [default: 15m]
    #[arg(long, value_name = "TIME")]
    mcp_idle: Option<String>,
    /// Serve one program: print a URL and a token as JSON, and remove all when stdin closes
    #[arg(long)]
    ephemeral: bool,
    #[command(flatten)]
    fleet: fleet::FleetFlags,
    #[command(flatten)]
    flags: PlanFlags,
}

impl Action for Serve {
    fn run(self) -> Result<ExitCode, Error> {
        if rustix::process::getpid().is_init() {
            return reaper::run_again_beneath();
        }
        bulkhead_runtime::vacate_container_cgroup();
        let mut plan = load::plan(&self.flags.for_a_server())?;
        let mut images = vec![image::settle(&mut plan)?];
        let usual = if self.ephemeral { "127.0.0.1:0" } else { "127.0.0.1:8700" };
        let mut settings =
            Settings::new(address("--listen", self.listen.as_deref().unwrap_or(usual))?, plan);
        settings.fleet = self.fleet.settings(self.ephemeral)?;
        if let Some(text) = &self.mcp_idle {
            settings.mcp_idle = time("--mcp-idle", text)?;
        }
        for template in &self.template {
            let (name, reference) = pair("--template", template, "NAME=IMAGE")?;
            let mut plan = settings.policy.clone();
            plan.image = Some(reference.into());
            images.push(image::settle(&mut plan)?);
            settings.templates.extend(plan.image.map(|id| (name.to_owned(), id)));
        }
        settings.tls =
            self.tls_cert.zip(self.tls_key).map(|(certificate, key)| Tls { certificate, key });
        settings.domain = self.domain.as_deref().map(domain).transpose()?;
        settings.prices = prices(&self.price)?;
        settings.max_sandboxes = self.max_sandboxes.unwrap_or(settings.max_sandboxes);
        (settings.ephemeral, settings.private_ports) = (self.ephemeral, self.private_ports);
        settings.timeout.take_if(|_| self.ephemeral);
        if settings.tls.is_none() && !settings.listen.ip().is_loopback() {
            say("tokens will cross the network in the clear; add --tls-cert and --tls-key");
        }

        let server = Server::bind(settings)?;
        match self.ephemeral {
            true => print(json!({"url": server.url(), "token": server.own_token()?}))?,
            false => print(format_args!("listening on {}", server.url()))?,
        }
        server.run();
        Ok(ExitCode::SUCCESS)
    }
}

fn time(flag: &str, text: &str) -> Result<Duration, Error> {
    let bad = |why: String| Error::new(format!("{flag}: {}", shown(why)));
    bulkhead_policy::duration(text)
        .map_err(bad)?
        .ok_or_else(|| bad("give a time, such as 1h".into()))
}

fn address(flag: &str, text: &str) -> Result<SocketAddr, Error> {
    let numeric =
        text.strip_prefix("localhost:").map_or(text.into(), |it| format!("127.0.0.1:{it}"));
    let advice = || format!("{flag} {} is not ADDR:PORT, as in 127.0.0.1:8700", shown(text));
    numeric.parse().map_err(|_| Error::new(advice()))
}

fn domain(text: &str) -> Result<String, Error> {
    let (name, port) = text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
    match (name.parse::<HostName>()?, port.map(str::parse::<u16>)) {
        (name, None) => Ok(name.to_string()),
        (name, Some(Ok(port))) => Ok(format!("{name}:{port}")),
        _ => Err(Error::new(format!("--domain {} is not DOMAIN or DOMAIN:PORT", shown(text)))),
    }
}

fn pair<'a>(flag: &str, text: &'a str, form: &str) -> Result<(&'a str, &'a str), Error> {
    let parts = text.split_once('=').map(|(name, value)| (name.trim(), value.trim()));
    let parts = parts.filter(|(name, value)| !name.is_empty() && !value.is_empty());
    parts.ok_or_else(|| Error::new(format!("{flag} {} is not {form}", shown(text))))
}

fn prices(given: &[String]) -> Result<Option<Prices>, Error> {
    let mut prices = None;
    for text in given {
        let (prices, (unit, price)): (&mut Prices, _) =
            (prices.get_or_insert_default(), pair("--price", text, "UNIT=PRICE")?);
        let place = match unit.to_ascii_lowercase().replace('-', "_").trim_end_matches('s') {
            "wall_second" => &mut prices.wall_second,
            "cpu_second" => &mut prices.cpu_second,
            "gb_second" => &mut prices.gb_second,
            "gpu_second" => &mut prices.gpu_second,
            "gb_transferred" => &mut prices.gb_transferred,
            _ => Err(Error::new(format!(
                "{} is not wall_second, cpu_second, gb_second, gpu_second or gb_transferred",
                shown(unit)
            )))?,
        };
        let price = price.parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
        let advice = || format!("--price {} needs a number such as 0.000014", shown(text));
        *place = price.ok_or_else(|| Error::new(advice()))?;
    }
    Ok(prices)
}
