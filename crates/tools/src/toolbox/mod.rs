//! The tools that a model calls on a long-lived sandbox, behind that sandbox's access list.
//!
//! ```no_run
//! use bulkhead_plan::{Plan, Profile};
//! use bulkhead_runtime::kept::Kept;
//! use bulkhead_runtime::{Launcher, Options};
//! use bulkhead_tools::toolbox::{self, Cancel, Toolbox};
//!
//! let (mut plan, mut options) = (Plan::new(Profile::Agent), Options::default());
//! plan.name = Some("agent".into());
//! options.launcher = Launcher::Binary("/usr/local/bin/bulkhead".into());
//! toolbox::prepare(&mut plan, &options.launcher)?;
//! let tools = Toolbox::new(Kept::create(&plan, None, &options)?.0)?;
//! let answer = tools.call("bash", serde_json::json!({"command": "uname"}), &Cancel::new())?;
//! assert_eq!(answer.text(), "Linux\n");
//! # Ok::<(), bulkhead_tools::Error>(())
//! ```

mod answer;
mod bash;
mod browser;
mod cancel;
mod computer;
mod disk;
mod document;
mod editor;
mod run_code;
mod shell;
mod transfer;

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_plan::sync::lock;
use bulkhead_plan::{Plan, Tool};
use bulkhead_runtime::kept::{Kept, State};
use bulkhead_runtime::{Launcher, own};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::answer::Clip;
pub use self::answer::{Answer, Content};
pub use self::cancel::Cancel;
use crate::error::{Error, Result, refused, shown};

/// Every tool, by file.
#[rustfmt::skip]
const TOOLS: &[&[Definition]] = &[
    run_code::TOOLS,
    bash::TOOLS,
    editor::TOOLS,
    transfer::TOOLS,
    browser::TOOLS,
    computer::TOOLS,
];

/// A call's time, if neither it nor the plan gives one.
const TIMEOUT: Duration = Duration::from_secs(120);
/// The fields of an input that the audit log has. Others may hold what is typed or stored.
const RECORDED: [&str; 5] = ["action", "command", "context", "language", "path"];
const RECORDED_CHARACTERS: usize = 4096;
const TOLD_DENIALS: usize = 8;

/// One tool.
pub(crate) struct Definition {
    /// The name that is listed, and then others that it answers to.
    pub names: &'static [&'static str],
    /// Its entry in an access list.
    pub grant: Tool,
    /// What a model is told of it, and the JSON Schema of its input.
    pub describe: fn(&Plan) -> (String, Value),
    /// [`Error::Refused`] and [`Error::Io`] become answers that the model can act on.
    pub call: fn(&Toolbox, Value, &Cancel) -> Result<Answer>,
}

/// A tool, as a model is told of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Spec {
    /// What it is called by.
    pub name: &'static str,
    /// What it does.
    pub description: String,
    /// The JSON Schema of its input.
    pub schema: Value,
}

/// Adds what the tools that `plan` offers need. Call it before the sandbox is made.
pub fn prepare(plan: &mut Plan, launcher: &Launcher) -> Result<()> {
    if plan.offers(Tool::RunCode) {
        own::show_binary(plan, launcher)?;
    }
    if browser::is_wanted(plan) {
        bulkhead_browser::prepare(plan, launcher)?;
    }
    crate::desktop::prepare(plan, launcher)?;
    Ok(())
}

/// The listed name of the tool that answers to `name`, and its entry in an access list.
pub fn named(name: &str) -> Option<(&'static str, Tool)> {
    let tool = TOOLS.iter().copied().flatten().find(|tool| tool.names.contains(&name))?;
    Some((tool.names[0], tool.grant))
}

/// The tools that `plan` offers.
pub fn list(plan: &Plan) -> Vec<Spec> {
    let spec = |tool: &Definition| {
        let (description, schema) = (tool.describe)(plan);
        Spec { name: tool.names[0], description, schema }
    };
    let works =
        |tool: Tool| plan.offers(tool) && (tool != Tool::Browser || browser::is_wanted(plan));
    TOOLS.iter().copied().flatten().filter(|tool| works(tool.grant)).map(spec).collect()
}

