//! Compose files: which of them make up a project, and what they come to together.

mod merge;
mod normalise;
mod service;

use std::path::{Path, PathBuf};
use std::rc::Rc;

use indexmap::IndexMap;

use super::Loaded;
use crate::error::Result;
use crate::files::Files;
use crate::limits::{Budget, CHAIN};
use crate::paths;
use crate::source::Source;
use crate::text::{Place, Text, quote};
use crate::tree::{self, Node, Step, Tag, Value};
use crate::variables::Variables;
use crate::workload::Home;

/// In the order in which Compose looks for them.
const DEFAULT_NAMES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];
const OVERRIDE_NAMES: [&str; 4] = [
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
];

/// Whether a file's name, in lower case, says that it is a Compose file.
pub(super) fn has_its_name(name: &str) -> bool {
    (name.starts_with("docker-compose") || name.starts_with("compose."))
        && (name.ends_with(".yml") || name.ends_with(".yaml"))
}

/// Reads a file with those that Compose would merge with it.
pub(super) fn read(source: &Rc<Source>, files: &Files) -> Result<Loaded> {
    let (name, folder) = (source.file_name(), source.folder());
    let first_of = |names: [&str; 4]| {
        names.iter().find_map(|name| files.optional(&folder.join(name)).transpose()).transpose()
    };
    if DEFAULT_NAMES.contains(&name.as_str()) {
        let listed = listed_in_env(source, files)?;
        let with_override =
            || Ok([source.clone()].into_iter().chain(first_of(OVERRIDE_NAMES)?).collect());
        return read_merged(&listed.map_or_else(with_override, Ok)?, files);
    }
    let alone = Project::load(std::slice::from_ref(source), files)?;
    let named_as_part = name.split(['.', '-', '_']).filter(|word| *word != "docker").count() > 2
        && has_its_name(&name);
    if !named_as_part || alone.services().all(|(_, service)| service::is_whole(service)) {
        return alone.judge(files, |_| true, false);
    }
    // A service without an image only changes one in another file.
    let Some(base) = first_of(DEFAULT_NAMES)? else { return alone.judge(files, |_| true, true) };
    let mut loaded = Project::load(&[base, source.clone()], files)?.judge(
        files,
        |name| alone.homes.contains_key(name),
        true,
    )?;
    loaded.parts.clear();
    Ok(loaded)
}

/// Reads exactly these files, the later over the earlier.
pub(crate) fn read_merged(sources: &[Rc<Source>], files: &Files) -> Result<Loaded> {
    Project::load(sources, files)?.judge(files, |_| true, false)
}

/// The files that `COMPOSE_FILE` names, if `source` is one of them.
fn listed_in_env(source: &Source, files: &Files) -> Result<Option<Vec<Rc<Source>>>> {
    let variables = project_variables(&source.folder(), files)?;
    let Some(list) = variables.get("COMPOSE_FILE") else { return Ok(None) };
    let separator = variables.get("COMPOSE_PATH_SEPARATOR").unwrap_or(":");
    let listed: Vec<_> = list.split(separator).map(|path| source.folder().join(path)).collect();
    if !listed
        .iter()
        .any(|path| Some(files.key(path)) == source.path.as_deref().map(|own| files.key(own)))
    {
        return Ok(None);
    }
    listed
        .iter()
        .map(|path| files.required(path, &Place::named("COMPOSE_FILE")))
        .collect::<Result<_>>()
        .map(Some)
}

/// The caller's variables, and then those of the project's `.env`.
fn project_variables(folder: &Path, files: &Files) -> Result<Variables> {
    let mut variables = Variables::new();
    files.variables.iter().for_each(|(name, value)| variables.set(name, value));
    // Compose is run in the project's folder, wherever we are.
    variables.set("PWD", &files.key(folder).to_string_lossy());
    let named =
        files.env_files.iter().map(|path| files.required(path, &Place::named("--env-file")));
    let mut sources = named.collect::<Result<Vec<_>>>()?;
    if sources.is_empty() {
        sources.extend(dot_env(folder, files)?);
    }
    variables.fill_from(&sources)?;
    Ok(variables)
}

