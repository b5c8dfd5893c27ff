//! Writes to the caller's streams without the panic that `println!` has for a closed one.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, Write};

use bulkhead_plan::text::{Printable, ascii_json};

use crate::error::Error;

/// Writes a result and a newline to stdout. A reader that has left, such as `head`, is no error.
pub fn print(text: impl Display) -> Result<(), Error> {
    match io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Writes JSON to stdout.
pub fn print_json(value: &serde_json::Value) -> Result<(), Error> {
    print(json_text(value))
}

/// JSON that is safe for a terminal.
pub fn json_text(value: &serde_json::Value) -> String {
    ascii_json(format!("{value:#}"))
}

/// Writes `bulkhead: message` to stderr, in one piece so that it is not interleaved.
pub fn say(message: impl Display) {
    // With stderr gone there is nowhere to report the failure.
    let _ = io::stderr().write_all(format!("bulkhead: {message}\n").as_bytes());
}

/// A path or a value, made safe for a terminal.
pub fn shown(text: impl AsRef<OsStr>) -> String {
    Printable(&text.as_ref().to_string_lossy()).to_string()
}

/// A path as one word of a command that the user can paste into a shell.
pub fn shell_word(text: impl AsRef<OsStr>) -> String {
    let text = shown(text);
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+@".contains(&byte)) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
