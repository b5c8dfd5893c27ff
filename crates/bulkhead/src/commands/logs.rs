//! `bulkhead logs`.

use std::io::{self, BufRead, BufReader, ErrorKind, IsTerminal, Read, Write};
use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use bulkhead_plan::text::write_safely;
use clap::Args;

use super::Action;
use crate::error::Error;
use crate::kept;

const PAUSE: Duration = Duration::from_millis(100);
/// A longer line is passed on in pieces.
const MAX_LINE: u64 = 64 << 10;

/// Show what a sandbox's background commands have written
#[derive(Args)]
pub struct Logs {
    /// The sandbox
    name: String,
    /// Go on until the sandbox stops
    #[arg(long, short)]
    follow: bool,
    /// Start this many lines before the end
    #[arg(long, short = 'n', value_name = "LINES")]
    tail: Option<usize>,
    /// Write the bytes as they are, and do not escape what a terminal would act on
    #[arg(long)]
    raw: bool,
}

impl Action for Logs {
    fn run(self) -> Result<ExitCode, Error> {
        if self.raw && io::stdout().is_terminal() {
            return Err(Error::new(
                "--raw would let the sandbox drive this terminal; redirect it to a file",
            ));
        }
        let mut output = BufReader::new(kept::named(&self.name)?.output()?);
        let mut relay = || -> io::Result<()> {
            let (mut tail, mut more) = (self.tail, true);
            while more {
                more = self.follow && output.get_ref().is_live();
                let lines = lines(&mut output)?;
                let skipped = tail.take().map_or(0, |tail| lines.len().saturating_sub(tail));
                self.write(&lines[skipped..].concat())?;
                sleep(if more && lines.is_empty() { PAUSE } else { Duration::ZERO });
            }
            Ok(())
        };
        match relay() {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                Err(Error::new(format!("cannot show the output: {error}")))
            }
            _ => Ok(ExitCode::SUCCESS),
        }
    }
}

impl Logs {
    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let mut text = String::new();
        if !self.raw {
            write_safely(bytes, &mut text);
        }
        io::stdout()
            .write_all(if self.raw { bytes } else { text.as_bytes() })
            .and_then(|()| io::stdout().flush())
    }
}

/// What there is now, up to more than a log holds, so that a fast writer cannot fill our memory.
fn lines(output: &mut impl BufRead) -> io::Result<Vec<Vec<u8>>> {
    let (mut output, mut lines) = (output.take(16 << 20), Vec::new());
    loop {
        let mut line = Vec::new();
        match (&mut output).take(MAX_LINE).read_until(b'\n', &mut line)? {
            0 => return Ok(lines),
            _ => lines.push(line),
        }
    }
}
