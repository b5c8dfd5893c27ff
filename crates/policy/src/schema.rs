//! The JSON Schema of a policy file.

use serde_json::{Value, json};

use crate::Preset;
use crate::file::VERSION;
use crate::keys::{KEYS, Key, Kind, MAX_ITEMS};

/// A JSON Schema for editors. It describes keys in their usual spelling and their types; units,
/// hosts and contradictions are left to [`resolve`](crate::resolve).
pub fn schema() -> String {
    let table = || json!({"type": "object", "additionalProperties": false, "properties": {}});
    let mut root = table();
    root["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    root["title"] = json!("Bulkhead policy");
    for key in KEYS.iter().filter(|key| !key.path.is_empty()) {
        let (own, name) = key.place();
        let parent = if own.is_empty() { &mut root } else { &mut root["properties"][own] };
        if parent.is_null() {
            *parent = table();
        }
        parent["properties"][name] = describe(key);
    }
    format!("{root:#}")
}

fn entry(fields: &[Key]) -> Value {
    let fields = fields.iter().map(|field| (field.place().1, describe(field)));
    json!({"type": "object", "additionalProperties": false, "properties": Value::from_iter(fields)})
}

fn describe(key: &Key) -> Value {
    let item = match key.kind {
        Kind::Version => json!({"const": VERSION}),
        Kind::Switch => json!({"type": "boolean"}),
        Kind::Text => json!({"type": "string"}),
        Kind::Choice(names) => json!({"enum": names()}),
        Kind::Words => json!({"type": "string"}),
        Kind::Hosts => {
            let presets: Vec<_> = Preset::ALL.iter().map(|p| format!("@{}", p.name)).collect();
            json!({"type": "string", "examples": presets})
        }
        Kind::Amount => json!({"type": ["string", "number"]}),
        Kind::Variables => json!({
            "type": "object", "additionalProperties": {"type": "string"}, "maxProperties": MAX_ITEMS
        }),
        Kind::Tables(fields) => entry(fields),
        Kind::Named(fields) => json!({"type": "object", "additionalProperties": entry(fields)}),
    };
    let mut schema = if key.list {
        json!({"anyOf": [{"type": "array", "items": item, "maxItems": MAX_ITEMS}, item]})
    } else {
        item
    };
    if key.never_empty {
        schema["anyOf"][0]["minItems"] = 1.into();
    }
    schema["description"] = json!(key.help);
    schema
}
