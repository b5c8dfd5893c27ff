//! What running a piece of generated code gives, in any language and on any tier.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::report::{Exit, Reason};

/// A language that `bulkhead code` runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Language {
    /// CPython.
    Python,
    /// QuickJS on the `wasm` tier, and Node.js on the others.
    Javascript,
    /// Bash. The `wasm` tier has none.
    Bash,
}

impl Language {
    /// The name that `--lang` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::Javascript => "javascript",
            Self::Bash => "bash",
        }
    }

    /// The language with this name, short name or file extension, in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        match &*name.to_ascii_lowercase() {
            "python" | "python3" | "py" => Some(Self::Python),
            "javascript" | "js" | "mjs" | "cjs" | "node" => Some(Self::Javascript),
            "bash" | "sh" | "shell" => Some(Self::Bash),
            _ => None,
        }
    }
}

/// One result in each of its forms, by media type. Images other than SVG are in base64.
pub type Bundle = BTreeMap<String, String>;

/// The form that every value has.
pub const PLAIN_TEXT: &str = "text/plain";

/// An error that the code did not handle.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// Its class, such as `ValueError`.
    pub name: String,
    /// Its text.
    pub message: String,
    /// All that the interpreter would print for it.
    pub traceback: String,
}

/// How a piece of code ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The status and its reason. An unhandled error is status 1.
    pub exit: Exit,
    /// The last expression's value, unless that is `None` or `undefined`.
    #[serde(default)]
    pub value: Option<Bundle>,
    /// The error that ended it.
    #[serde(default)]
    pub error: Option<Failure>,
    /// The fuel that it used, on the `wasm` tier.
    #[serde(default)]
    pub fuel: Option<u64>,
    /// What Bulkhead has to say about it, one line each.
    #[serde(default)]
    pub notes: Vec<String>,
    /// Whether its interpreter is gone, and the variables with it.
    #[serde(default)]
    pub fatal: bool,
}

impl Verdict {
    /// An end that took the interpreter with it.
    pub fn fatal(exit: Exit) -> Self {
        Self { exit, value: None, error: None, fuel: None, notes: Vec::new(), fatal: true }
    }

    /// Names a limit as the cause, whatever the interpreter made of being stopped.
    pub fn blame(&mut self, limit: Reason) {
        (self.exit, self.value) = (Exit::because(limit), None);
    }
}

/// What an interpreter's driver says, as a line of JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DriverSays {
    /// The code has begun, and can be interrupted.
    Running,
    /// The code shows something.
    Display(Bundle),
    /// The code has ended.
    Done(Verdict),
}