fn dot_env(folder: &Path, files: &Files) -> Result<Option<Rc<Source>>> {
    // Python's virtual environments often go by this name too.
    let path = folder.join(".env");
    if path.is_dir() { Ok(None) } else { files.optional(&path) }
}

/// The merged files.
struct Project {
    root: Node,
    /// Where the path of a seccomp profile starts, also in an included file.
    folder: PathBuf,
    /// Each service's first definition.
    homes: IndexMap<Rc<str>, (Place, Home)>,
    parts: Vec<PathBuf>,
    /// What is included from where we cannot read it.
    remote: Vec<Text>,
    budget: Budget,
}

/// What a file is read with.
struct Context<'a> {
    files: &'a Files,
    variables: &'a Variables,
    /// Where relative paths start.
    folder: &'a Path,
    depth: usize,
}

impl Project {
    fn load(sources: &[Rc<Source>], files: &Files) -> Result<Self> {
        let folder = sources[0].folder();
        let variables = project_variables(&folder, files)?;
        let mut project = Self {
            root: Node::default(),
            folder: folder.clone(),
            homes: IndexMap::new(),
            parts: Vec::new(),
            remote: Vec::new(),
            budget: Budget::of_values(),
        };
        project.root = project.layers(
            sources,
            &Context { files, variables: &variables, folder: &folder, depth: 0 },
        )?;
        Ok(project)
    }

    fn layers(&mut self, sources: &[Rc<Source>], context: &Context<'_>) -> Result<Node> {
        let mut merged = Node::default();
        for source in sources {
            self.parts.extend(source.path.clone());
            for (index, document) in self.documents(source, context)?.into_iter().enumerate() {
                for include in document.list("include")? {
                    merge::merge(&mut merged, self.include(include, context)?);
                }
                let mut resolved = document.clone();
                for (name, service) in document.entries("services")? {
                    let (whole, generation) = self.extend(service, &document, context, 0)?;
                    let path = vec![
                        Step::Index(index),
                        Step::Key("services".into()),
                        Step::Key(name.clone()),
                    ];

                    self.note_home(name, service, path, generation);
                    if let Some(services) = resolved.get_mut("services").and_then(Node::as_map_mut)
                    {
                        services.insert(name.clone(), whole);
                    }
                }
                merge::merge(&mut merged, resolved);
            }
        }
        Ok(merged)
    }

    fn note_home(&mut self, name: &Rc<str>, service: &Node, path: Vec<Step>, generation: usize) {
        let Some((_, home)) = self.homes.get_mut(name) else {
            let home = Home { path, generation, folder: self.folder.clone(), ..Home::default() };
            self.homes.insert(name.clone(), (service.place.clone(), home));
            return;
        };
        let replacing = service
            .as_map()
            .into_iter()
            .flatten()
            .filter(|(_, node)| node.tag != Tag::None || node.as_str().is_some());
        home.overridden.extend(
            replacing.map(|(key, _)| (key.clone(), service.place.file.clone(), path.clone())),
        );
    }

    fn documents(&self, source: &Source, context: &Context<'_>) -> Result<Vec<Node>> {
        let mut documents = tree::parse(source)?.without_repeats()?.documents;
        for document in &mut documents {
            self.budget.spend(document.weight(), &document.place)?;
            document.change_scalars(&mut |text| context.variables.expand(&text))?;
            normalise::document(document, context.folder)?;
        }
        Ok(documents)
    }

