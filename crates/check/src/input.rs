//! Finds what to check, and puts it through the rules.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::error::{Error, Result};
use crate::files::Files;
use crate::formats::{self, Loaded, compose, kubernetes};
use crate::report::Report;
use crate::source::{self, Source};
use crate::text::among;
use crate::workload::Workload;
use crate::{paths, rules};

/// Folders of other people's code and of build output.
const PASSED_OVER: &str = ".git .hg node_modules .venv venv __pycache__ site-packages .terraform";
const STDIN: &str = "<stdin>";

/// What to read.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Files, folders, or `-` for standard input.
    pub paths: Vec<PathBuf>,
    /// Compose files that are merged in this order, as by `docker compose -f`.
    pub merged: Vec<PathBuf>,
    /// Files of variables, in place of a Compose project's `.env`.
    pub env_files: Vec<PathBuf>,
    /// The variables that the files may refer to.
    pub variables: BTreeMap<String, String>,
}

/// Judges every container in the request's files.
pub fn check(request: &Request) -> Report {
    let inputs = Inputs::gather(request);
    inputs.report(inputs.load())
}

/// What is read as one: a file with all that it refers to.
pub(crate) enum Unit {
    Named(Rc<Source>),
    /// It was in a folder, and may be none of our business.
    Found(Rc<Source>),
    Merged(Vec<Rc<Source>>),
}

pub(crate) struct Inputs {
    pub files: Files,
    units: Vec<Unit>,
    errors: Vec<Error>,
    /// The name for the error that nothing was found.
    first: String,
}

/// The workloads of each unit that stands by itself.
#[derive(Default)]
pub(crate) struct Survey<'a> {
    pub units: Vec<(&'a Unit, Vec<Workload>)>,
    pub errors: Vec<Error>,
    skipped: Vec<Error>,
}

impl Unit {
    pub fn source(&self) -> &Rc<Source> {
        match self {
            Self::Named(source) | Self::Found(source) => source,
            Self::Merged(sources) => &sources[0],
        }
    }

    /// `None` if it is in no format of ours.
    pub fn load(&self, files: &Files) -> Result<Option<Loaded>> {
        let latest = |source: &Rc<Source>| {
            let path = source.path.as_deref().unwrap_or(Path::new(&*source.name));
            files.cached(path).unwrap_or_else(|| source.clone())
        };
        files.within_limit(&self.source().name, || match self {
            Self::Named(source) | Self::Found(source) => formats::read(&latest(source), files),
            Self::Merged(sources) => {
                compose::read_merged(&sources.iter().map(latest).collect::<Vec<_>>(), files)
                    .map(Some)
            }
        })
    }
}

impl Inputs {
    pub fn gather(request: &Request) -> Self {
        let files = Files::new(request.variables.clone(), request.env_files.clone());
        let first = request.paths.iter().chain(&request.merged).next();
        let first = first.map_or_else(|| ".".into(), |path| paths::shown(path));
        let mut inputs = Self { files, units: Vec::new(), errors: Vec::new(), first };
        let (folders, named): (Vec<_>, Vec<_>) =
            request.paths.iter().partition(|path| *path != "-" && path.is_dir());
        match request.merged.iter().map(|path| inputs.open(path)).collect::<Result<Vec<_>>>() {
            Ok(sources) => {
                inputs.units.extend((!sources.is_empty()).then_some(Unit::Merged(sources)))
            }
            Err(error) => inputs.errors.push(error),
        }
        for path in named {
            if inputs.files.cached(path).is_none() {
                inputs.add(inputs.open(path).map(|source| Some(Unit::Named(source))));
            }
        }
        folders.into_iter().for_each(|folder| inputs.walk(folder));
        inputs
    }

    fn add(&mut self, unit: Result<Option<Unit>>) {
        match unit {
            Ok(unit) => self.units.extend(unit),
            Err(error) => self.errors.push(error),
        }
    }

    /// The caller named it, so it may be a pipe.
    fn open(&self, path: &Path) -> Result<Rc<Source>> {
        let (name, bytes) = match path.to_str() {
            Some("-") => (STDIN.into(), source::read_bounded(io::stdin())),
            _ => (paths::shown(path), File::open(path).and_then(source::read_bounded)),
        };
        let bytes = bytes.map_err(|cause| unreadable(&name, &cause))?;
        let stored = name != STDIN
            && path.is_file()
            && !name.starts_with("/dev/fd/")
            && name != "/dev/stdin";
        Ok(self.files.put(Source::decode(&name, stored.then_some(path), bytes)?))
    }

