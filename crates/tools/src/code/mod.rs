//! Runs Python, JavaScript and Bash, on any tier. Start at [`Context`].

mod context;
mod launched;
mod local;
pub mod named;
pub mod nested;
mod relay;

use std::collections::BTreeMap;
use std::path::{Component, Path};
use std::time::Duration;

use bulkhead_plan::Tier;
use bulkhead_plan::code::{Bundle, Language, PLAIN_TEXT, Verdict};
use bulkhead_plan::report::Report;
use serde::{Deserialize, Serialize};

pub use self::context::{Context, Interrupter};
pub use self::launched::interpreter_command;
pub use self::local::{default_tier, worker_command};
use crate::error::{Result, refused, shown};
use crate::wasm::EngineLimits;
use crate::wire;

/// The most code in one cell.
pub const MAX_CODE_BYTES: usize = 4 << 20;
/// The most that the files of one cell hold together, on the way in and on the way out.
pub const MAX_FILE_BYTES: u64 = 32 << 20;
/// The most files, likewise.
pub const MAX_FILES: usize = 4096;
/// The most that one cell displays.
pub const MAX_DISPLAY_BYTES: u64 = 32 << 20;

/// What a context runs code with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Interpreter {
    /// Its language.
    pub language: Language,
    /// The limits that only the `wasm` tier has.
    pub engine: EngineLimits,
}

impl Interpreter {
    /// The interpreter for `language`, with the default limits.
    pub fn new(language: Language) -> Self {
        Self { language, engine: EngineLimits::default() }
    }
}

/// A piece of code, and the limits on running it. Memory and CPU are the plan's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cell {
    /// The source text.
    pub code: String,
    /// What tracebacks call it. Without one it is `<cell N>`.
    pub name: Option<String>,
    /// Files to put in the working folder first.
    pub files: Vec<File>,
    /// Wall time. The code is interrupted then, and its context is ended if it does not stop.
    pub timeout: Option<Duration>,
    /// Bytes of standard output and error, with the same effect.
    pub max_output: Option<u64>,
    /// Fuel, on the `wasm` tier. Running out ends the context.
    pub fuel: Option<u64>,
    /// Whether the context ends with it. It then runs as a script does, to the end of its timers
    /// and threads.
    pub last: bool,
    /// Variables for this cell alone. The `wasm` tier takes none.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Python that extends the driver, and runs once, before the first cell that has it. Other
    /// languages and the `wasm` tier have no use for it.
    #[serde(default)]
    pub prelude: Option<String>,
}

impl Cell {
    /// `code`, with 30 seconds and 4 MiB of output.
    pub fn new(code: impl Into<String>) -> Self {
        Self {
            code: code.into(),
            name: None,
            files: Vec::new(),
            timeout: Some(Duration::from_secs(30)),
            max_output: Some(4 << 20),
            fuel: None,
            last: false,
            env: BTreeMap::new(),
            prelude: None,
        }
    }

    fn check(&self, tier: Tier) -> Result<()> {
        if self.code.len() > MAX_CODE_BYTES {
            return refused(format!("the code is longer than {} MiB", MAX_CODE_BYTES >> 20));
        }
        if self.code.contains('\0') {
            return refused("the code holds a NUL character");
        }
        if self.fuel.is_some() && tier != Tier::Wasm {
            return refused(format!(
                "the {} tier has no fuel; use --timeout, or --tier wasm",
                tier.name()
            ));
        }
        if !self.env.is_empty() && tier == Tier::Wasm {
            return refused("the wasm tier takes variables only when its sandbox is made");
        }
        let is_name = |name: &str| {
            name.starts_with(|first: char| !first.is_ascii_digit())
                && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
        };
        if let Some((name, _)) = self.env.iter().find(|it| !is_name(it.0) || it.1.contains('\0')) {
            return refused(format!(
                "cannot set `{}`: a name has letters, digits and `_`, and a value has no NUL",
                shown(name)
            ));
        }
        check_files(&self.files)
    }
}

/// A file in the code's working folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct File {
    /// Its path from that folder. It never has a `..`, also in a file that the code made.
    pub path: String,
    /// Its contents.
    #[serde(with = "wire::bytes")]
    pub contents: Vec<u8>,
}

impl File {
    /// A file to hand in.
    pub fn new(path: impl Into<String>, contents: impl Into<Vec<u8>>) -> Self {
        Self { path: path.into(), contents: contents.into() }
    }
}

fn check_files(files: &[File]) -> Result<()> {
    let bytes: usize = files.iter().map(|file| file.contents.len()).sum();
    if files.len() > MAX_FILES || bytes as u64 > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        return refused(format!(
            "the limit is {MAX_FILES} files of {limit} MiB together; use --mount"
        ));
    }
    let plain =
        |path: &str| Path::new(path).components().all(|it| matches!(it, Component::Normal(_)));
    match files.iter().find(|it| it.path.is_empty() || it.path.contains('\0') || !plain(&it.path)) {
        Some(file) => {
            refused(format!("`{}` is not a path within the working folder", shown(&file.path)))
        }
        None => Ok(()),
    }
}

/// Something that the code gives out while it runs. Text may be cut within a character.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Output {
    /// Bytes of standard output.
    Stdout(#[serde(with = "wire::bytes")] Vec<u8>),
    /// Bytes of standard error.
    Stderr(#[serde(with = "wire::bytes")] Vec<u8>),
    /// A figure, or what the code passed to `display`.
    Display(Bundle),
}

/// How a cell ended. All but the notes and the report is the code's own word.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Its status, value and error.
    pub verdict: Verdict,
    /// The files that it made or changed in its working folder, unless that is a workspace.
    pub files: Vec<File>,
    /// The sandbox's report, if that ended with the cell.
    pub report: Option<Report>,
}

impl Outcome {
    pub(crate) fn of(verdict: Verdict) -> Self {
        Self { verdict, files: Vec::new(), report: None }
    }

    /// The last expression's value, as text.
    pub fn text(&self) -> Option<&str> {
        self.verdict.value.as_ref()?.get(PLAIN_TEXT).map(String::as_str)
    }
}

/// What a context is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct About {
    /// Its sandbox's name, in reports and audit logs.
    pub name: String,
    /// Its tier.
    pub tier: Tier,
    /// Its language.
    pub language: Language,
    /// What the user should be told about its start.
    pub notes: Vec<String>,
    /// For a named context: a hash of what it was started with.
    pub origin: Option<String>,
}

impl About {
    /// For [`Context::attach`].
    pub fn new(name: impl Into<String>, tier: Tier, language: Language) -> Self {
        Self { name: name.into(), tier, language, notes: Vec::new(), origin: None }
    }
}
