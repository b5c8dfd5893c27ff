//! Fixes what can be fixed without knowing the program, and keeps the rest of each file as it is.
//!
//! Remedies are drafted from the workloads and tried on copies of the files. One is kept only if
//! the files still read, and no rule of any container in them comes out worse.

mod diff;
mod draft;
mod edit;
mod engine;
mod kubernetes;
mod oci;
mod splice;
mod summary;
#[cfg(test)]
mod tests;
mod write;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use draft::{Desk, Draft, Remedy};
pub use summary::Hardening;
use write::{Reach, Revision};

use crate::error::Error;
use crate::files::Files;
use crate::input::{Inputs, Request, Unit};
use crate::report::Status;
use crate::rules::{self, Rule};
use crate::source::Source;
use crate::tree::Node;
use crate::workload::{Fact, Format, Scope, User, Workload};
use crate::{export, paths, units};

/// Taking a setting out may uncover the one that it overrode, and so on this many times.
const LAYERS: usize = 8;

/// The values that go where a file has none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choices {
    user: (u32, u32),
    memory: u64,
    cpus: f64,
    pids: u32,
}

impl Choices {
    /// Reads `UID[:GID]`, a size such as `2g`, a number of cores and a number of processes.
    pub fn new(user: &str, memory: &str, cpus: f64, pids: u32) -> Result<Self, String> {
        let (uid, gid) = user.split_once(':').unwrap_or((user, user));
        let user = uid
            .parse()
            .ok()
            .filter(|uid| (1..=i32::MAX as u32).contains(uid))
            .zip(gid.parse().ok());
        let user = user.ok_or("--user takes numbers such as `1000:1000`, and not root's")?;
        let memory =
            units::docker_bytes(memory).ok().filter(|bytes| (6_291_456.0..1e15).contains(bytes));
        let memory = memory.ok_or("--memory takes a size from `6m` up, such as `2g`")? as u64;
        if !(0.01..=4096.0).contains(&cpus) || pids == 0 {
            return Err("--cpus takes 0.01 to 4096, and --pids 1 or more".into());
        }
        Ok(Self { user, memory, cpus, pids })
    }
}

/// Works out the fixes. Nothing is written until [`Hardening::write`].
pub fn harden(request: &Request, choices: &Choices) -> Result<Hardening, Vec<Error>> {
    let inputs = Inputs::gather(request);
    let survey = inputs.load();
    let secrets = survey
        .units
        .iter()
        .flat_map(|(_, workloads)| workloads)
        .flat_map(|own| diff::secrets(own, &inputs.files))
        .collect();
    let units: Vec<_> = survey
        .units
        .iter()
        .map(|(unit, workloads)| {
            (*unit, workloads.iter().map(|own| own.home.generation).collect::<BTreeSet<_>>())
        })
        .collect();
    let before = inputs.report(survey);
    if !before.errors.is_empty() {
        return Err(before.errors);
    }
    let mut bench = Bench {
        files: &inputs.files,
        choices,
        reach: Reach::of(request),
        originals: BTreeMap::new(),
    };
    // What is extended goes first, so that what extends it does not get the same settings twice.
    for generation in units.iter().flat_map(|(_, own)| own).collect::<BTreeSet<_>>() {
        for (unit, _) in units.iter().filter(|(_, own)| own.contains(generation)) {
            bench.improve(unit, *generation);
        }
    }
    let after = inputs.report(inputs.load());
    if !after.errors.is_empty() {
        return Err(after.errors);
    }
    let revision = |(key, before): (PathBuf, Option<Rc<Source>>)| {
        Some(Revision { after: inputs.files.cached(&key)?, before })
    };
    let revisions =
        bench.originals.into_iter().filter_map(revision).filter(Revision::differs).collect();
    Ok(Hardening::new(revisions, secrets, &before, after))
}

struct Bench<'a> {
    files: &'a Files,
    choices: &'a Choices,
    reach: Reach,
    /// Each changed file as it was, or `None` for a new one.
    originals: BTreeMap<PathBuf, Option<Rc<Source>>>,
}

