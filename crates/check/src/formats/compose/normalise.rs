//! Brings Compose's short and long spellings to one, with paths that no longer depend on the file.

use std::path::Path;
use std::rc::Rc;

use crate::error::Result;
use crate::formats::engine::Volume;
use crate::paths;
use crate::text::{Text, quote};
use crate::tree::{Node, Tag, Value};

pub(super) const DEFAULT_CONTEXT: &str = "default context";

pub(super) fn document(document: &mut Node, folder: &Path) -> Result<()> {
    reset(document);
    for section in ["secrets", "configs"] {
        for entry in document
            .get_mut(section)
            .and_then(Node::as_map_mut)
            .into_iter()
            .flat_map(|all| all.values_mut())
        {
            entry.get_mut("file").map_or(Ok(()), |file| anchor(file, folder))?;
        }
    }
    document.entries("services").map(drop)?;
    for (name, service) in
        document.get_mut("services").and_then(Node::as_map_mut).into_iter().flatten()
    {
        if !service.is_null() && service.as_map().is_none() {
            return Err(service
                .place
                .error(format!("the service {} must be a mapping", quote(name))));
        }
        for (key, node) in
            service.as_map_mut().into_iter().flatten().filter(|(_, node)| !node.is_null())
        {
            setting(key, node, folder)?;
        }
    }
    Ok(())
}

/// What is tagged `!reset` has no value.
fn reset(node: &mut Node) {
    match &mut node.value {
        value if node.tag == Tag::Reset => *value = Value::Null,
        Value::Map(map) => map.values_mut().for_each(reset),
        _ => {}
    }
}

fn setting(key: &str, node: &mut Node, folder: &Path) -> Result<()> {
    match key {
        "environment" | "labels" | "annotations" | "networks" => by_key(key, node, assignment)?,
        "volumes" => by_key(key, node, |item| volume(item, folder))?,
        "devices" => by_key(key, node, device)?,
        "command" | "entrypoint" => node.tag = Tag::Override,
        "tmpfs" => wrap_in_list(node),
        "env_file" | "label_file" => {
            wrap_in_list(node);
            if let Value::List(items) = &mut node.value {
                for item in items {
                    *item = item.get("path").unwrap_or(item).clone();
                    anchor(item, folder)?;
                }
            }
        }
        "build" => {
            if node.as_map().is_none() {
                node.value = Node::of_entries([("context", node.clone())], &node.place).value;
            }
            node.get_mut("context").map_or(Ok(()), |context| anchor(context, folder))?;
            // A default would replace an earlier file's context, so it has a key of its own.
            let beside = Node::of_text(&Text::new(&paths::shown(folder), &node.place));
            node.as_map_mut().map(|map| map.insert(DEFAULT_CONTEXT.into(), beside));
            node.get_mut("args").map_or(Ok(()), |args| by_key("args", args, assignment))?;
        }
        _ => {}
    }
    Ok(())
}

fn wrap_in_list(node: &mut Node) {
    if node.as_list().is_none() {
        node.value = Value::List(vec![node.clone()]);
    }
}

/// Makes a path start from where we are, and not from `folder`.
fn anchor(node: &mut Node, folder: &Path) -> Result<()> {
    let path = node.to_text()?;
    if !path.starts_with('~') && !path.is_open() {
        node.value = Node::of_text(&path.with(&paths::shown(&folder.join(&*path)))).value;
    }
    Ok(())
}

/// Turns a list into a mapping, in which a later item replaces an earlier one with its key.
fn by_key(
    key: &str,
    node: &mut Node,
    entry: impl Fn(&Node) -> Result<(Rc<str>, Node)>,
) -> Result<()> {
    match &node.value {
        Value::List(items) => {
            let entries = items.iter().map(entry).collect::<Result<Vec<_>>>()?;
            node.value = Node::of_entries(entries, &node.place).value;
            Ok(())
        }
        Value::Map(_) if !matches!(key, "volumes" | "devices") => Ok(()),
        _ => Err(node.place.error(format!("`{key}` must be a list"))),
    }
}

fn assignment(item: &Node) -> Result<(Rc<str>, Node)> {
    let (name, value) = item.to_text()?.divide('=');
    Ok((
        name.value,
        value.map_or_else(|| Node::new(Value::Null, &item.place), |value| Node::of_text(&value)),
    ))
}

/// A mapping with `bind` (a host path) or `volume` (a name), and `read_only`.
fn volume(item: &Node, folder: &Path) -> Result<(Rc<str>, Node)> {
    let (short, kind);
    let (volume, is_bind) = if item.as_map().is_some() {
        let target =
            item.str("target").ok_or_else(|| item.place.error("a volume needs a `target`"))?;
        let source = item.str("source").unwrap_or_default();
        let volume = Volume { source, target, read_only: item.is_true("read_only")? };
        kind = item.str("type").unwrap_or_default().to_ascii_lowercase();
        let is_bind = matches!(&*kind, "bind" | "npipe") || volume.is_bind() && kind != "image";
        (volume, is_bind)
    } else {
        short = item.to_text()?;
        let volume = Volume::read(&short);
        let is_bind = volume.is_bind();
        (volume, is_bind)
    };
    let value = |text: &str| Node::of_text(&Text::new(text, &item.place));
    let source = match is_bind {
        true => ("bind", value(&paths::on_host(volume.source, folder))),
        false => ("volume", value(volume.source)),
    };
    let node = Node::of_entries(
        [source, ("read_only", value(&volume.read_only.to_string()))],
        &item.place,
    );
    Ok((paths::shown(Path::new(volume.target)).into(), Node { tag: Tag::Override, ..node }))
}

fn device(item: &Node) -> Result<(Rc<str>, Node)> {
    let spec = item.get("source").unwrap_or(item).to_text()?;
    let target = item.str("target").or(spec.split(':').nth(1)).unwrap_or(&spec);
    Ok((target.into(), Node::of_text(&spec)))
}
