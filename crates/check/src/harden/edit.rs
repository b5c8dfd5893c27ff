//! Changes values in YAML or JSON text, and proves that nothing else changed.
//!
//! Each edit is made twice: to the text, as splices, and to the tree. The new text must then parse
//! to the new tree.

use std::collections::BTreeMap;

use super::splice::{self, Splice, Splicer};
use crate::source::Source;
use crate::text::Place;
use crate::tree::{self, Node, Origin, Step, Value};

#[derive(Clone, Debug)]
pub(super) struct Edit {
    pub path: Vec<Step>,
    pub change: Change,
}

#[derive(Clone, Debug)]
pub(super) enum Change {
    Set(Node),
    /// Adds to a list, unless it is there.
    Append(Node),
    Remove,
}

/// A file's documents as one list, and whether they are JSON.
pub(super) fn root(source: &Source) -> Option<(Node, bool)> {
    let parsed = tree::parse(source).ok()?;
    Some((Node::new(Value::List(parsed.documents), &Place::default()), parsed.is_json))
}

/// `None` if the text is written in a way that these edits cannot be made in.
pub(super) fn apply(source: &Source, mut pending: Vec<&Edit>) -> Option<Source> {
    let mut source = source.with_text(source.text.clone());
    let (mut tree, is_json) = root(&source)?;
    // Edits that meet in one collection take turns, each on the text that the last one left.
    while !pending.is_empty() {
        let (mut expected, mut claims, mut splices) = (tree.clone(), BTreeMap::new(), Vec::new());
        let mut waiting = Vec::new();
        for edit in pending.into_iter().filter(|edit| !is_done(&tree, edit)) {
            let (collection, own) = locate(&Splicer { source: &source, is_json }, &tree, edit)?;
            let claim = &collection.place.span;
            if claims.range(..=claim.end).next_back().is_some_and(|(_, end)| *end > claim.start) {
                waiting.push(edit);
                continue;
            }
            claims.insert(claim.start, claim.end);
            splices.extend(own);
            in_data(&mut expected, &edit.path, &edit.change)?;
        }
        source = source.with_text(splice::apply(&source.text, splices)?);
        tree =
            root(&source).map(|(actual, _)| actual).filter(|actual| agrees(&expected, actual))?;
        pending = waiting;
    }
    Some(source)
}

pub(super) fn child<'a>(node: &'a Node, step: &Step) -> Option<&'a Node> {
    match step {
        Step::Key(key) => node.as_map()?.get(key),
        _ => node.as_list()?.get(position(node, step)?),
    }
}

fn position(node: &Node, step: &Step) -> Option<usize> {
    match step {
        Step::Key(key) => node.as_map()?.get_index_of(key),
        Step::Index(index) => Some(*index),
        Step::Item(wanted) => node.as_list()?.iter().position(|item| item.same(wanted)),
    }
}

fn is_done(tree: &Node, edit: &Edit) -> bool {
    match (edit.path.iter().try_fold(tree, child), &edit.change) {
        (found, Change::Remove) => found.is_none(),
        (Some(node), Change::Set(value)) => node.same(value),
        (Some(node), Change::Append(value)) => node.children().any(|item| item.same(value)),
        (None, _) => false,
    }
}

/// The collection whose text changes, and how.
fn locate<'a>(
    splicer: &Splicer<'_>,
    tree: &'a Node,
    edit: &Edit,
) -> Option<(&'a Node, Vec<Splice>)> {
    let (mut outer, mut parent, mut path) = (tree, tree, &edit.path[..]);
    loop {
        let (step, rest) = path.split_first()?;
        let found = child(parent, step);
        let changed = || {
            let mut copy = found.cloned().unwrap_or_default();
            in_data(&mut copy, rest, &edit.change).map(|()| copy)
        };
        // What came through `<<` is overridden by a key of the mapping's own.
        let Some(node) = found.filter(|node| node.layout.origin != Origin::Merged) else {
            let Step::Key(key) = step else { return None };
            return Some((parent, splicer.insert(parent, Some(key), &changed()?)?));
        };
        let is_own = node.layout.origin == Origin::Own;
        return Some(match (rest, &edit.change) {
            ([], Change::Remove) => (parent, splicer.remove(outer, parent, node)?),
            ([], Change::Append(item)) if is_own && node.as_list().is_some() => {
                (node, splicer.insert(node, None, item)?)
            }
            ([_, ..], _) if is_own && !node.is_null() => {
                (outer, parent, path) = (parent, node, rest);
                continue;
            }
            // An alias gives way to a changed copy, so that its anchor's other users keep theirs.
            _ => (parent, splicer.replace(parent, node, &changed()?)?),
        });
    }
}

fn in_data(node: &mut Node, path: &[Step], change: &Change) -> Option<()> {
    node.layout.origin = Origin::Own;
    match (path, change) {
        ([], Change::Set(value)) => *node = value.clone(),
        ([], Change::Append(item)) => match &mut node.value {
            Value::List(items) => items.push(item.clone()),
            Value::Null => node.value = Value::List(vec![item.clone()]),
            Value::Scalar { .. } => node.value = Value::List(vec![node.clone(), item.clone()]),
            Value::Map(_) => return None,
        },
        ([], Change::Remove) => return None,
        ([step], Change::Remove) => match (position(node, step)?, &mut node.value) {
            (index, Value::List(items)) => drop(items.remove(index)),
            (index, Value::Map(map)) => drop(map.shift_remove_index(index)),
            _ => return None,
        },
        ([Step::Key(key), rest @ ..], _) => {
            if node.is_null() {
                node.value = Value::Map(Box::default());
            }
            in_data(node.as_map_mut()?.entry(key.clone()).or_default(), rest, change)?;
        }
        ([step, rest @ ..], _) => {
            let (index, Value::List(items)) = (position(node, step)?, &mut node.value) else {
                return None;
            };
            in_data(items.get_mut(index)?, rest, change)?;
        }
    }
    Some(())
}

/// Whether the new text says what was meant. Aliases follow their anchors, so they are passed over.
fn agrees(expected: &Node, actual: &Node) -> bool {
    match (&expected.value, &actual.value) {
        _ if actual.layout.origin != Origin::Own => true,
        (Value::List(wanted), Value::List(items)) => {
            wanted.len() == items.len() && wanted.iter().zip(items).all(|(a, b)| agrees(a, b))
        }
        (Value::Map(wanted), Value::Map(map)) => {
            let is_merged = |node: &Node| node.layout.origin == Origin::Merged;
            map.iter().all(|(key, node)| {
                is_merged(node) || wanted.get(key).is_some_and(|own| agrees(own, node))
            }) && wanted.iter().all(|(key, node)| is_merged(node) || map.contains_key(key))
        }
        _ => expected.same(actual),
    }
}