/// The tools of one sandbox, with their shell and interpreters. Dropping it ends those.
pub struct Toolbox {
    pub(crate) kept: Kept,
    pub(crate) plan: Plan,
    states: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
}

impl Toolbox {
    /// It starts nothing until a call.
    pub fn new(kept: Kept) -> Result<Self> {
        Ok(Self { plan: kept.info()?.plan, kept, states: Mutex::default() })
    }

    /// The tools that are granted.
    pub fn list(&self) -> Vec<Spec> {
        list(&self.plan)
    }

    /// Records a call and makes it. It blocks, and calls from several threads run side by side
    /// unless they need the same shell or interpreter. Bad input and a failed command are answers.
    /// [`Error::NotGranted`], [`Error::NoSuchTool`] and [`Error::Cancelled`] are not.
    pub fn call(&self, name: &str, input: Value, cancel: &Cancel) -> Result<Answer> {
        let tool = TOOLS.iter().copied().flatten().find(|tool| tool.names.contains(&name));
        let unknown = || Error::NoSuchTool(shown(&name.chars().take(64).collect::<String>()));
        let tool = tool.ok_or_else(unknown)?;
        let allowed = self.plan.offers(tool.grant);
        self.kept.note(record(tool.names[0], allowed, &input))?;
        if !allowed {
            return Err(Error::NotGranted(tool.names[0], tool.grant));
        }
        // A frozen shell would take the command, and run it whenever it is resumed.
        if self.kept.info()?.state == State::Paused {
            return Ok(Answer::error("The sandbox is paused. Resume it first."));
        }
        match cancel.check().and_then(|()| (tool.call)(self, input, cancel)) {
            Err(error @ (Error::Refused(_) | Error::Io(..))) => {
                Ok(Answer::error(error.to_string()))
            }
            answer => answer.map(Answer::settled),
        }
    }

    /// What a tool keeps between calls. There is one of each type.
    pub(crate) fn state<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut states = lock(&self.states);
        let state = states.entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(T::default()));
        state.clone().downcast().unwrap_or_default()
    }

    /// Adds what the gateway has refused, which a program's own error does not explain.
    pub(crate) fn tell_denials(&self, output: &mut Clip) {
        for denied in self.kept.take_denials().unwrap_or_default().iter().take(TOLD_DENIALS) {
            let fix =
                denied.flag.as_ref().map(|flag| format!("; the user can grant it with {flag}"));
            let (target, reason, fix) = (&denied.target, &denied.reason, fix.unwrap_or_default());
            output.push_line(&format!("[denied on the network: {target} ({reason}){fix}]"));
        }
    }

    /// A call's time limit. The plan's is both the default and the most.
    pub(crate) fn timeout(&self, seconds: Option<f64>) -> Result<Duration> {
        let most = self.plan.limits.timeout;
        match seconds.map(Duration::try_from_secs_f64) {
            None => Ok(most.unwrap_or(TIMEOUT)),
            Some(Ok(asked)) if !asked.is_zero() => Ok(asked.min(most.unwrap_or(asked))),
            Some(_) => refused("`timeout` is a number of seconds, above 0"),
        }
    }
}

fn record(tool: &str, allowed: bool, input: &Value) -> Value {
    let mut record = json!({"kind": "tool", "tool": tool, "decision": {"allowed": allowed}});
    for (field, text) in RECORDED.iter().filter_map(|it| Some((*it, input[it].as_str()?))) {
        record["input"][field] = text.chars().take(RECORDED_CHARACTERS).collect::<String>().into();
    }
    record
}

/// Reads a tool's input.
pub(crate) fn parse<T: DeserializeOwned>(input: Value) -> Result<T> {
    let input = match input {
        Value::Null => json!({}),
        Value::Object(_) => input,
        _ => return refused("a tool's input is a JSON object"),
    };
    serde_json::from_value(input).or_else(|cause| {
        let cause: String = cause.to_string().chars().take(300).collect();
        refused(format!("the input does not fit the tool's schema: {}", shown(&cause)))
    })
}
