//! The readers, one to a format, and the choice among them.

pub(crate) mod compose;
mod devcontainer;
mod docker_run;
mod dockerfile;
mod engine;
mod inspect;
pub(crate) mod kubernetes;
pub(crate) mod oci;
mod policy;
mod run_flags;
mod shell;

use std::path::PathBuf;
use std::rc::Rc;

use crate::error::Result;
use crate::files::Files;
use crate::source::Source;
use crate::text::among;
use crate::tree::{self, Node, Parsed};
use crate::workload::Workload;

pub(crate) const UNRECOGNISED: &str = "it is not a Compose file, a Kubernetes manifest, an OCI \
    config.json, `docker inspect` output, a devcontainer.json, a Dockerfile, a `docker run` line or \
    a Bulkhead policy";

/// What one file comes to.
#[derive(Default)]
pub(crate) struct Loaded {
    pub workloads: Vec<Workload>,
    /// The files that were merged into it, and mean nothing alone.
    pub parts: Vec<PathBuf>,
    pub objects: kubernetes::Objects,
}

impl From<Vec<Workload>> for Loaded {
    fn from(workloads: Vec<Workload>) -> Self {
        Self { workloads, ..Self::default() }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    Tree,
    Dockerfile,
    Shell,
    Policy,
}

fn by_name(name: &str) -> Option<Syntax> {
    let (first, last) = (name.split(['.', '-', '_']).next()?, name.rsplit('.').next()?);
    match last {
        "yml" | "yaml" | "json" | "jsonc" => Some(Syntax::Tree),
        "sh" | "bash" => Some(Syntax::Shell),
        "toml" => Some(Syntax::Policy),
        "dockerfile" | "containerfile" => Some(Syntax::Dockerfile),
        _ if among("dockerignore md txt rs go py js ts tsx rb", last) => None,
        _ => among("dockerfile containerfile", first).then_some(Syntax::Dockerfile),
    }
}

fn by_contents(text: &str) -> Option<Syntax> {
    let mut lines =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let first = lines.next()?.to_ascii_lowercase();
    let (key, value) = first.split_once('=').unwrap_or_default();
    let table = first.trim_start_matches('[').split([']', '.']).next().unwrap_or_default();
    if among("from arg", first.split_whitespace().next()?) {
        Some(Syntax::Dockerfile)
    } else if among("version profile name tier require", key.trim())
        && (key.ends_with(' ') || value == "1")
        || first.starts_with('[')
            && among("limits workspace files env network process secrets", table)
    {
        Some(Syntax::Policy)
    } else {
        None
    }
}

/// Whether a file in a folder is worth a look. `name` is in lower case.
pub(crate) fn may_be_named(name: &str) -> bool {
    by_name(name).is_some_and(|syntax| syntax != Syntax::Policy || name.ends_with("bulkhead.toml"))
}

/// Whether a file in a folder is to be parsed, and its faults reported.
pub(crate) fn may_be_ours(name: &str, bytes: &[u8]) -> bool {
    // Without its NULs, UTF-16 is searched like UTF-8.
    let narrow: Vec<_> = bytes.iter().copied().filter(|byte| (1..128).contains(byte)).collect();
    let text = str::from_utf8(&narrow).unwrap_or_default();
    let has = |word| text.contains(word);
    match by_name(name) {
        Some(Syntax::Shell) => has("docker") || has("podman") || has("nerdctl"),
        Some(Syntax::Tree) => {
            compose::has_its_name(name)
                || name.ends_with("devcontainer.json")
                || has("apiVersion") && has("kind")
                || has("\"ociVersion\"")
                || has("\"HostConfig\"")
                || text.lines().any(|line| line.starts_with("services:"))
                    && (has("image:") || has("build:"))
        }
        _ => true,
    }
}

/// Whether it has the marks of Helm, Jinja or the like.
pub(crate) fn is_template(source: &Source) -> bool {
    let name = source.file_name();
    let marked = |line: &str| {
        let (line, is_name) =
            (line.trim_start(), |text: &str| crate::variables::name_at(text) == text);
        // Python's `{name}`, at the start of a value.
        let field = line.split_once(": {").and_then(|(_, rest)| rest.split_once('}'));
        ["{{", "{%", "- {{"].iter().any(|start| line.starts_with(start))
            || line.contains(": {{")
            || field.is_some_and(|(name, _)| !name.is_empty() && is_name(name))
    };
    !compose::has_its_name(&name) && source.text.lines().any(marked)
        || among("j2 jinja jinja2 tpl tmpl template", name.rsplit('.').next().unwrap_or_default())
}

/// `None` if it is in no format of ours.
pub(crate) fn read(source: &Rc<Source>, files: &Files) -> Result<Option<Loaded>> {
    let run_lines = || {
        Ok(Some(docker_run::read(source, files)?)
            .filter(|found| !found.is_empty())
            .map(Loaded::from))
    };
    match by_name(&source.file_name()).or_else(|| by_contents(&source.text)) {
        Some(Syntax::Dockerfile) => Ok(Some(vec![dockerfile::read(source)?].into())),
        Some(Syntax::Policy) => Ok(Some(vec![policy::read(source, files)?].into())),
        Some(Syntax::Shell) => run_lines(),
        Some(Syntax::Tree) => read_tree(source, tree::parse(source)?, files),
        None => match tree::parse(source) {
            Ok(parsed) => {
                read_tree(source, parsed, files)?.map_or_else(run_lines, |own| Ok(Some(own)))
            }
            // A broken manifest must not pass for a script because it mentions a command.
            Err(error) if may_be_ours(".yaml", source.text.as_bytes()) => Err(error),
            Err(error) => run_lines()?.map(Some).ok_or(error),
        },
    }
}

fn read_tree(source: &Rc<Source>, parsed: Parsed, files: &Files) -> Result<Option<Loaded>> {
    let name = source.file_name();
    let Some(first) = parsed.documents.first() else { return Ok(None) };
    let item = first.as_list().and_then(<[Node]>::first).unwrap_or(first);
    let has = |wanted: &str| {
        item.as_map().is_some_and(|map| map.keys().any(|key| key.eq_ignore_ascii_case(wanted)))
    };
    let services = first.get("services");
    let loaded = if parsed.documents.iter().any(kubernetes::is_object) {
        kubernetes::read(source, parsed, files)?
    } else if has("ociVersion") {
        vec![oci::read(first)?].into()
    } else if has("HostConfig") || has("RootFS") && has("Config") {
        inspect::read(first, files)?.into()
    } else if services.is_some_and(|services| services.as_map().is_some() && !has("stages"))
        || compose::has_its_name(&name)
            && ["services", "include", "networks", "volumes", "version"].into_iter().any(has)
    {
        compose::read(source, files)?
    } else if name.ends_with("devcontainer.json")
        || parsed.is_json
            && (has("runArgs")
                || has("dockerComposeFile")
                || source.path.is_none() && (has("image") || has("build")))
    {
        devcontainer::read(source, first.clone(), files)?
    } else {
        return Ok(None);
    };
    Ok(Some(loaded))
}
