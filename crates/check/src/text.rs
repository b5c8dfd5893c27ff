//! Strings that remember where they were written.

use std::ops::{Deref, Range};
use std::rc::Rc;

use crate::error::Error;

/// Stands for the `$` of a variable whose value is not known. No file that is read holds a NUL.
pub(crate) const UNSET: char = '\0';

/// A stretch of a file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub file: Rc<str>,
    /// From 1. It is 0 for what was not read from a file's text.
    pub line: u32,
    pub span: Range<usize>,
}

impl Place {
    pub fn named(name: &str) -> Self {
        Self { file: name.into(), ..Self::default() }
    }

    pub fn line(&self) -> Option<u32> {
        (self.line > 0).then_some(self.line)
    }

    pub fn error(&self, message: impl Into<String>) -> Error {
        Error { file: self.file.to_string(), line: self.line(), message: message.into() }
    }
}

/// A string, with its variables replaced.
#[derive(Clone, Debug, Default)]
pub(crate) struct Text {
    pub value: Rc<str>,
    /// What the file alone spells out: the value with every outside variable [`UNSET`].
    pub written: Rc<str>,
    pub place: Place,
}

impl Text {
    pub fn new(value: &str, place: &Place) -> Self {
        let value: Rc<str> = value.into();
        Self { written: value.clone(), value, place: place.clone() }
    }

    /// Another string at the same place.
    pub fn with(&self, value: &str) -> Self {
        Self::new(value, &self.place)
    }

    /// What comes before the first `separator`, and what comes after it.
    pub fn divide(&self, separator: char) -> (Self, Option<Self>) {
        let Some((head, tail)) = self.value.split_once(separator) else {
            return (self.clone(), None);
        };
        let written = self.written.split_once(separator).map_or("\0", |(_, tail)| tail);
        (self.with(head), Some(Self { written: written.into(), ..self.with(tail) }))
    }

    /// Whether part of it comes from a variable whose value is not known.
    pub fn is_open(&self) -> bool {
        self.value.contains(UNSET)
    }

    /// Why an open string cannot be judged.
    pub fn why_open(&self) -> String {
        let rest = self.value.split_once(UNSET).map_or("", |(_, rest)| rest);
        let end = rest.find('}').map_or(0, |end| end + 1);
        let variable = quote(&format!("${}", &rest[..end]));
        format!("it depends on {variable}, whose value is not known here")
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.value
    }
}

/// What stands in a string for the variable `name`, whose value is not known.
pub(crate) fn unset(name: &str) -> String {
    format!("{UNSET}{{{name}}}")
}

/// A file's text, as a message quotes it.
pub(crate) fn quote(text: &str) -> String {
    let shown: String = text.chars().take(120).map(|c| if c == UNSET { '$' } else { c }).collect();
    format!("`{shown}{}`", if shown.len() < text.len() { "..." } else { "" })
}

/// `a`, `a and b`, or `a, b and c`.
pub(crate) fn listed(items: &[impl AsRef<str>]) -> String {
    let items: Vec<_> = items.iter().map(AsRef::as_ref).collect();
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

/// Whether `word` is one of the space-separated `words`.
pub(crate) fn among(words: &str, word: &str) -> bool {
    words.split_ascii_whitespace().any(|own| own == word)
}
