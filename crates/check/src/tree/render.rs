//! Writes a tree as YAML or JSON.

use bulkhead_plan::text::Printable;

use super::{Node, Style, Value, json};
use crate::source::Source;
use crate::text::among;

const WIDTH: usize = 80;

impl From<serde_json::Value> for Node {
    fn from(value: serde_json::Value) -> Self {
        let parsed = json::parse(&Source::new("", None, value.to_string()));
        parsed.ok().and_then(|mut own| own.documents.pop()).expect("our own JSON is valid")
    }
}

/// Whether it takes lines of its own in YAML.
pub(crate) fn is_block(node: &Node) -> bool {
    node.children().next().is_some()
}

/// A collection as YAML lines, or any other value as one.
pub(crate) fn block(node: &Node) -> Vec<String> {
    match &node.value {
        Value::List(items) if is_block(node) => items.iter().flat_map(item).collect(),
        Value::Map(map) if is_block(node) => {
            map.iter().flat_map(|(key, node)| entry(key, node)).collect()
        }
        Value::Scalar { value, .. }
            if node.layout.style == Style::Plain && !value.contains('\n')
                || is_word(value, ":=") =>
        {
            vec![value.to_string()]
        }
        _ => vec![flow(node, false)],
    }
}

pub(crate) fn entry(key: &str, node: &Node) -> Vec<String> {
    let (key, lines) = (string(key, false), block(node));
    match is_block(node) {
        true => [format!("{key}:")]
            .into_iter()
            .chain(lines.iter().map(|line| format!("  {line}")))
            .collect(),
        false => vec![format!("{key}: {}", lines.concat())],
    }
}

pub(crate) fn item(node: &Node) -> Vec<String> {
    let lines = block(node).into_iter().enumerate();
    lines.map(|(index, line)| format!("{} {line}", if index == 0 { '-' } else { ' ' })).collect()
}

/// On one line, with brackets and braces.
pub(crate) fn flow(node: &Node, is_json: bool) -> String {
    match &node.value {
        Value::Null => "null".into(),
        Value::Scalar { value, .. }
            if node.layout.style == Style::Plain
                && !value.contains([',', ':', '[', ']', '{', '}', '\n']) =>
        {
            value.to_string()
        }
        Value::Scalar { value, .. } => string(value, is_json),
        Value::List(items) => format!(
            "[{}]",
            items.iter().map(|item| flow(item, is_json)).collect::<Vec<_>>().join(", ")
        ),
        Value::Map(map) => {
            let entries = map
                .iter()
                .map(|(key, node)| format!("{}: {}", string(key, is_json), flow(node, is_json)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
    }
}

/// Like [`flow`], but what is too long for a line is spread over several, indented by `unit`.
pub(crate) fn spread(node: &Node, is_json: bool, unit: &str) -> Vec<String> {
    let line = flow(node, is_json);
    let (open, close, children): (_, _, Vec<_>) = match &node.value {
        Value::List(items) if line.len() > WIDTH => {
            ("[", "]", items.iter().map(|item| (String::new(), item)).collect())
        }
        Value::Map(map) if line.len() > WIDTH => {
            ("{", "}", map.iter().map(|(key, node)| (string(key, is_json) + ": ", node)).collect())
        }
        _ => return vec![line],
    };
    let mut lines = vec![open.to_owned()];
    for (index, (key, child)) in children.iter().enumerate() {
        let comma = if index + 1 < children.len() { "," } else { "" };
        let text = format!("{key}{}{comma}", spread(child, is_json, unit).join("\n"));
        lines.extend(text.lines().map(|line| format!("{unit}{line}")));
    }
    lines.push(close.into());
    lines
}

pub(crate) fn string(text: &str, is_json: bool) -> String {
    if !is_json && is_word(text, "") {
        return text.into();
    }
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".into(),
        _ if !c.is_ascii_graphic() && Printable(&c.to_string()).to_string() != c.to_string()
            || matches!(c, '\u{fffe}' | '\u{ffff}') =>
        {
            format!("\\u{:04x}", u32::from(c))
        }
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// Whether every version of YAML reads it as this string without quotes.
fn is_word(text: &str, also: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "/_.-".contains(c) || also.contains(c))
        && !text.ends_with(':')
        && !among("true false yes no y n on off null", &text.to_ascii_lowercase())
}
