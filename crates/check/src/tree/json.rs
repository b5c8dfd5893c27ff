//! Builds a tree from JSON, which may have comments and trailing commas.

use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, ast};

use super::{Map, Node, Parsed, Style, Value, yaml};
use crate::error::Result;
use crate::limits::{Budget, DEPTH};
use crate::source::Source;
use crate::text::Text;

pub(crate) fn parse(source: &Source) -> Result<Parsed> {
    let options = ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        ..ParseOptions::default()
    };
    let ast = jsonc_parser::parse_to_ast(&source.text, &CollectOptions::default(), &options);
    let ast = ast.map_err(|error| {
        let at = error.range().start;
        source.place(at..at).error(format!("this is not valid JSON: {}", error.kind()))
    })?;
    let mut builder = Builder { source, budget: Budget::of_values(), repeated: None };
    let root = ast.value.map(|value| builder.node(value, 0)).transpose()?;
    Ok(Parsed { documents: root.into_iter().collect(), is_json: true, repeated: builder.repeated })
}

struct Builder<'a> {
    source: &'a Source,
    budget: Budget,
    repeated: Option<Text>,
}

impl Builder<'_> {
    fn node(&mut self, value: ast::Value<'_>, depth: usize) -> Result<Node> {
        let place = self.source.place(value.start()..value.end());
        self.budget.spend(1, &place)?;
        if depth > DEPTH {
            return Err(yaml::too_deep(&place));
        }
        let mut node = match value {
            ast::Value::NullKeyword(_) => return Ok(Node::new(Value::Null, &place)),
            ast::Value::NumberLit(_) | ast::Value::BooleanLit(_) => {
                return Ok(Node::of_text(&Text::new(
                    &self.source.text[place.span.clone()],
                    &place,
                )));
            }
            ast::Value::StringLit(text) => Node::of_text(&Text::new(&text.value, &place)),
            ast::Value::Array(array) => {
                let items = array.elements.into_iter().map(|item| self.node(item, depth + 1));
                Node::new(Value::List(items.collect::<Result<_>>()?), &place)
            }
            ast::Value::Object(object) => Node::new(Value::Map(self.map(object, depth)?), &place),
        };
        node.layout.style = Style::Enclosed;
        Ok(node)
    }

    fn map(&mut self, object: ast::Object<'_>, depth: usize) -> Result<Box<Map>> {
        let mut map = Box::<Map>::default();
        for property in object.properties {
            let place = self.source.place(property.name.start()..property.name.end());
            let key = Text::new(property.name.as_str(), &place);
            let mut node = self.node(property.value, depth + 1)?;
            node.place.line = place.line;
            node.layout.key = place.span;
            if map.insert(key.value.clone(), node).is_some() {
                self.repeated.get_or_insert(key);
            }
        }
        Ok(map)
    }
}
