//! A unified diff that shows no secret and cannot drive a terminal.

use std::path::Path;
use std::rc::Rc;

use bulkhead_plan::text::Printable;
use similar::TextDiff;

use super::write::Revision;
use crate::files::Files;
use crate::rules::secrets;
use crate::secret;
use crate::workload::Workload;

const HIDDEN: &str = "<hidden>";

/// A file's name, and text in it that holds a secret.
pub(super) type Secret = (Rc<str>, String);

pub(super) fn secrets(workload: &Workload, files: &Files) -> Vec<Secret> {
    let mut found = Vec::new();
    for (text, _) in secrets::found(workload) {
        let source = files.cached(Path::new(&*text.place.file));
        let spelled = source
            .as_ref()
            .and_then(|source| source.text.get(text.place.span.clone()))
            .unwrap_or_default();
        // The value is also listed for an alias's sake, unless it is so short that it is everywhere.
        let lines = spelled.lines().chain(text.written.lines().filter(|line| line.len() >= 6));
        found.extend(
            lines
                .map(str::trim)
                .filter(|line| !line.is_empty())
                .map(|line| (text.place.file.clone(), line.to_owned())),
        );
    }
    found
}

/// The diff, and whether it is still exact. Context is given up before anything is hidden.
pub(super) fn unified(revision: &Revision, secrets: &[Secret]) -> (String, bool) {
    let Revision { before, after } = revision;
    let old = before
        .as_ref()
        .map(|source| format!("{}{}", source.mark(), source.text))
        .unwrap_or_default();
    let new = format!("{}{}", after.mark(), after.text);
    let name = Printable(&after.name).to_string();
    let secrets: Vec<_> = secrets
        .iter()
        .filter(|(file, _)| *file == after.name)
        .map(|(_, text)| text.as_str())
        .collect();
    let diff = TextDiff::from_lines(&old, &new);
    let header =
        format!("--- {}\n+++ {name}\n", if before.is_some() { &name } else { "/dev/null" });
    let mut shown = String::new();
    for context in (0..=3).rev() {
        let exact = diff.unified_diff().context_radius(context).to_string();
        shown = exact.split_inclusive('\n').map(|line| safe(line, &secrets)).collect();
        if shown == exact {
            return (header + &shown, true);
        }
    }
    (header + &shown, false)
}

fn safe(line: &str, secrets: &[&str]) -> String {
    let body = line.trim_end_matches('\n');
    let body = body.strip_suffix('\r').unwrap_or(body);
    let mark = body
        .char_indices()
        .nth(1)
        .map_or(body.len(), |(at, c)| if c == '\u{feff}' { at + c.len_utf8() } else { at });
    if line.starts_with("@@") {
        return line.into();
    }
    let mut text =
        secrets.iter().fold(body[mark..].to_owned(), |text, secret| text.replace(secret, HIDDEN));
    // Comments and unused blocks hold secrets that no workload knows of.
    let assigned = text.split_once([':', '=']).and_then(|(name, value)| {
        let name = name.trim_matches([' ', '\t', '"', '\'', '#', '-']);
        secret::kind(name, value.trim_matches([' ', '"', '\'', ',']))
            .filter(|_| !name.contains('$'))
    });
    if secret::by_shape(&text).or(assigned.filter(|_| !text.contains(HIDDEN))).is_some() {
        text = HIDDEN.into();
    }
    let text: Vec<_> = text.split('\t').map(|part| Printable(part).to_string()).collect();
    [&body[..mark], &text.join("\t"), &line[body.len()..]].concat()
}
