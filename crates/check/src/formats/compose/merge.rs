//! How a later Compose file, or an extending service, changes an earlier one.

use indexmap::map::Entry;

use crate::tree::{Node, Tag, Value};

/// Mappings are merged, lists are joined and other values are replaced. [`super::normalise`] has
/// already turned the lists that merge by a key into mappings.
pub(super) fn merge(base: &mut Node, over: Node) {
    match (&mut base.value, over.value, over.tag) {
        (_, Value::Null, Tag::None) => {}
        (Value::List(items), Value::List(more), Tag::None) => items.extend(more),
        (Value::Map(map), Value::Map(more), Tag::None) => {
            for (key, node) in *more {
                match map.entry(key) {
                    Entry::Occupied(own) => merge(own.into_mut(), node),
                    Entry::Vacant(free) => drop(free.insert(node)),
                }
            }
        }
        (_, value, tag) => *base = Node { value, tag, place: over.place, layout: over.layout },
    }
}
