//! `bulkhead audit verify`.

use std::io;
use std::process::ExitCode;

use bulkhead_audit::{Entry, PublicKey, Verdict, Verifier};
use clap::Args;
use serde_json::{Value, json};

use crate::error::Error;
use crate::output::{print, print_json, shown};

/// Check that logs are as they were written; status 1 if one is not
#[derive(Args)]
pub struct Verify {
    /// Sandboxes' names, or logs' ids or paths (default: every log)
    names: Vec<String>,
    /// Check with another host's public key, as its `bulkhead audit key` printed it
    #[arg(long, value_name = "HEX")]
    key: Option<PublicKey>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

type Checked = (Entry, io::Result<Verdict>);

impl Verify {
    pub fn run(self) -> Result<ExitCode, Error> {
        let logs = match &self.names[..] {
            [] => super::all()?,
            names => {
                names.iter().map(|name| super::named(name)).collect::<Result<Vec<_>, _>>()?.concat()
            }
        };
        let mut checked = Vec::new();
        if !logs.is_empty() {
            let verifier = self.key.map_or_else(own_verifier, |key| Ok(key.into()))?;
            checked.extend(logs.into_iter().map(|log| (log.clone(), verifier.check(&log))));
        }
        // Pruning may have taken a log since it was listed.
        let gone =
            |cause: &io::Error| cause.kind() == io::ErrorKind::NotFound && self.names.is_empty();
        checked.retain(|(_, verdict)| !verdict.as_ref().is_err_and(gone));
        let count =
            |wanted: &str| checked.iter().filter(|(_, verdict)| state(verdict) == wanted).count();
        let bad = count("tampered") + count("unreadable");

        if self.json {
            let logs: Vec<_> = checked.iter().map(object).collect();
            print_json(&json!({"version": 1, "intact": bad == 0, "logs": logs}))?;
        } else {
            checked.iter().filter_map(line).try_for_each(print)?;
            print(format!("{} of {} logs are intact", checked.len() - bad, checked.len()))?;
        }
        Ok(u8::from(bad > 0).into())
    }
}

fn own_verifier() -> Result<Verifier, Error> {
    super::store()?.verifier().map_err(|cause| {
        Error::new(format!("cannot read this host's audit key: {cause}; --key takes another's"))
    })
}

fn state(verdict: &io::Result<Verdict>) -> &'static str {
    match verdict {
        Ok(Verdict::Closed(_)) => "closed",
        Ok(Verdict::Running(_)) => "running",
        Ok(Verdict::Crashed(_)) => "crashed",
        Ok(_) => "tampered",
        Err(_) => "unreadable",
    }
}

fn line((log, verdict): &Checked) -> Option<String> {
    let finding = match verdict {
        Ok(Verdict::Crashed(records)) => {
            format!(
                "crashed: its writer was killed after record {records}, and it is intact up to there"
            )
        }
        Ok(Verdict::Tampered(damage)) => format!("TAMPERED: {damage}"),
        Ok(_) => return None,
        Err(cause) => format!("UNREADABLE: {cause}"),
    };
    Some(shown(format!("{}: {finding}", log.path.display())))
}

fn object((log, verdict): &Checked) -> Value {
    let mut object = json!({"name": log.name, "id": log.id, "path": log.path.to_string_lossy(), "state": state(verdict)});
    match verdict {
        Ok(Verdict::Closed(records) | Verdict::Running(records) | Verdict::Crashed(records)) => {
            object["records"] = json!(records);
        }
        Ok(Verdict::Tampered(damage)) => {
            let (what, record) = damage.parts();
            (object["damage"], object["record"]) = (json!(what), json!(record));
        }
        Ok(_) => {}
        Err(cause) => object["error"] = json!(cause.to_string()),
    }
    object
}
