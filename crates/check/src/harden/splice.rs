//! The stretches of text to replace so that a value is added, changed or removed, in the style of
//! what surrounds it.

use std::ops::Range;

use crate::source::Source;
use crate::tree::{Node, Origin, Style, Value, render};

/// A stretch, and what takes its place.
pub(super) type Splice = (Range<usize>, String);

/// Splices at one offset keep their order. `None` if two overlap.
pub(super) fn apply(text: &str, mut splices: Vec<Splice>) -> Option<String> {
    splices.sort_by_key(|(range, _)| (range.start, range.end));
    splices.dedup_by(|a, b| a == b && !a.0.is_empty());
    let (mut result, mut done) = (String::with_capacity(text.len()), 0);
    for (range, new) in splices {
        result.extend([text.get(done..range.start)?, &new]);
        done = range.end;
    }
    Some(result + text.get(done..)?)
}

pub(super) struct Splicer<'a> {
    pub source: &'a Source,
    pub is_json: bool,
}

/// A child with its key.
fn extent(node: &Node) -> Range<usize> {
    let (key, span) = (&node.layout.key, &node.place.span);
    match key.is_empty() {
        true => span.clone(),
        false => key.start..if span.is_empty() { key.end + 1 } else { span.end },
    }
}

fn written(parent: &Node) -> impl DoubleEndedIterator<Item = &Node> {
    parent.children().filter(|node| node.layout.origin != Origin::Merged)
}

fn ends_in_lines(node: &Node) -> bool {
    node.layout.style == Style::Lines || node.children().next_back().is_some_and(ends_in_lines)
}

fn is_flow(node: &Node) -> bool {
    node.layout.style == Style::Enclosed
}

