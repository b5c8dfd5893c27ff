//! The edits that would fix one rule for one workload.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde_json::Value;

use super::edit::{self, Change, Edit};
use super::splice::Splice;
use super::{Choices, write::Reach};
use crate::files::Files;
use crate::report::Status;
use crate::rules::{cap_drop, docker_socket};
use crate::source::Source;
use crate::text::Place;
use crate::tree::{Node, Origin, Step, below};
use crate::workload::{Format, Mount, Workload};

/// What programs write to, whatever else they do.
const SCRATCH: [&str; 3] = ["/tmp", "/var/tmp", "/run"];

/// Edits that are made together or not at all, each with its file's name.
#[derive(Default)]
pub(super) struct Remedy {
    pub edits: Vec<(Rc<str>, Edit)>,
    pub splices: Vec<(Rc<str>, Splice)>,
    /// The seccomp profile that it names, if that has to be written.
    pub profile: Option<PathBuf>,
}

/// What the drafts of one pass share.
pub(super) struct Desk<'a> {
    pub files: &'a Files,
    pub choices: &'a Choices,
    pub reach: &'a Reach,
    pub trees: HashMap<Rc<str>, Option<Rc<Node>>>,
}

impl Desk<'_> {
    pub fn source(&self, name: &str) -> Option<Rc<Source>> {
        self.files
            .cached(Path::new(name))
            .filter(|source| source.path.as_deref().is_none_or(|path| self.reach.covers(path)))
    }

    /// `None` if the file is no tree, or not ours to change.
    pub fn tree(&mut self, name: &Rc<str>) -> Option<Rc<Node>> {
        if !self.trees.contains_key(name) {
            let tree = self.source(name).and_then(|source| edit::root(&source));
            self.trees.insert(name.clone(), tree.map(|(root, _)| root.into()));
        }
        self.trees[name].clone()
    }

    /// A workload's own definition.
    pub fn home(&mut self, workload: &Workload) -> Option<Node> {
        workload.home.path.iter().try_fold(&*self.tree(&workload.place.file)?, edit::child).cloned()
    }
}

pub(super) struct Draft<'a, 'b> {
    pub desk: &'a mut Desk<'b>,
    pub workload: &'a Workload,
    pub remedy: Remedy,
}

