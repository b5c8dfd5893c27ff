//! `bulkhead why`.

use std::process::ExitCode;

use bulkhead_gateway::{Explanation, explain};
use bulkhead_plan::host::{Host, HostPattern, HostRule};
use clap::Args;
use serde_json::{Value, json};

use super::Action;
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::load;
use crate::output::{print, print_json, shown};

/// Explain whether a run with these flags could reach a host, without sending anything
#[derive(Args)]
pub struct Why {
    /// A name or an address (default ports: 80 and 443), or a URL
    #[arg(value_name = "HOST[:PORT]")]
    destination: String,
    #[command(flatten)]
    flags: PlanFlags,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Action for Why {
    fn run(self) -> Result<ExitCode, Error> {
        let (host, ports) = destination(&self.destination)?;
        let network = load::plan(&self.flags)?.network;
        let answers = ports.into_iter().map(|port| (port, explain(&network, &host, port)));
        if self.json {
            let ports: Vec<_> = answers.map(|(port, found)| object(port, &found)).collect();
            print_json(&json!({"version": 1, "host": host, "ports": ports}))?;
        } else {
            answers.map(|(port, found)| text(&host, port, &found)).try_for_each(print)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn destination(typed: &str) -> Result<(Host, Vec<u16>), Error> {
    let (scheme, rest) = typed.trim().split_once("://").unwrap_or(("", typed.trim()));
    let authority =
        if scheme.is_empty() { rest } else { rest.split(['/', '?', '#']).next().unwrap_or(rest) };
    let rule: HostRule = authority.rsplit('@').next().unwrap_or(authority).parse()?;
    let several =
        || Error::new(format!("{} stands for many; give one host and port", shown(typed)));
    let host = match &rule.pattern {
        HostPattern::Name(name) => Host::Name(name.clone()),
        HostPattern::Addresses(net) if net.prefix_len() == net.max_prefix_len() => {
            Host::Address(net.addr())
        }
        _ => return Err(several()),
    };
    let ports = match (rule.ports, &*scheme.to_lowercase()) {
        (Some((first, last)), _) if first == last => vec![first],
        (Some(_), _) => return Err(several()),
        (None, "http" | "ws") => vec![80],
        (None, "https" | "wss") => vec![443],
        (None, "ssh") => vec![22],
        (None, "") => vec![80, 443],
        (None, _) => return Err(Error::new(format!("add the port to {}", shown(typed)))),
    };
    Ok((host, ports))
}

fn text(host: &Host, port: u16, found: &Explanation) -> String {
    let decision = &found.decision;
    let verdict = if decision.allowed { "allowed" } else { "denied" };
    let mut lines = vec![match (&decision.rule, &found.flag) {
        (Some(rule), _) => format!("{host}:{port} is {verdict} by the rule {rule}"),
        (None, Some(flag)) => format!("{host}:{port} is denied, as no rule covers it; add {flag}"),
        (None, None) => format!("{host}:{port} is {verdict}: {}", decision.reason),
    }];
    if decision.allowed {
        lines.extend(match (found.pin, host) {
            (Some(pin), _) => Some(format!("it is dialled at {pin}")),
            (None, Host::Name(_)) => {
                Some("its address must be public, or be named by a rule".into())
            }
            _ => None,
        });
        lines.extend(found.inspected.then(|| "the gateway reads its requests".into()));
        lines.extend(found.request_rules.iter().map(|rule| format!("request rule: {rule}")));
        lines.extend(found.secrets.iter().map(|name| format!("it gets the secret {name}")));
        lines.extend(found.login.iter().map(|name| format!("it gets the login {name}, over TLS")));
        lines.extend(
            found.private.then(|| "it is private: reaching it closes the other hosts".into()),
        );
        lines.extend(
            found.closes_after_private.then(|| "it closes once a private host is reached".into()),
        );
    }
    lines.iter().map(shown).collect::<Vec<_>>().join("\n  ")
}

fn object(port: u16, found: &Explanation) -> Value {
    json!({
        "port": port,
        "allowed": found.decision.allowed,
        "reason": found.decision.reason,
        "rule": found.decision.rule,
        "flag": found.flag,
        "pin": found.pin,
        "inspected": found.inspected,
        "request_rules": found.request_rules,
        "secrets": found.secrets,
        "login": found.login,
        "private": found.private,
        "closes_after_private": found.closes_after_private,
    })
}