    fn include(&mut self, entry: &Node, outer: &Context<'_>) -> Result<Node> {
        if outer.depth >= CHAIN {
            return Err(entry
                .place
                .error(format!("`include` goes in a circle, or more than {CHAIN} files deep")));
        }
        let listed = if entry.as_map().is_some() {
            entry.one_or_more("path")
        } else {
            std::slice::from_ref(entry)
        };
        let listed = listed.iter().map(Node::to_text).collect::<Result<Vec<_>>>()?;
        if let Some(remote) = listed.iter().find(|path| is_remote(path)) {
            self.remote.push(remote.clone());
            return Ok(Node::default());
        }
        let open = |path: &Text| outer.files.required(&outer.folder.join(&**path), &path.place);
        let sources = listed.iter().map(open).collect::<Result<Vec<_>>>()?;
        let first =
            sources.first().ok_or_else(|| entry.place.error("an `include` needs a `path`"))?;
        let folder = entry
            .str("project_directory")
            .map_or_else(|| first.folder(), |own| paths::tidy(&outer.folder.join(own)));
        let mut env_files = Vec::new();
        for path in entry.one_or_more("env_file") {
            env_files.extend(outer.files.optional(&outer.folder.join(&*path.to_text()?))?);
        }
        if entry.get("env_file").is_none() {
            env_files.extend(dot_env(&folder, outer.files)?);
        }
        let mut variables = outer.variables.inner(&entry.place)?;
        variables.fill_from(&env_files)?;
        self.layers(
            &sources,
            &Context { variables: &variables, folder: &folder, depth: outer.depth + 1, ..*outer },
        )
    }

    /// A service over the one that it extends, and the length of that chain.
    fn extend(
        &self,
        service: &Node,
        document: &Node,
        context: &Context<'_>,
        depth: usize,
    ) -> Result<(Node, usize)> {
        self.budget.spend(service.weight(), &service.place)?;
        let Some(extends) = service.get("extends") else { return Ok((service.clone(), 0)) };
        let place = &extends.place;
        if depth >= CHAIN {
            return Err(place.error(format!(
                "`extends` goes in a circle, or through more than {CHAIN} services"
            )));
        }
        let name = extends
            .as_str()
            .or(extends.str("service"))
            .ok_or_else(|| place.error("`extends` needs a `service`"))?;
        let from = |document: &Node, context: &Context<'_>| {
            let base =
                document.get("services").and_then(Node::as_map).and_then(|all| all.get(name));
            let base = base.ok_or_else(|| {
                place.error(format!("there is no service {} to extend", quote(name)))
            })?;
            self.extend(base, document, context, depth + 1)
        };
        let (mut base, generation) = match extends.str("file") {
            None => from(document, context)?,
            Some(path) => {
                let source = context.files.required(&context.folder.join(path), place)?;
                let context = Context { folder: &source.folder(), ..*context };
                from(&self.documents(&source, &context)?.pop().unwrap_or_default(), &context)?
            }
        };
        merge::merge(&mut base, service.clone());
        Ok((base, generation + 1))
    }

    fn services(&self) -> impl Iterator<Item = (&Rc<str>, &Node)> {
        let all = self.root.get("services").and_then(Node::as_map).into_iter().flatten();
        all.filter(|(_, service)| matches!(service.value, Value::Map(_)))
    }

    /// The entry `name` of `services`, `networks` or the like.
    fn defined(&self, section: &str, name: &str) -> Option<&Node> {
        self.root.get(section)?.as_map()?.get(name)
    }

    /// With `partial`, a service that has no image is taken to go on in a file that we lack.
    fn judge(&self, files: &Files, wanted: impl Fn(&str) -> bool, partial: bool) -> Result<Loaded> {
        let mut workloads = Vec::new();
        for (name, node) in
            self.services().filter(|(name, node)| wanted(name) && node.get("provider").is_none())
        {
            let mut workload = service::read(self, name, node, files)?;
            if partial && !service::is_whole(node) {
                workload.doubt_all(
                    "it changes a service in another file; pass both with `-f`".into(),
                    &node.place,
                );
            }
            workloads.push(workload);
        }
        workloads.extend(self.remote.iter().map(service::unseen));
        Ok(Loaded { parts: self.parts.clone(), ..workloads.into() })
    }
}

fn is_remote(path: &Text) -> bool {
    path.contains("://") || path.starts_with("git@") || path.is_open()
}
