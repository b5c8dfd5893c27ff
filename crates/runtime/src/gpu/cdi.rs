//! Reads Container Device Interface specs. No hook of theirs is ever run.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use granit_parser::{Event, Parser, ScalarStyle};
use serde::Deserialize;
use serde_json::Value;

use super::Needs;
use crate::error::{Error, Result, Step, shown};
use crate::paths;

const FOLDERS: &str = "/etc/cdi:/var/run/cdi";
const MAX_BYTES: u64 = 4 << 20;
const MAX_DEPTH: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    kind: String,
    devices: Vec<Device>,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Edits {
    env: Vec<String>,
    device_nodes: Vec<DeviceNode>,
    mounts: Vec<Mount>,
    hooks: Vec<Hook>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: PathBuf,
    host_path: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: PathBuf,
    container_path: PathBuf,
}

#[derive(Deserialize)]
struct Hook {
    #[serde(default)]
    args: Vec<String>,
}

/// Where specs are. A device in a later folder replaces one of its name in an earlier one.
pub(super) fn folders() -> Vec<PathBuf> {
    let list = env::var_os("BULKHEAD_CDI_DIRS").unwrap_or_else(|| FOLDERS.into());
    env::split_paths(&list).filter_map(|folder| std::path::absolute(folder).ok()).collect()
}

/// What the `wanted` devices need, unless no spec describes a GPU.
pub(super) fn needs(folders: &[PathBuf], wanted: &[String]) -> Result<Option<Needs>> {
    let mut specs = Vec::new();
    for folder in folders {
        let entries = paths::list(folder).unwrap_or_default();
        let mut files: Vec<_> = entries.into_iter().map(|entry| folder.join(entry.name)).collect();
        files.retain(|file| {
            let ending = file.extension().unwrap_or_default().to_ascii_lowercase();
            ending == "json" || ending == "yaml"
        });
        files.sort();
        for file in files {
            specs.push((read(&file)?, file));
        }
    }
    let mut offered = BTreeMap::new();
    for (spec, file) in &specs {
        let named = spec.devices.iter().map(|it| ((&*spec.kind, &*it.name), (spec, file, it)));
        offered.extend(named.filter(|((kind, _), _)| is_gpu(kind)));
    }
    if offered.is_empty() {
        return Ok(None);
    }
    let (mut needs, mut files) = (Needs::default(), Vec::new());
    for text in wanted {
        let (kind, name) = text.split_once('=').map_or((None, &**text), |(a, b)| (Some(a), b));
        // A vendor with no device called `all` gives each of its devices.
        let is_meant = |(own_kind, own): &(&str, &str)| {
            kind.is_none_or(|kind| kind == *own_kind)
                && (name == *own || name == "all" && !offered.contains_key(&(*own_kind, "all")))
        };
        let meant: Vec<_> = offered.iter().filter(|(key, _)| is_meant(key)).collect();
        if meant.is_empty() {
            let names: Vec<_> = offered.keys().map(|(kind, it)| format!("{kind}={it}")).collect();
            let (text, names) = (shown(text), shown(names.join(", ")));
            return Err(Error::Refused(format!("there is no GPU `{text}`; there are {names}")));
        }
        for (_, (spec, file, device)) in meant {
            needs.take(&spec.container_edits);
            needs.take(&device.container_edits);
            files.push(shown(file));
        }
    }
    files.dedup();
    Ok(Some(Needs { origin: format!("the CDI spec {}", files.join(" with ")), ..needs }))
}

/// NVIDIA's Kubernetes operator keeps specs for its own containers, under subdomains.
fn is_gpu(kind: &str) -> bool {
    kind.strip_suffix("/gpu").is_some_and(|vendor| !vendor.ends_with(".nvidia.com"))
}

impl Needs {
    fn take(&mut self, edits: &Edits) {
        let variables = edits.env.iter().filter_map(|pair| pair.split_once('='));
        self.env.extend(variables.map(|(name, value)| (name.into(), value.into())));
        for DeviceNode { path, host_path } in &edits.device_nodes {
            self.devices.insert(path.clone(), host_path.as_ref().unwrap_or(path).clone());
        }
        for Mount { host_path, container_path } in &edits.mounts {
            self.files.insert(container_path.clone(), host_path.clone());
        }
        // NVIDIA's hook makes links, each given as `TARGET::LINK`.
        let linkers =
            edits.hooks.iter().filter(|it| it.args.iter().any(|it| it == "create-symlinks"));
        for word in linkers.flat_map(|hook| &hook.args) {
            let name = |path| {
                Path::new(path).file_name().filter(|it| it.to_string_lossy().contains(".so"))
            };
            let pair = word.trim_start_matches("--link=").split_once("::");
            if let Some((meant, link)) = pair.and_then(|(a, b)| name(a).zip(name(b))) {
                self.aliases.insert(link.into(), meant.into());
            }
        }
    }
}

fn read(file: &Path) -> Result<Spec> {
    let bytes = paths::read(file, MAX_BYTES).step_on("read the CDI spec", file)?;
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}');
    let tree = serde_json::from_str(text).or_else(|_| from_yaml(text));
    tree.and_then(|tree| serde_json::from_value(tree).map_err(|cause| cause.to_string()))
        .map_err(|why| Error::Refused(format!("{} is not a CDI spec: {}", shown(file), shown(why))))
}

/// The first document. Every field that is used is text, so every scalar becomes a string.
fn from_yaml(text: &str) -> Result<Value, String> {
    let mut open: Vec<(bool, Vec<Value>)> = Vec::new();
    for next in Parser::new_from_str(text) {
        let (event, _) = next.map_err(|error| error.to_string())?;
        let value = match event {
            Event::SequenceStart { .. } | Event::MappingStart { .. } if open.len() < MAX_DEPTH => {
                open.push((matches!(event, Event::MappingStart { .. }), Vec::new()));
                continue;
            }
            Event::SequenceStart { .. } | Event::MappingStart { .. } | Event::Alias { .. } => {
                return Err(format!("it has an alias, or nests more than {MAX_DEPTH} deep"));
            }
            Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. }
                if matches!(&*value, "" | "~" | "null") =>
            {
                Value::Null
            }
            Event::Scalar { value, .. } => Value::String(value.into()),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => match open.pop() {
                Some((true, items)) => {
                    let pairs = items.chunks_exact(2).filter(|pair| !pair[1].is_null());
                    pairs.filter_map(|pair| Some((pair[0].as_str()?, pair[1].clone()))).collect()
                }
                list => Value::Array(list.unwrap_or_default().1),
            },
            _ => continue,
        };
        match open.last_mut() {
            Some((_, items)) => items.push(value),
            None => return Ok(value),
        }
    }
    Err("it is empty".into())
}
