//! Seeded properties: edits work in any layout, and damaged files cause no panic and no harm.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::edit::{self, Change, Edit};
use crate::source::Source;
use crate::tree::{Node, Step, render};
use crate::{Choices, Request, harden};

macro_rules! samples {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../bulkhead/tests/containers/files/", $name)))),*]
    };
}

const SAMPLES: [(&str, &str); 7] = samples![
    "compose.yaml",
    "manifests.yaml",
    "config.json",
    "inspect.json",
    "dev/.devcontainer/devcontainer.json",
    "dev/.devcontainer/Dockerfile",
    "run.txt"
];

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        "[a-c:#é ,'\"\n-]{0,5}".prop_map(Value::from),
        any::<u8>().prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 20, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map("[a-d]", inner, 0..4).prop_map(|map| json!(map)),
        ]
    })
}

/// Every value inside, with its way and its JSON pointer.
fn places(value: &Value, path: Vec<Step>, pointer: String, found: &mut Vec<(Vec<Step>, String)>) {
    let keyed = value
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, own)| (Step::Key(key.as_str().into()), key.clone(), own));
    let listed = value
        .as_array()
        .into_iter()
        .flatten()
        .enumerate()
        .map(|(index, own)| (Step::Index(index), index.to_string(), own));
    for (step, name, child) in keyed.chain(listed) {
        let (path, pointer) = ([&path[..], &[step]].concat(), format!("{pointer}/{name}"));
        found.push((path.clone(), pointer.clone()));
        places(child, path, pointer, found);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 256, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_edit_that_is_made_gives_the_right_data_and_keeps_comments(tree in value(), new in value(), at: Index, layout in 0..3, removes: bool) {
        let mut data = json!({"top": tree, "z": 1});
        let node = Node::from(data.clone());
        let lines = match layout {
            0 => render::block(&node).iter().map(|line| format!("{line} # note")).collect(),
            1 => vec![render::flow(&node, true)],
            _ => format!("{data:#}").lines().map(|line| format!("{line} // note")).collect(),
        };
        let mut found = Vec::new();
        places(&data, vec![Step::Index(0)], String::new(), &mut found);
        let (path, pointer) = at.get(&found).clone();
        let (parent, name) = pointer.rsplit_once('/').unwrap();
        let target = data.pointer(&pointer).unwrap();
        let is_leaf = !target.is_array() && !target.is_object();
        let change = match data.pointer_mut(parent).unwrap() {
            Value::Object(map) if removes => map.remove(name).map(|_| Change::Remove).unwrap(),
            _ => match data.pointer_mut(&pointer).unwrap() {
                Value::Array(items) if !items.contains(&new) => {
                    items.push(new.clone());
                    Change::Append(new.into())
                }
                own => {
                    *own = new.clone();
                    Change::Set(new.into())
                }
            },
        };
        let keeps_all = is_leaf || matches!(change, Change::Append(_));
        let source = Source::new("x", None, lines.join("\n"));
        let Some(edited) = edit::apply(&source, vec![&Edit { path, change }]) else {
            prop_assert_eq!(layout, 0, "JSON can always be edited: {}", source.text);
            return Ok(());
        };
        let root = edit::root(&edited).unwrap().0;
        prop_assert!(root.as_list().unwrap()[0].same(&data.into()), "{}", edited.text);
        prop_assert!(!keeps_all || edited.text.matches("note").count() == source.text.matches("note").count(), "{}", edited.text);
    }

    #[test]
    fn a_damaged_file_is_refused_or_hardened_once(which: Index, damage in prop::collection::vec((any::<Index>(), 0..4_usize, "[-:$'\"{}\\[\\]&*#\\\\ \n\r\té=,0]{0,2}"), 1..4)) {
        let (name, text) = which.get(&SAMPLES);
        let mut text: Vec<char> = text.chars().collect();
        for (at, length, new) in damage {
            let at = at.index(text.len() - length);
            text.splice(at..at + length, new.chars());
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(name.rsplit('/').next().unwrap());
        std::fs::write(&path, String::from_iter(&text)).unwrap();
        let (request, choices) = (Request { paths: vec![path], ..Request::default() }, Choices::new("1000", "1g", 1.0, 9).unwrap());
        let was_read = crate::check(&request).errors.is_empty();
        let hardening = harden(&request, &choices);
        prop_assert_eq!(hardening.is_ok(), was_read);
        if let Ok(hardening) = hardening {
            hardening.write().unwrap();
            let again = harden(&request, &choices).unwrap();
            prop_assert_eq!(again.diff(), "", "{}", String::from_iter(&text));
        }
    }
}
