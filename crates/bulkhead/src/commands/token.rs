//! `bulkhead token`.

use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use bulkhead_policy::Resolved;
use bulkhead_runtime::Home;
use bulkhead_server::tokens::{Terms, Token, Tokens};
use clap::{Args, Subcommand};
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::load;
use crate::output::{print, print_json, say, shown};
use crate::table::{print_table, roughly};

/// Make, list and revoke the tokens that clients of `serve` call with
#[derive(Args)]
pub struct Keys {
    #[command(subcommand)]
    verb: Verb,
    /// Act on the tokens of this fleet on Kubernetes [default: $BULKHEAD_FLEET]
    #[arg(long, global = true, value_name = "NAME")]
    fleet: Option<String>,
}

#[derive(Subcommand)]
enum Verb {
    /// Make a token and print its key. Policy flags narrow the server's policy for it
    Create(Box<Create>),
    /// List the tokens
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop tokens from working, at once. Their tenants' sandboxes stay
    #[command(alias = "rm")]
    Revoke {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
struct Create {
    #[arg(value_name = "NAME")]
    token: String,
    /// Whose sandboxes it reaches [default: NAME]
    #[arg(long)]
    tenant: Option<String>,
    /// Let it reach every tenant's sandboxes, read metrics, and allow further hosts
    #[arg(long)]
    operator: bool,
    /// Make it stop working after this long, such as 30d
    #[arg(long, value_name = "DURATION")]
    expires: Option<String>,
    /// The tenant's sandboxes at once [default: 2000]
    #[arg(long, value_name = "N")]
    max_sandboxes: Option<u32>,
    /// The tenant's snapshots at once [default: 200]
    #[arg(long, value_name = "N")]
    max_snapshots: Option<u32>,
    /// The sum of the memory limits of the tenant's sandboxes
    #[arg(long, value_name = "SIZE")]
    max_memory: Option<String>,
    /// The CPU time that the tenant may ever use, such as 10h
    #[arg(long, value_name = "DURATION")]
    max_cpu_time: Option<String>,
    /// Calls a second [default: 2000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
    #[command(flatten)]
    flags: PlanFlags,
}

impl Action for Keys {
    fn run(self) -> Result<ExitCode, Error> {
        let fleet = super::serve::fleet::name(self.fleet)?;
        let home = || Home::find().ok_or_else(|| Error::new("there is no home; set BULKHEAD_HOME"));
        let tokens = match fleet {
            Some(name) => Tokens::of_fleet(&name)?,
            None => Tokens::at(&home()?)?,
        };
        match self.verb {
            Verb::Create(new) => {
                let key = tokens.create(&new.token, &new.terms()?)?;
                settle(&tokens);
                print(key)?;
            }
            Verb::Ls { json } => list(&tokens.list()?, json)?,
            Verb::Revoke { names } => {
                // A mistyped name must not leave the tokens after it working.
                let revoked: Vec<_> = names.iter().map(|name| tokens.revoke(name)).collect();
                if revoked.iter().any(Result::is_ok) {
                    settle(&tokens);
                }
                revoked.into_iter().collect::<Result<(), _>>()?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The change is stored by now, so a pod that is behind is only a warning.
fn settle(tokens: &Tokens) {
    match tokens.settle() {
        Ok(behind) if behind.is_empty() => {}
        Ok(behind) => say(format_args!(
            "the change is stored, but {} cannot confirm it; see that pod's log",
            shown(behind.join(", "))
        )),
        Err(cause) => say(format_args!("the change is stored, but not confirmed: {cause}")),
    }
}

impl Create {
    fn terms(&self) -> Result<Terms, Error> {
        fn read<T>(
            flag: &str,
            text: &Option<String>,
            parse: fn(&str) -> Result<Option<T>, String>,
        ) -> Result<Option<T>, Error> {
            let value = text.as_deref().map(parse).transpose();
            Ok(value.map_err(|why| Error::new(format!("{flag}: {}", shown(why))))?.flatten())
        }
        let mut terms = Terms::default();
        (terms.tenant, terms.operator) =
            (self.tenant.clone().unwrap_or(self.token.clone()), self.operator);
        if let Some(wait) = read("--expires", &self.expires, bulkhead_policy::duration)? {
            terms.expire_in(wait);
        }
        let quotas = &mut terms.quotas;
        quotas.sandboxes = self.max_sandboxes.unwrap_or(quotas.sandboxes);
        quotas.snapshots = self.max_snapshots.unwrap_or(quotas.snapshots);
        quotas.rate = self.rate.unwrap_or(quotas.rate);
        quotas.memory_bytes = read("--max-memory", &self.max_memory, bulkhead_policy::size)?;
        let cpu = read("--max-cpu-time", &self.max_cpu_time, bulkhead_policy::duration)?;
        quotas.cpu_seconds = cpu.map(|it| it.as_secs_f64().ceil() as u64);
        narrow(&mut terms, load::trusted(&self.flags.for_a_server())?)?;
        Ok(terms)
    }
}

/// Only what was written narrows, so that a profile's defaults do not.
fn narrow(terms: &mut Terms, Resolved { plan, given, .. }: Resolved) -> Result<(), Error> {
    let (wish, limits, network) = (&mut terms.ceiling, &plan.limits, &plan.network);
    for key in given {
        match key {
            "version" => {}
            "tier" => wish.tier = Some(plan.tier),
            "limits.memory" => wish.memory = limits.memory,
            "limits.cpus" => wish.millicpus = limits.millicpus,
            "limits.pids" => wish.pids = limits.pids,
            "limits.disk" => wish.disk = limits.disk,
            "limits.timeout" => wish.timeout = limits.timeout,
            "gpu.all" | "gpu.devices" => wish.gpu = Some(plan.gpu.clone()),
            "network.allow" => wish.allow = Some(network.allow.clone()),
            "network.deny" => wish.deny.clone_from(&network.deny),
            "tools.allow" => wish.tools.clone_from(&plan.offered),
            key if key.starts_with("secrets") => terms.secrets = Some(network.secrets.clone()),
            key if key.starts_with("logins") => terms.logins = Some(network.logins.clone()),
            key => Err(Error::new(format!(
                "a token cannot set `{key}`; it can narrow the tier, memory, cpus, pids, disk, \
                 timeout, GPUs, hosts and tools, and have its own secrets and logins"
            )))?,
        }
    }
    Ok(())
}

fn list(tokens: &[Token], json: bool) -> Result<(), Error> {
    if json {
        let with_state = |token: &Token| {
            let mut fields = json!(token);
            fields["state"] = token.state().into();
            fields
        };
        return print_json(
            &json!({"version": 1, "tokens": Vec::from_iter(tokens.iter().map(with_state))}),
        );
    }
    let row = |token: &Token| {
        let end = token.terms.expires_ms.map(|at| UNIX_EPOCH + Duration::from_millis(at as u64));
        let left = end.and_then(|end| Some(roughly(end.elapsed().err()?.duration())));
        let role = if token.terms.operator { "operator" } else { "client" };
        let (name, tenant) = (token.name.clone(), token.terms.tenant.clone());
        [name, tenant, role.into(), token.state().into(), left.unwrap_or("-".into())]
    };
    print_table(["NAME", "TENANT", "ROLE", "STATE", "EXPIRES IN"], tokens.iter().map(row).collect())
}
