//! `${NAME:-default}`, and the files of `NAME=VALUE` lines that supply the values.

use std::collections::HashMap;

use crate::error::Result;
use crate::limits::{Budget, CHAIN};
use crate::secret;
use crate::source::Source;
use crate::text::{Place, Text, unset};
use crate::workload::Variable;

/// The variables that one project or build can see.
pub(crate) struct Variables {
    values: HashMap<String, String>,
    budget: Budget,
}

impl Variables {
    pub fn new() -> Self {
        Self { values: HashMap::new(), budget: Budget::of_substitution() }
    }

    /// A secret counts as set, to a value that is not known. No message can then quote it.
    pub fn set(&mut self, name: &str, value: &str) {
        let value =
            if secret::kind(name, value).is_some() { unset(name) } else { value.to_owned() };
        self.values.insert(name.to_owned(), value);
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// The same values, to which an inner scope can add.
    pub fn inner(&self, place: &Place) -> Result<Self> {
        let bytes = self.values.iter().map(|(name, value)| name.len() + value.len()).sum();
        self.budget.spend(bytes, place)?;
        Ok(Self { values: self.values.clone(), budget: self.budget.clone() })
    }

    /// Adds the variables of files that are not set yet. Of two files, the later one wins.
    pub fn fill_from(&mut self, sources: &[std::rc::Rc<Source>]) -> Result<()> {
        let fixed: std::collections::HashSet<_> = self.values.keys().cloned().collect();
        for source in sources {
            for (Variable { name, value, .. }, literal) in assignments(source)? {
                if !fixed.contains(&*name) {
                    let value = if literal { value } else { self.expand_or_open(&value)? };
                    self.set(&name, &value);
                }
            }
        }
        Ok(())
    }

    pub fn expand(&self, text: &Text) -> Result<Text> {
        if !text.contains('$') {
            return Ok(text.clone());
        }
        let (value, written) = self.substitute(text, 0, &text.place)?;
        Ok(Text { value: value.into(), written: written.into(), place: text.place.clone() })
    }

    /// For text whose own reader lets a stray `${` pass.
    pub fn expand_or_open(&self, text: &Text) -> Result<Text> {
        let closed =
            text.match_indices("${").take(CHAIN).all(|(at, _)| closing(&text[at + 2..]).is_some());
        if closed { self.expand(text) } else { Ok(text.with(&unset("..."))) }
    }

    /// The value, and what the file itself spells out of it.
    fn substitute(&self, text: &str, depth: usize, place: &Place) -> Result<(String, String)> {
        if depth > CHAIN {
            return Err(
                place.error(format!("defaults are nested more than {CHAIN} deep; flatten them"))
            );
        }
        let (mut value, mut written, mut rest) = (String::new(), String::new(), text);
        while let Some((plain, after)) = rest.split_once('$') {
            let (expression, length) = match after.strip_prefix('{') {
                Some(inside) => {
                    let unclosed =
                        || place.error("a `${` is not closed; write `$$` for a dollar sign");
                    let end = closing(inside).ok_or_else(unclosed)?;
                    (&inside[..end], end + 2)
                }
                None => (name_at(after), name_at(after).len()),
            };
            let (own_value, own_written) = match length {
                0 => ("$".into(), "$".into()),
                _ => self.evaluate(expression, depth, place)?,
            };
            self.budget.spend(own_value.len(), place)?;
            value.extend([plain, &own_value]);
            written.extend([plain, &own_written]);
            rest = &after[if after.starts_with('$') { 1 } else { length }..];
        }
        Ok((value + rest, written + rest))
    }

    fn evaluate(&self, expression: &str, depth: usize, place: &Place) -> Result<(String, String)> {
        let name = name_at(expression);
        let operation = &expression[name.len()..];
        let (value, operation) = match operation.strip_prefix(':') {
            Some(rest) => (self.get(name).filter(|value| !value.is_empty()), rest),
            None => (self.get(name), operation),
        };
        let operand = || self.substitute(&operation[1..], depth + 1, place);
        Ok(match (operation.chars().next(), value) {
            (Some('-'), None) | (Some('+'), Some(_)) => operand()?,
            // A default is in the file whether or not it is used.
            (Some('-'), Some(value)) => (value.into(), operand()?.1),
            (Some('+'), None) => Default::default(),
            (None | Some('?'), Some(value)) => (value.into(), unset(name)),
            _ => (unset(name), unset(name)),
        })
    }
}

/// The variable's name that `text` starts with, which may be empty.
pub(crate) fn name_at(text: &str) -> &str {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    if text.starts_with(|c: char| c.is_ascii_digit()) { "" } else { &text[..end] }
}

/// The offset of the brace that closes one just before `text`.
fn closing(text: &str) -> Option<usize> {
    let mut open = 1_usize;
    let balanced = text.bytes().position(|byte| {
        open = open + usize::from(byte == b'{') - usize::from(byte == b'}');
        open == 0
    });
    balanced.or_else(|| text.rfind('}'))
}

/// The variables in a file such as `.env`, each with whether it is in single quotes.
pub(crate) fn assignments(source: &Source) -> Result<Vec<(Variable, bool)>> {
    let (text, mut found, mut at) = (source.text.as_str(), Vec::new(), 0);
    let line_end = |from: usize| text[from..].find('\n').map_or(text.len(), |end| from + end);
    while at < text.len() {
        let (start, mut end) = (at, line_end(at));
        let line = text[start..end].trim_start();
        if let Some((name, value)) = line.split_once(['=', ':']).filter(|_| !line.starts_with('#'))
        {
            let (place, value) = (source.place(start..end), value.trim_start());
            let mark = value.chars().next().filter(|first| matches!(first, '"' | '\''));
            let value = match mark {
                None => value.split(" #").next().unwrap_or_default().trim_end(),
                Some(mark) => {
                    let inside = end - value.len() + 1;
                    let unclosed = || place.error("a quote is not closed");
                    let close = inside + quote_end(&text[inside..], mark).ok_or_else(unclosed)?;
                    end = line_end(close);
                    &text[inside..close]
                }
            };
            let name = name.split_whitespace().last().unwrap_or_default().into();
            found.push((
                Variable { set_apart: true, ..Variable::new(&name, Text::new(value, &place)) },
                mark == Some('\''),
            ));
        }
        at = end + 1;
    }
    Ok(found)
}

fn quote_end(text: &str, mark: char) -> Option<usize> {
    let mut escaped = false;
    text.find(|c| {
        let ends = c == mark && !escaped;
        escaped = c == '\\' && !escaped;
        ends
    })
}
