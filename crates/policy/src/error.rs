//! Why a policy was refused, and where.

use std::fmt;

use bulkhead_plan::text::Printable;

/// A refused policy or flag. It displays as the place, the reason and, for a file, the offending
/// line. All of that is safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    place: String,
    message: String,
    line: Option<(usize, String)>,
}

impl Error {
    pub(crate) fn new(place: impl Into<String>, message: impl Into<String>) -> Self {
        Self { place: place.into(), message: message.into(), line: None }
    }

    /// An error on the line of `text` that holds the byte at `offset`.
    pub(crate) fn in_text(file: &str, text: &str, offset: usize, message: String) -> Self {
        // A parser blames the end of the input for what the last line left open.
        let offset = offset.min(text.trim_end().len());
        let number = line_number(text, offset);
        let line = text.split('\n').nth(number - 1).unwrap_or_default();
        let line = shorten(line.trim(), 160).replace('\t', " ");
        Self { place: format!("{file}:{number}"), message, line: Some((number, line)) }
    }

    pub(crate) fn without_its_text(self) -> Self {
        Self { line: self.line.map(|(number, _)| (number, "...".into())), ..self }
    }

    /// The line of the policy file that is at fault, from 1.
    pub fn line(&self) -> Option<usize> {
        self.line.as_ref().map(|(number, _)| *number)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", Printable(&self.place), Printable(&self.message))?;
        match &self.line {
            Some((number, line)) => write!(out, "\n  {number} | {}", Printable(line)),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

pub(crate) fn line_number(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// The user's text, as a message quotes it.
pub(crate) fn quote(text: impl fmt::Display) -> String {
    format!("`{}`", shorten(&text.to_string(), 120))
}

fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