impl Splicer<'_> {
    /// Adds an entry, or without a key an item, at the end.
    pub fn insert(&self, parent: &Node, key: Option<&str>, value: &Node) -> Option<Vec<Splice>> {
        if is_flow(parent) {
            return Some(self.insert_in_flow(parent, key, value));
        }
        let first = written(parent).next();
        let (column, lines) = match key {
            Some(key) => (
                self.column(first.map_or(parent.place.span.start, |node| extent(node).start)),
                render::entry(key, value),
            ),
            None => (self.column(self.dash(first?)?), render::item(value)),
        };
        // Comments that are indented further belong to what they follow.
        let mut end = self.source.line_at(parent.place.span.end.checked_sub(1)?).end;
        while let Some(next) = self.next_line(end).filter(|line| {
            self.indent(line.start).len() > column && self.at(line).trim_start().starts_with('#')
        }) {
            end = next.end;
        }
        // A line break after an unended `|` at the end of the file would become part of its value.
        if let Some(last) = written(parent)
            .next_back()
            .filter(|last| end == self.source.text.len() && ends_in_lines(last))
        {
            end = self
                .source
                .line_at(self.source.line_at(extent(last).start).start.checked_sub(1)?)
                .end;
        }
        Some(vec![(end..end, self.lines(&" ".repeat(column), &lines))])
    }

    fn insert_in_flow(&self, parent: &Node, key: Option<&str>, value: &Node) -> Vec<Splice> {
        let key = key.map(|key| render::string(key, self.is_json) + ": ").unwrap_or_default();
        let inline = format!("{key}{}", render::flow(value, self.is_json));
        let Some(last) = written(parent).map(extent).max_by_key(|last| last.end) else {
            let inside = parent.place.span.start + 1;
            return vec![(
                inside..inside,
                inline + if render::is_block(parent) { ", " } else { "" },
            )];
        };
        let line_end = self.source.line_at(last.end).end.max(last.end);
        let after = self.at(&(last.end..line_end)).trim_start();
        let remark = after.trim_start_matches(',').trim_start();
        if !(remark.is_empty() || remark.starts_with('#') || remark.starts_with("//")) {
            return vec![(last.end..last.end, format!(", {inline}"))];
        }
        let indent = self.indent(last.start);
        let unit = indent
            .strip_prefix(self.indent(parent.place.span.start))
            .filter(|unit| !unit.is_empty());
        let mut lines = render::spread(value, self.is_json, unit.unwrap_or("  "));
        lines[0].insert_str(0, &key);
        let added = self.lines(indent, &lines);
        match after.starts_with(',') {
            true => vec![(line_end..line_end, added + ",")],
            false => vec![(last.end..last.end, ",".into()), (line_end..line_end, added)],
        }
    }

    pub fn replace(&self, parent: &Node, old: &Node, new: &Node) -> Option<Vec<Splice>> {
        let span = old.place.span.clone();
        if old.layout.key.is_empty() || is_flow(parent) && !span.is_empty() {
            return Some(vec![(span, render::flow(new, self.is_json))]);
        }
        let colon = self.after_colon(old)?;
        let end = if span.is_empty() { colon } else { span.end };
        Some(if is_flow(parent) {
            vec![(colon..end, format!(" {}", render::flow(new, self.is_json)))]
        } else if render::is_block(new) {
            let (indent, line_end) =
                (" ".repeat(self.column(old.layout.key.start) + 2), self.source.line_at(end).end);
            vec![
                (colon..end, String::new()),
                (line_end..line_end, self.lines(&indent, &render::block(new))),
            ]
        } else if span.is_empty() {
            vec![(colon..end, format!(" {}", render::block(new).concat()))]
        } else {
            vec![(span, render::block(new).concat())]
        })
    }

    /// `outer` is the parent's parent. Comments on the removed lines stay.
    pub fn remove(&self, outer: &Node, parent: &Node, node: &Node) -> Option<Vec<Splice>> {
        if is_flow(parent) {
            return Some(self.remove_from_flow(parent, node));
        }
        let start = if parent.as_list().is_some() { self.dash(node)? } else { extent(node).start };
        let (first, last) = (self.source.line_at(start), self.source.line_at(extent(node).end - 1));
        let before = self.source.line_at(first.start.checked_sub(1)?).end;
        let mut splices = vec![(
            before..last.end,
            self.lines(self.indent(start), &self.comments(node, first.start..last.end)),
        )];
        if parent.children().count() == 1 && outer.as_map().is_some() {
            // After the key's tag or anchor, and before its comment.
            let key_line =
                self.after_colon(parent)?..self.source.line_at(parent.layout.key.end).end;
            let end = key_line.start + self.at(&key_line).split(" #").next()?.trim_end().len();
            splices.push((end..end, if parent.as_list().is_some() { " []" } else { " {}" }.into()));
        }
        Some(splices)
    }

    fn remove_from_flow(&self, parent: &Node, node: &Node) -> Vec<Splice> {
        let comma_at = |offset: usize| {
            let rest = self.source.text[offset..].trim_start().strip_prefix(',');
            rest.map(|rest| self.source.text.len() - rest.len() - 1)
        };
        let mut range = extent(node);
        let previous =
            written(parent).map(|other| extent(other).end).filter(|end| *end <= range.start).max();
        let mut splices = Vec::new();
        match (comma_at(range.end), previous.and_then(comma_at)) {
            (Some(comma), _) => {
                range.end = comma + 1 + usize::from(self.source.text[comma + 1..].starts_with(' '))
            }
            (None, Some(comma))
                if self.at(&(comma + 1..range.start)).trim_matches(' ').is_empty() =>
            {
                range.start = comma
            }
            (None, Some(comma)) => splices.push((comma..comma + 1, String::new())),
            (None, None) => {}
        }
        let (first, last) = (self.source.line_at(range.start), self.source.line_at(range.end));
        let around = [first.start..range.start, range.end..last.end.max(range.end)];
        if first.start > 0 && around.iter().all(|part| self.at(part).trim().is_empty()) {
            range = self.source.line_at(first.start - 1).end..around[1].end;
        }
        splices.push((range, String::new()));
        splices
    }

    fn comments(&self, node: &Node, range: Range<usize>) -> Vec<String> {
        fn is_in_scalar(node: &Node, offset: usize) -> bool {
            let is_scalar = matches!(node.value, Value::Scalar { .. });
            is_scalar && node.place.span.contains(&offset)
                || node.children().any(|child| is_in_scalar(child, offset))
        }
        let (mut comments, mut done) = (Vec::new(), 0);
        for (offset, _) in self.at(&range).match_indices('#') {
            let at = range.start + offset;
            if at >= done && !is_in_scalar(node, at) {
                done = self.source.line_at(at).end;
                comments.push(self.at(&(at..done)).to_owned());
            }
        }
        comments
    }

    fn at(&self, range: &Range<usize>) -> &str {
        self.source.text.get(range.clone()).unwrap_or_default()
    }

    fn column(&self, offset: usize) -> usize {
        offset - self.source.line_at(offset).start
    }

    fn indent(&self, offset: usize) -> &str {
        let line = self.at(&self.source.line_at(offset));
        &line[..line.len() - line.trim_start().len()]
    }

    fn next_line(&self, end: usize) -> Option<Range<usize>> {
        Some(self.source.line_at(end + self.source.text[end..].find('\n')? + 1))
    }

    fn after_colon(&self, node: &Node) -> Option<usize> {
        Some(node.layout.key.end + self.source.text[node.layout.key.end..].find(':')? + 1)
    }

    /// The offset of the dash that starts an item.
    fn dash(&self, item: &Node) -> Option<usize> {
        let mut line = self.source.line_at(item.place.span.start);
        while !self.at(&line).trim_start().starts_with('-') {
            line = self.source.line_at(line.start.checked_sub(1)?);
        }
        Some(line.start + self.indent(line.start).len())
    }

    /// Lines to put at the end of another.
    fn lines(&self, indent: &str, lines: &[String]) -> String {
        lines.iter().flat_map(|line| [self.source.newline(), indent, line]).collect()
    }
}
