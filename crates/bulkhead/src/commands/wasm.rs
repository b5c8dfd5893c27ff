//! `bulkhead wasm`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_plan::report::Report;
use bulkhead_plan::{Plan, Tier};
use bulkhead_policy::Resolved;
use bulkhead_runtime::Options;
use bulkhead_tools::wasm::{EngineLimits, Launch};
use clap::Args;

use super::Action;
use super::run::{failure, raise_descriptor_limit};
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::out_file::OutFile;
use crate::summary::summarise;
use crate::{load, output};

/// Code is run for its answer, which the agent profile's share of a core would hold up.
const MILLICPUS: u32 = 1000;

/// Run a WebAssembly module or component, which starts with no folder, variable or host
#[derive(Args)]
pub struct Wasm {
    #[command(flatten)]
    flags: PlanFlags,
    #[command(flatten)]
    meters: Meters,
    /// Write what happened to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The module, as .wasm or .wat, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "MODULE")]
    argv: Vec<OsString>,
}

/// A limit that `none` lifts. Clap would take a bare `Option` for a flag without a value.
pub type Limit = Option<u64>;

// The limits that `wasm` and `code` have besides the policy's.
#[derive(Args)]
pub struct Meters {
    /// Fuel on the wasm tier: about one for each instruction
    #[arg(long, value_name = "COUNT", value_parser = count, allow_negative_numbers = true)]
    pub fuel: Option<Limit>,
    /// Standard output and error together [default: 16M for a module, 4M for code]
    #[arg(long, value_name = "SIZE", value_parser = bulkhead_policy::bytes)]
    pub max_output: Option<Limit>,
    /// The call stack on the wasm tier [default: 8M]
    #[arg(long, value_name = "SIZE", value_parser = bulkhead_policy::size)]
    stack: Option<Limit>,
    /// Elements in all tables on the wasm tier [default: 1000000]
    #[arg(long, value_name = "COUNT", value_parser = count, allow_negative_numbers = true)]
    max_table: Option<Limit>,
}

impl Meters {
    pub fn engine(&self) -> EngineLimits {
        let mut engine = EngineLimits::default();
        engine.stack = self.stack.map_or(engine.stack, |bytes| bytes.unwrap_or(1 << 30));
        engine.table = self.max_table.unwrap_or(engine.table);
        engine
    }
}

fn count(text: &str) -> Result<Limit, &'static str> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let (digits, power) = text.split_once('e').unwrap_or((&text, "0"));
    let number =
        || digits.parse::<u64>().ok()?.checked_mul(10u64.checked_pow(power.parse().ok()?)?);
    match number() {
        _ if text == "none" => Ok(None),
        Some(number @ 1..) => Ok(Some(number)),
        _ => Err("write a whole number above 0, such as 5000000 or 5e6, or `none`"),
    }
}

/// The plan for generated code: it has no workspace unless one is named, and a whole core.
pub fn resolve(flags: &PlanFlags) -> Result<Resolved, Error> {
    let mut resolved = load::trusted(&flags.without_default_workspace())?;
    if !resolved.given.contains("limits.cpus") {
        let quota = &mut resolved.plan.limits.millicpus;
        *quota = quota.map(|own| own.max(MILLICPUS));
    }
    Ok(resolved)
}

impl Action for Wasm {
    fn run(self) -> Result<ExitCode, Error> {
        let file = self.report.as_deref().map(|path| OutFile::prepare("write the report", path));
        let file = file.transpose()?;
        let mut launch = Launch::new(self.argv);
        (launch.fuel, launch.engine) = (self.meters.fuel.flatten(), self.meters.engine());
        launch.max_output = self.meters.max_output.unwrap_or(launch.max_output);
        let ran = resolve(&self.flags).and_then(|Resolved { plan, .. }| match plan.tier {
            Tier::Wasm => supervise(&plan, &launch),
            // The policy's tier is for its commands. Ours adds a wall to these two.
            Tier::Native | Tier::Process if self.flags.value("tier").is_none() => {
                supervise(&plan, &launch)
            }
            tier => Err(Error::new(format!(
                "a module runs on the wasm tier, not {}; add --tier wasm",
                tier.name()
            ))),
        });
        let report = ran.unwrap_or_else(|error| failure(None, Tier::Wasm, &error));
        if let Some(file) = file {
            file.write(&(output::json_text(&serde_json::to_value(&report)?) + "\n"))?;
        }
        Ok(report.exit.code.into())
    }
}

/// Runs a module, and tells the user what they should know.
pub fn supervise(plan: &Plan, launch: &Launch) -> Result<Report, Error> {
    raise_descriptor_limit();
    let report = launch.run(plan, &Options::default())?;
    report.notes.iter().cloned().chain(summarise(&report)).for_each(output::say);
    Ok(report)
}
