//! What the `bulkhead` binary does inside a sandbox: it holds the engine, or an interpreter.
//!
//! Nothing here is a wall. The code may take the worker over, and is then still in the sandbox.

mod engine;
mod folder;
mod native;
mod outbox;

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::path::PathBuf;
use std::process::{self, ExitCode};
use std::sync::{Arc, mpsc};
use std::{env, thread};

use bulkhead_plan::Access;
use bulkhead_plan::code::{Language, Verdict};
use bulkhead_plan::report::{Exit, Reason};
use bulkhead_runtime::own;
use bulkhead_wasm::Limits;
use serde::{Deserialize, Serialize};

use self::folder::Folder;
use self::outbox::Outbox;
use crate::code::{Cell, Outcome};
use crate::error::{Result, Step};
use crate::wire::{self, Reply, Request};

pub const ROLE: &str = "--worker";
pub const COMPILED: &str = "/.bulkhead/compiled";
pub const GUEST: &str = "/.bulkhead/guest";
pub const PACKAGES: &str = "/.bulkhead/packages";
pub const VERDICT_FOLDER: &str = "/dev/shm";
pub const VERDICT: &str = ".verdict";
/// The status of a worker whose compiled code does not fit.
pub const STALE: u8 = 126;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// WebAssembly in, and machine code out.
    Compile,
    /// `quickjs.wasm` in, and the guest out.
    PreinitialiseJavascript,
    /// Runs [`COMPILED`] with the rest of the arguments.
    Program(Enclosure),
    /// Serves cells, with a guest or else the sandbox's own interpreter.
    Interpreter { language: Language, own_folder: bool, guest: Option<Enclosure> },
}

/// The part of the jail that a guest gets.
#[derive(Debug, Serialize, Deserialize)]
pub struct Enclosure {
    pub workspace: Option<(PathBuf, Access)>,
    pub mounts: Vec<(PathBuf, Access)>,
    pub variables: Vec<String>,
    pub stack: usize,
    pub limits: Limits,
}

/// The command line that does `work`. A path that is not UTF-8 makes one that fails.
pub fn command(work: &Work) -> Vec<OsString> {
    vec![own::BINARY.into(), ROLE.into(), serde_json::to_string(work).unwrap_or_default().into()]
}

pub fn main() -> ExitCode {
    let work = env::args().nth(2).and_then(|json| serde_json::from_str(&json).ok());
    ExitCode::from(match work {
        Some(Work::Compile) => engine::filter(|engine, wasm| engine.compile(wasm)?.to_bytes()),
        Some(Work::PreinitialiseJavascript) => {
            engine::filter(bulkhead_wasm::preinitialise_javascript)
        }
        Some(Work::Program(enclosure)) => engine::run_program(&enclosure),
        Some(Work::Interpreter { language, own_folder, guest }) => {
            let outbox = Outbox::start();
            let Err(error) = serve(language, own_folder, guest.as_ref(), &outbox);
            outbox.send(&Reply::Failed(error.to_string()));
            Exit::SETUP_FAILED.code
        }
        None => Exit::SETUP_FAILED.code,
    })
}

trait Interpreter {
    fn run(&mut self, cell: &Cell, name: &str) -> Result<Verdict>;
    fn switch(&self) -> Box<dyn Switch>;
}

/// An interpreter's interrupt, as the thread that reads requests has it.
trait Switch: Send {
    /// False if the last cell cannot be interrupted, but only ended.
    fn interrupt(&self, last: bool) -> bool;
    fn withdraw(&self);
}

fn serve(
    language: Language,
    own_folder: bool,
    guest: Option<&Enclosure>,
    outbox: &Arc<Outbox>,
) -> Result<std::convert::Infallible> {
    let mut folder = own_folder.then(Folder::enter).transpose()?;
    let mut interpreter: Box<dyn Interpreter> = match guest {
        Some(enclosure) => Box::new(engine::Guest::start(language, enclosure, outbox.clone())?),
        None => Box::new(native::Child::start(language, outbox.clone())?),
    };
    let (sender, cells) = mpsc::channel();
    let (switch, replies) = (interpreter.switch(), outbox.clone());
    thread::Builder::new()
        .spawn(move || listen(&sender, &*switch, &replies))
        .step("start a thread")?;

    for (index, cell) in cells.into_iter().enumerate() {
        let placed = match &mut folder {
            Some(folder) => folder.place(&cell.files),
            None if cell.files.is_empty() => Ok(()),
            None => {
                crate::error::refused("the code works in a workspace, so put its input files there")
            }
        };
        if let Err(error) = placed {
            outbox.send(&Reply::Failed(error.to_string()));
            continue;
        }
        let name = cell.name.clone().unwrap_or_else(|| format!("<cell {}>", index + 1));
        let mut outcome = Outcome::of(interpreter.run(&cell, &name)?);
        if let Some(folder) = &mut folder {
            outcome.files = folder.changes(&mut outcome.verdict.notes);
        }
        finish(outcome, outbox);
    }
    process::exit(0)
}

/// A fatal verdict's status is also the worker's, by which the jail tells a kill for memory.
fn finish(outcome: Outcome, outbox: &Outbox) {
    let (fatal, code) = (outcome.verdict.fatal, outcome.verdict.exit.code);
    outbox.send(&Reply::Done(outcome.into()));
    if fatal {
        process::exit(code.into());
    }
}

fn listen(cells: &mpsc::Sender<Cell>, switch: &dyn Switch, outbox: &Outbox) {
    let (mut input, mut last) = (BufReader::with_capacity(64 << 10, io::stdin()), false);
    loop {
        match wire::receive(&mut input) {
            Ok(Request::Run(cell)) => {
                switch.withdraw();
                last = cell.last;
                _ = cells.send(cell);
            }
            Ok(Request::Interrupt) if switch.interrupt(last) => {}
            Ok(Request::Interrupt) => {
                finish(Outcome::of(Verdict::fatal(Exit::because(Reason::Interrupted))), outbox)
            }
            Ok(Request::Close) | Err(_) => process::exit(outbox.parting_status()),
        }
    }
}