    /// Takes a folder's files by name, then its folders. A link to a folder is not followed.
    fn walk(&mut self, top: &Path) {
        let mut folders = vec![top.to_owned()];
        while let Some(folder) = folders.pop() {
            let mut entries = list(&folder).unwrap_or_else(|cause| {
                self.errors.push(unreadable(&paths::shown(&folder), &cause));
                Vec::new()
            });
            entries.sort_unstable_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()));
            let below = folders.len();
            for (path, is_folder) in entries {
                let name = paths::lower_name(&path);
                if is_folder && !among(PASSED_OVER, &name) {
                    folders.push(path);
                } else if !is_folder && formats::may_be_named(&name) {
                    self.add(self.find(&path, &name));
                }
            }
            folders[below..].reverse();
        }
    }

    fn find(&self, path: &Path, name: &str) -> Result<Option<Unit>> {
        if self.files.cached(path).is_some() || !path.is_file() {
            return Ok(None);
        }
        let shown = paths::shown(path);
        let bytes = source::read_regular(path).map_err(|cause| unreadable(&shown, &cause))?;
        if !formats::may_be_ours(name, &bytes) {
            return Ok(None);
        }
        Ok(Some(Unit::Found(self.files.put(Source::decode(&shown, Some(path), bytes)?))))
    }

    pub fn load(&self) -> Survey<'_> {
        let mut loaded: Vec<_> =
            self.units.iter().map(|unit| (unit, unit.load(&self.files))).collect();
        // A file that is part of a project is judged there. Two that claim each other both stay.
        let mut parts = HashSet::new();
        for (unit, own) in &loaded {
            let key = unit.source().path.as_deref().map(|path| self.files.key(path));
            if let Ok(Some(own)) = own
                && key.as_ref().is_none_or(|key| !parts.contains(key))
            {
                parts.extend(
                    own.parts
                        .iter()
                        .map(|part| self.files.key(part))
                        .filter(|part| Some(part) != key.as_ref()),
                );
            }
        }
        loaded.retain(|(unit, _)| {
            matches!(unit, Unit::Merged(_))
                || !unit
                    .source()
                    .path
                    .as_deref()
                    .is_some_and(|path| parts.contains(&self.files.key(path)))
        });
        let cluster = kubernetes::Cluster::of(
            loaded
                .iter()
                .filter_map(|(_, own)| own.as_ref().ok()?.as_ref())
                .map(|own| &own.objects),
        );
        let mut survey = Survey { errors: self.errors.clone(), ..Survey::default() };
        for (unit, own) in loaded {
            match (own, unit) {
                (Ok(Some(mut own)), _) => {
                    cluster.settle(&own.objects, &mut own.workloads);
                    survey.units.push((unit, own.workloads));
                }
                (Ok(None), Unit::Found(_)) => {}
                (Ok(None), _) if unit.source().text.trim().is_empty() => {
                    survey.errors.push(Error::in_file(&unit.source().name, "it is empty"));
                }
                (Ok(None), _) => {
                    survey.errors.push(Error::in_file(&unit.source().name, formats::UNRECOGNISED))
                }
                (Err(error), Unit::Found(source)) if formats::is_template(source) => {
                    survey.skipped.push(Error {
                        message: "it is a template; check what it renders to".into(),
                        ..error
                    });
                }
                (Err(mut error), _) => {
                    if unit.source().text.trim_start().starts_with("```") {
                        error.message += "; remove the Markdown fence around it";
                    } else if formats::is_template(unit.source()) {
                        error.message += "; if this is a template, check what it renders to";
                    }
                    survey.errors.push(error);
                }
            }
        }
        survey
    }

    pub fn report(&self, survey: Survey<'_>) -> Report {
        let Survey { units, mut errors, skipped } = survey;
        if units.is_empty() && errors.is_empty() {
            errors.push(Error::in_file(
                &self.first,
                "it holds no container configuration that can be checked",
            ));
        }
        let workloads = units.into_iter().flat_map(|(_, workloads)| workloads);
        Report {
            findings: workloads.flat_map(|workload| rules::findings(&workload)).collect(),
            errors,
            skipped,
        }
    }
}

fn list(folder: &Path) -> io::Result<Vec<(PathBuf, bool)>> {
    let describe = |entry: fs::DirEntry| Ok((entry.path(), entry.file_type()?.is_dir()));
    fs::read_dir(folder)?.map(|entry| describe(entry?)).collect()
}

fn unreadable(name: &str, cause: &io::Error) -> Error {
    Error::in_file(name, format!("it cannot be read: {cause}"))
}
