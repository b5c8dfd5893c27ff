//! An interpreter among the other commands of a long-lived sandbox.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;

use bulkhead_plan::code::Language;
use bulkhead_runtime::Command;
use bulkhead_runtime::kept::{Kept, Streams};

use super::{About, Context, worker_command};
use crate::error::{Result, Step, refused};

/// [`worker_command`] for a long-lived sandbox. The plan's time limit is for each cell, not for it.
pub fn interpreter_command(language: Language, folder: Option<&Path>) -> Command {
    folder.into_iter().fold(Command::new(worker_command(language)).untimed(), Command::folder)
}

impl Context {
    /// Starts an interpreter in `kept`, whose plan needs
    /// [`own::show_binary`](bulkhead_runtime::own::show_binary). It works in `folder`, or else
    /// where commands do. Dropping the context kills it, with all that it has started.
    pub fn launch(kept: &Kept, language: Language, folder: Option<&Path>) -> Result<Self> {
        let about = About::new(kept.name(), kept.info()?.plan.tier, language);
        let command = interpreter_command(language, folder);
        let process = kept.launch(&command, Streams::Pipes { stdin: true }, None)?;
        let Some(input) = process.stdin.filter(|_| process.id != 0) else {
            let notes = process.handle.wait()?.notes.join("; ");
            return refused(format!("cannot start the interpreter: {notes}"));
        };
        let join = || {
            let (ours, theirs) = UnixStream::pair()?;
            let requests = theirs.try_clone()?;
            thread::Builder::new().spawn(move || pump(&mut &requests, &mut File::from(input)))?;
            thread::Builder::new().spawn(move || {
                pump(&mut File::from(process.stdout), &mut &theirs);
                _ = theirs.shutdown(Shutdown::Both);
            })?;
            io::Result::Ok(ours)
        };
        let mut context = Self::attach(join().step("reach the interpreter")?, about)?;
        context.command = Some(process.handle);
        Ok(context)
    }
}

/// With the types hidden, `io::copy` does not splice, which would lock the pipe while it waits.
fn pump(from: &mut dyn Read, to: &mut dyn Write) {
    _ = io::copy(from, to);
}
