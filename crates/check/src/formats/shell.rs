//! Splits one shell command into words. Nothing is run, so most expansions stay unknown.

use crate::error::Result;
use crate::source::Source;
use crate::text::{Text, unset};
use crate::variables::name_at;

/// The words from `start` to the end of the command, and the offset of that end. `enclosed_by` is
/// the quote that the whole command is in, as in `ssh host "docker run ..."`.
pub(super) fn command(
    source: &Source,
    start: usize,
    enclosed_by: Option<char>,
) -> Result<(Vec<Text>, usize)> {
    let mut lexer = Lexer { source, at: start, enclosed_by };
    let mut words = Vec::new();
    loop {
        while lexer.skip_continuation() || lexer.skip(" ") || lexer.skip("\t") {}
        if lexer.at_end() || lexer.rest().starts_with('#') {
            return Ok((words, lexer.at));
        }
        // A comment in backquotes, which is how a long command is annotated.
        let is_remark = lexer.rest().starts_with("`#");
        words.extend(Some(lexer.word()?).filter(|_| !is_remark));
    }
}

struct Lexer<'a> {
    source: &'a Source,
    at: usize,
    enclosed_by: Option<char>,
}

impl<'a> Lexer<'a> {
    fn rest(&self) -> &'a str {
        &self.source.text[self.at..]
    }

    fn next(&mut self) -> Option<char> {
        self.rest().chars().next().inspect(|c| self.at += c.len_utf8())
    }

    fn skip(&mut self, text: &str) -> bool {
        let found = self.rest().starts_with(text);
        self.at += if found { text.len() } else { 0 };
        found
    }

    /// A backslash that ends a line. Pasted commands often have blanks after it.
    fn skip_continuation(&mut self) -> bool {
        let after =
            self.rest().strip_prefix('\\').map(|after| after.trim_start_matches([' ', '\t', '\r']));
        let after = after.and_then(|after| after.strip_prefix('\n'));
        after.inspect(|after| self.at = self.source.text.len() - after.len()).is_some()
    }

    fn at_end(&self) -> bool {
        self.rest()
            .chars()
            .next()
            .is_none_or(|c| "\r\n;&|)".contains(c) || Some(c) == self.enclosed_by)
    }

    fn word(&mut self) -> Result<Text> {
        let (start, mut word, mut quote) = (self.at, String::new(), None);
        let unclosed = || {
            self.source
                .place(start..start)
                .error("a quote or a bracket in this command is not closed")
        };
        while quote.is_some() || !self.at_end() && !self.rest().starts_with([' ', '\t']) {
            if quote != Some('\'') && self.skip_continuation() {
                continue;
            }
            match (self.next().ok_or_else(unclosed)?, quote) {
                (c, Some(open)) if c == open => quote = None,
                (c, Some('\'')) => word.push(c),
                (c @ ('"' | '\''), None) => quote = Some(c),
                // Windows paths keep their backslashes.
                ('\\', _) if self.rest().starts_with(|c: char| !c.is_alphanumeric()) => {
                    word.extend(self.next())
                }
                ('$', _) => word += &self.expansion().ok_or_else(unclosed)?,
                ('`', _) => word += &value_of(self.until('`', '`').ok_or_else(unclosed)?, true),
                (c, _) => word.push(c),
            }
        }
        Ok(Text::new(&word, &self.source.place(start..self.at)))
    }

    /// What follows a `$`.
    fn expansion(&mut self) -> Option<String> {
        if self.skip("(") {
            return Some(value_of(self.until('(', ')')?, true));
        }
        if self.skip("{") {
            return Some(value_of(self.until('{', '}')?, false));
        }
        let special = self.rest().get(..1).filter(|first| "@*0123456789".contains(first));
        let name = special.unwrap_or(name_at(self.rest()));
        self.at += name.len();
        Some(if name.is_empty() { "$".into() } else { value_of(name, false) })
    }

    fn until(&mut self, open: char, close: char) -> Option<&'a str> {
        let (start, mut depth) = (self.at, 1);
        while depth > 0 {
            let c = self.next()?;
            depth += if c == close { -1 } else { i32::from(c == open) };
        }
        Some(&self.source.text[start..self.at - 1])
    }
}

/// A script may set any other variable on its way, so the caller's values say nothing.
fn value_of(expression: &str, is_command: bool) -> String {
    match expression.trim() {
        "pwd" | "PWD" | "CURDIR" => ".".into(),
        "HOME" => "~".into(),
        _ if is_command || name_at(expression).is_empty() => unset("..."),
        _ => unset(name_at(expression)),
    }
}
