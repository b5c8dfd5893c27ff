//! The report as JSON.

use std::fmt::Write;

use serde::Serialize;

use super::{Finding, Report, Summary};
use crate::error::Error;

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    findings: &'a [Finding],
    summary: Summary,
    errors: &'a [Error],
    skipped: &'a [Error],
}

impl Report {
    /// `{"findings": [...], ...}`, safe to print.
    pub fn to_json(&self) -> String {
        let Self { findings, errors, skipped } = self;
        printable(&Document { version: 1, findings, summary: self.summary(), errors, skipped })
    }
}

/// JSON in printable ASCII. JSON itself lets through characters that a terminal acts on.
pub(crate) fn printable(value: &impl Serialize) -> String {
    let json = serde_json::to_string_pretty(value).expect("every key is a string");
    if json.bytes().all(|byte| byte < 0x7f) {
        return json;
    }
    json.encode_utf16().fold(String::with_capacity(json.len()), |mut text, unit| {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => text.push(byte.into()),
            _ => write!(text, "\\u{unit:04x}").expect("a string takes any text"),
        }
        text
    })
}
