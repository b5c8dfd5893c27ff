//! Builds trees from a YAML parser's events, with aliases and merge keys expanded.

use std::collections::HashMap;
use std::rc::Rc;

use granit_parser::{ErrorKind, Event, Options, Parser, ScalarStyle, Span, StructureStyle};

use super::{Layout, Map, Node, Origin, Parsed, Style, Tag, Value};
use crate::error::{Error, Result};
use crate::limits::{Budget, DEPTH};
use crate::source::Source;
use crate::text::Place;

pub(crate) fn parse(source: &Source) -> Result<Parsed> {
    let mut builder = Builder {
        source,
        open: Vec::new(),
        anchors: HashMap::new(),
        budget: Budget::of_values(),
        parsed: Parsed { documents: Vec::new(), is_json: false, repeated: None },
    };
    // Compose and Kubernetes read YAML as libyaml does.
    let mut options = Options::default();
    options.block_scalar_eof_without_line_feed = true;
    options.emit_comments = false;
    for next in Parser::new_from_str_with_options(&source.text, options) {
        let (event, span) = next.map_err(|error| {
            let place = Place { line: error.marker().line() as u32, ..Place::named(&source.name) };
            match error.kind() {
                ErrorKind::RecursionLimitExceeded => too_deep(&place),
                _ => place.error(format!("this is not valid YAML: {}", error.info())),
            }
        })?;
        builder.take(event, span)?;
    }
    Ok(builder.parsed)
}

pub(super) fn too_deep(place: &Place) -> Error {
    place.error(format!("values are nested more than {DEPTH} levels deep; flatten them"))
}

struct Builder<'a> {
    source: &'a Source,
    open: Vec<Open>,
    anchors: HashMap<usize, Node>,
    budget: Budget,
    parsed: Parsed,
}

/// A collection whose end has not come yet.
struct Open {
    node: Node,
    anchor: usize,
    key: Option<Node>,
}

impl Builder<'_> {
    fn take(&mut self, event: Event<'_>, span: Span) -> Result<()> {
        let place = self.source.place(span.byte_range().unwrap_or_default());
        self.budget.spend(1, &place)?;
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let node =
                    Node { tag: tag_of(tag.as_deref()), ..self.scalar(&value, style, place) };
                self.finish(node, anchor_id)
            }
            Event::SequenceStart { style, anchor_id, tag, .. } => {
                self.begin(Value::List(Vec::new()), style, anchor_id, tag.as_deref(), &place)
            }
            Event::MappingStart { style, anchor_id, tag, .. } => {
                self.begin(Value::Map(Box::default()), style, anchor_id, tag.as_deref(), &place)
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open { mut node, anchor, .. }) = self.open.pop() else { return Ok(()) };
                if node.layout.style == Style::Enclosed {
                    node.place.span.end = place.span.end;
                }
                self.finish(node, anchor)
            }
            Event::Alias { anchor_id, .. } => self.alias(anchor_id, place),
            _ => Ok(()),
        }
    }

    fn scalar(&self, text: &str, style: ScalarStyle, mut place: Place) -> Node {
        let style = match style {
            ScalarStyle::Plain { .. } => Style::Plain,
            ScalarStyle::SingleQuoted { .. } | ScalarStyle::DoubleQuoted { .. } => Style::Enclosed,
            _ => Style::Lines,
        };
        let written = self.source.text.get(place.span.clone()).unwrap_or_default();
        place.span.end = place.span.start + written.trim_end().len();
        let null = style == Style::Plain && matches!(text, "" | "~" | "null" | "Null" | "NULL");
        if null && written != text {
            place.span.end = place.span.start;
        }
        let value: Rc<str> = text.into();
        let value =
            if null { Value::Null } else { Value::Scalar { written: value.clone(), value } };
        Node { value, place, tag: Tag::None, layout: Layout { style, ..Layout::default() } }
    }

    fn begin(
        &mut self,
        value: Value,
        style: StructureStyle,
        anchor: usize,
        tag: Option<&granit_parser::Tag>,
        place: &Place,
    ) -> Result<()> {
        if self.open.len() >= DEPTH {
            return Err(too_deep(place));
        }
        let mut node = Node { tag: tag_of(tag), ..Node::new(value, place) };
        if style == StructureStyle::Flow {
            node.layout.style = Style::Enclosed;
        }
        self.open.push(Open { node, anchor, key: None });
        Ok(())
    }

    fn alias(&mut self, anchor: usize, place: Place) -> Result<()> {
        let target = self.anchors.get(&anchor);
        let target = target.ok_or_else(|| place.error("this alias is inside its own anchor"))?;
        self.budget.spend(target.weight(), &place)?;
        if self.open.len() + target.height() > DEPTH {
            return Err(too_deep(&place));
        }
        let layout =
            Layout { origin: Origin::Alias, style: target.layout.style, ..Layout::default() };
        self.finish(Node { place, layout, ..target.clone() }, 0)
    }

    /// Hands a whole value to the collection that it is in.
    fn finish(&mut self, mut node: Node, anchor: usize) -> Result<()> {
        if anchor != 0 {
            self.budget.spend(node.weight(), &node.place)?;
            self.anchors.insert(anchor, node.clone());
            node.layout.anchored = true;
        }
        let Some(parent) = self.open.last_mut() else {
            self.parsed.documents.extend((!node.is_null()).then_some(node));
            return Ok(());
        };
        let end = &mut parent.node.place.span.end;
        if !node.place.span.is_empty() {
            *end = node.place.span.end;
        }
        match (&mut parent.node.value, parent.key.take()) {
            (Value::List(items), _) => items.push(node),
            (Value::Map(map), Some(key)) if is_merge(&key) => merge(map, node)?,
            (Value::Map(map), Some(key)) => {
                let name = key.to_text()?;
                node.place.line = key.place.line;
                node.layout.key = key.place.span;
                let earlier = map.insert(name.value.clone(), node);
                if earlier.is_some_and(|earlier| earlier.layout.origin != Origin::Merged) {
                    self.parsed.repeated.get_or_insert(name);
                }
            }
            _ => parent.key = Some(node),
        }
        Ok(())
    }
}

fn is_merge(key: &Node) -> bool {
    key.as_str() == Some("<<") && key.layout.style == Style::Plain
}

/// A mapping's own keys win, and then those of the earlier source.
fn merge(map: &mut Map, sources: Node) -> Result<()> {
    let sources = if let Value::List(items) = sources.value { items } else { vec![sources] };
    for source in sources {
        let Value::Map(entries) = source.value else {
            return Err(source.place.error("`<<` takes a mapping, or a list of them"));
        };
        for (key, mut node) in *entries {
            node.layout.origin = Origin::Merged;
            map.entry(key).or_insert(node);
        }
    }
    Ok(())
}

fn tag_of(tag: Option<&granit_parser::Tag>) -> Tag {
    match tag.map(ToString::to_string).as_deref() {
        Some("!reset") => Tag::Reset,
        Some("!override") => Tag::Override,
        _ => Tag::None,
    }
}