impl<'a> Draft<'a, '_> {
    pub fn edit(&mut self, path: Vec<Step>, change: Change) {
        self.remedy.edits.push((self.workload.place.file.clone(), Edit { path, change }));
    }

    /// Sets a value below the workload's definition.
    pub fn set(&mut self, dotted: &str, value: impl Into<Value>) {
        self.edit_below(dotted, Change::Set(value.into().into()));
    }

    pub fn append(&mut self, dotted: &str, value: impl Into<Value>) {
        self.edit_below(dotted, Change::Append(value.into().into()));
    }

    fn edit_below(&mut self, dotted: &str, change: Change) {
        let home = &self.workload.home;
        let later = home.overridden.iter().rfind(|(key, ..)| dotted.split('.').next() == Some(key));
        let (file, path) =
            later.map_or((&self.workload.place.file, &home.path), |(_, file, path)| (file, path));
        if self.desk.source(file).is_some() {
            self.remedy.edits.push((file.clone(), Edit { path: below(path, dotted), change }));
        }
    }

    /// Takes out the setting at `place`, in whichever file or anchor it was written.
    pub fn remove(&mut self, place: &Place) {
        match self.workload.format {
            Format::DockerRun => self.remove_words(place),
            _ => self
                .paths(place)
                .into_iter()
                .for_each(|path| self.edit_at(place, path, Change::Remove)),
        }
    }

    /// Gives the key at `place` another value. False if there is none; a flag there is taken out.
    pub fn replace(&mut self, place: Option<&Place>, value: impl Into<Value>) -> bool {
        let Some(place) = place else { return false };
        match &self.paths(place)[..] {
            [path]
                if self.workload.format != Format::DockerRun
                    && matches!(path.last(), Some(Step::Key(_))) =>
            {
                self.edit_at(place, path.clone(), Change::Set(value.into().into()));
                true
            }
            _ => {
                self.remove(place);
                false
            }
        }
    }

    pub fn edit_at(&mut self, place: &Place, path: Vec<Step>, change: Change) {
        self.remedy.edits.push((place.file.clone(), Edit { path, change }));
    }

    /// The ways to the outermost values that lie within `place`.
    pub fn paths(&mut self, place: &Place) -> Vec<Vec<Step>> {
        let mut found = Vec::new();
        for (index, document) in
            self.desk.tree(&place.file).iter().flat_map(|tree| tree.children().enumerate())
        {
            search(document, &place.span, &mut vec![Step::Index(index)], &mut found);
        }
        found
    }

    /// A flag that has a line to itself goes with its line.
    fn remove_words(&mut self, place: &Place) {
        let Some(source) = self.desk.source(&place.file) else { return };
        let (line, span) = (source.line_at(place.span.start), &place.span);
        let rest = &source.text[span.end..];
        let is_alone = source.text[line.start..span.start].trim().is_empty()
            && rest.lines().next().is_some_and(|rest| rest.trim() == "\\");
        let range = match rest.find('\n') {
            Some(end) if is_alone => line.start..span.end + end + 1,
            _ => span.start..span.end + usize::from(rest.starts_with(' ')),
        };
        self.remedy.splices.push((place.file.clone(), (range, String::new())));
    }

    pub fn remove_risky_capabilities(&mut self) {
        let added = self.workload.capabilities.added.iter();
        added
            .filter(|name| cap_drop::risk(name) >= Status::Warn)
            .for_each(|name| self.remove(&name.place));
    }

    /// The places that share a namespace of the host's. Its network is left: ports would go with it.
    pub fn shared_namespaces(&self) -> impl Iterator<Item = (&'static str, &'a Place)> + use<'a> {
        let shared = self
            .workload
            .namespaces
            .iter()
            .filter(|(name, shared)| shared.is_true() && *name != "network");
        shared.filter_map(|(name, shared)| Some((*name, shared.place()?)))
    }

    pub fn sockets(&self) -> impl Iterator<Item = &'a Mount> + use<'a> {
        self.workload.mounts.iter().filter(|mount| docker_socket::is_socket(mount))
    }

    /// The folders that need a tmpfs under a read-only root.
    pub fn scratch(&self) -> impl Iterator<Item = &'static str> + use<'a> {
        let mounts = &self.workload.mounts;
        SCRATCH.into_iter().filter(|folder| {
            !mounts.iter().any(|mount| crate::paths::canonical(&mount.target) == *folder)
        })
    }

    /// Mebibytes, and no less than it has reserved.
    pub fn memory(&self) -> u64 {
        self.desk.choices.memory.max(self.workload.reserved.0 as u64).div_ceil(1 << 20)
    }

    pub fn cpus(&self) -> f64 {
        self.desk.choices.cpus.max(self.workload.reserved.1)
    }
}

fn search(
    node: &Node,
    span: &std::ops::Range<usize>,
    path: &mut Vec<Step>,
    found: &mut Vec<Vec<Step>>,
) {
    let steps = node.children().enumerate().filter(|(_, child)| {
        let own = &child.place.span;
        child.layout.origin != Origin::Merged && own.start < span.end && span.start < own.end
    });
    for (index, child) in steps {
        let key = node
            .as_map()
            .and_then(|map| map.get_index(index))
            .map(|(key, _)| Step::Key(key.clone()));
        let own = &child.place.span;
        // A block with one child has that child's span, and the child is meant.
        let has_twin = child.layout.origin == Origin::Own
            && child.children().any(|inner| inner.place.span == *span);
        if span.start <= own.start && own.end <= span.end && !has_twin {
            found.push(
                [&path[..], &[key.unwrap_or_else(|| Step::Item(Box::new(child.clone())))]].concat(),
            );
        } else if child.layout.origin == Origin::Own {
            path.push(key.unwrap_or(Step::Index(index)));
            search(child, span, path, found);
            path.pop();
        }
    }
}