impl Bench<'_> {
    fn improve(&mut self, unit: &Unit, generation: usize) {
        // Likewise a workload with an anchor goes alone, before those that may use the anchor.
        let (mut done_anchors, mut layers) = (0, 0);
        while let Some(workloads) = self.load(unit).filter(|_| layers < LAYERS) {
            let mut desk = Desk {
                files: self.files,
                choices: self.choices,
                reach: &self.reach,
                trees: HashMap::new(),
            };
            let mut due: Vec<_> =
                workloads.iter().filter(|own| own.home.generation == generation).collect();
            let anchored = due
                .iter()
                .skip(done_anchors)
                .position(|own| desk.home(own).is_some_and(|home| has_anchor(&home)));
            if let Some(offset) = anchored {
                due = vec![due[done_anchors + offset]];
                done_anchors += offset + 1;
            }
            let remedies: Vec<_> = due
                .iter()
                .flat_map(|own| rules::ALL.map(|rule| (*own, rule)))
                .filter_map(|(own, rule)| remedy(&mut desk, own, rule))
                .collect();
            let changed = self.keep_best(unit, &workloads, &remedies);
            if anchored.is_none() {
                (done_anchors, layers) =
                    (workloads.len(), if changed { layers + 1 } else { LAYERS });
            }
        }
    }

    fn load(&self, unit: &Unit) -> Option<Vec<Workload>> {
        Some(unit.load(self.files).ok()??.workloads)
    }

    /// Applies as many of the remedies as hold together. False if nothing changed.
    fn keep_best(&mut self, unit: &Unit, before: &[Workload], remedies: &[Remedy]) -> bool {
        let names = remedies.iter().flat_map(|own| {
            own.edits.iter().map(|edit| &edit.0).chain(own.splices.iter().map(|splice| &splice.0))
        });
        let base: BTreeMap<_, _> = names
            .filter_map(|name| Some((name.clone(), self.files.cached(Path::new(&**name))?)))
            .collect();
        for path in remedies.iter().filter_map(|own| own.profile.as_ref()) {
            if self.files.cached(path).is_none() && path.symlink_metadata().is_err() {
                self.files.put(Source::new(
                    &paths::shown(path),
                    Some(path),
                    export::seccomp::text(false),
                ));
            }
        }
        let (mut kept, mut batches) = (Vec::new(), vec![remedies]);
        while let Some(batch) = batches.pop().filter(|batch| !batch.is_empty()) {
            let trial: Vec<_> = kept.iter().copied().chain(batch).collect();
            if self
                .stage(&base, &trial)
                .and_then(|()| self.load(unit))
                .is_some_and(|after| is_no_worse(before, &after))
            {
                kept = trial;
                continue;
            }
            self.stage(&base, &kept);
            if batch.len() > 1 {
                let (first, second) = batch.split_at(batch.len() / 2);
                batches.extend([second, first]);
            }
        }
        for path in kept
            .iter()
            .filter_map(|own| own.profile.as_ref())
            .filter(|path| path.symlink_metadata().is_err())
        {
            self.originals.entry(self.files.key(path)).or_default();
        }
        let mut changed = false;
        for (name, source) in base {
            let key = self.files.key(Path::new(&*name));
            changed |= self.files.cached(&key).is_some_and(|now| now.text != source.text);
            self.originals.entry(key).or_insert(Some(source));
        }
        changed
    }

    /// Makes `base` with the remedies applied stand for the files.
    fn stage(&self, base: &BTreeMap<Rc<str>, Rc<Source>>, remedies: &[&Remedy]) -> Option<()> {
        for (name, source) in base {
            let edits: Vec<_> = remedies
                .iter()
                .flat_map(|own| &own.edits)
                .filter(|own| own.0 == *name)
                .map(|own| &own.1)
                .collect();
            let splices = remedies
                .iter()
                .flat_map(|own| &own.splices)
                .filter(|own| own.0 == *name)
                .map(|own| own.1.clone());
            let spliced = source.with_text(splice::apply(&source.text, splices.collect())?);
            self.files.put(if edits.is_empty() { spliced } else { edit::apply(&spliced, edits)? });
        }
        Some(())
    }
}

fn has_anchor(node: &Node) -> bool {
    node.layout.anchored
        || node.layout.origin == crate::tree::Origin::Own && node.children().any(has_anchor)
}

fn remedy(desk: &mut Desk<'_>, workload: &Workload, rule: &Rule) -> Option<Remedy> {
    let is_due = match rule.id {
        // A named or a system account was chosen by somebody.
        "non-root" => matches!(workload.user, Fact::Unset | Fact::Is(User::Id(0), _)),
        "cap-drop" => rule.worst(workload) != Status::Pass,
        _ => rule.worst(workload) > Status::Unknown,
    };
    if !is_due || rule.is_waived(workload) || matches!(workload.scope, Scope::Data | Scope::Unseen)
    {
        return None;
    }
    let source = desk.source(&workload.place.file)?;
    let mut draft = Draft { desk, workload, remedy: Remedy::default() };
    match workload.format {
        Format::Compose | Format::DockerRun | Format::Devcontainer => {
            engine::draft(&mut draft, rule.id)
        }
        Format::Kubernetes => kubernetes::draft(&mut draft, rule.id),
        Format::Oci => oci::draft(&mut draft, rule.id),
        Format::Dockerfile if rule.id == "non-root" => {
            let ((uid, gid), end) =
                (draft.desk.choices.user, source.text.trim_end_matches(['\r', '\n']).len());
            draft.remedy.splices.push((
                source.name.clone(),
                (end..end, format!("{}USER {uid}:{gid}", source.newline())),
            ));
        }
        _ => {}
    }
    let Draft { desk, remedy, .. } = draft;
    let in_reach = remedy
        .profile
        .as_deref()
        .is_none_or(|path| desk.reach.covers(path.parent().unwrap_or(path)));
    (in_reach && !(remedy.edits.is_empty() && remedy.splices.is_empty())).then_some(remedy)
}

/// A waived rule must also stay as it was: its setting may be shared with another container.
fn is_no_worse(before: &[Workload], after: &[Workload]) -> bool {
    before.len() == after.len()
        && before.iter().zip(after).all(|(old, new)| {
            rules::ALL.iter().all(|rule| {
                let (was, is) = (rule.worst(old), rule.worst(new));
                let lost_privilege = old.privileged.is_true()
                    && !new.privileged.is_true()
                    && rule.id != "privileged";
                is == was || is < was && (!rule.is_waived(old) || lost_privilege)
            })
        })
}
