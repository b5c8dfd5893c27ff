//! Kubernetes manifests: finds the pods in them, and the objects that bear on pods.

mod cluster;
mod container;
mod network_policy;

pub(crate) use cluster::{Cluster, Objects};

use super::Loaded;
use crate::error::Result;
use crate::files::Files;
use crate::limits::Budget;
use crate::source::Source;
use crate::text::{Text, among};
use crate::tree::{Node, Parsed, Step, below};
use crate::waiver::Waiver;
use crate::workload::{Format, Scope, Variable, Workload};

const BUILT_IN: &str =
    "pod podtemplate replicationcontroller replicaset deployment statefulset daemonset job cronjob";
/// Where the built-in kinds keep a pod's `metadata` and `spec`. Most custom kinds follow them.
const TEMPLATES: [&str; 6] = [
    "spec.template",
    "spec.jobTemplate.spec.template",
    "spec.podTemplate",
    "spec.jobTargetRef.template",
    "template",
    "",
];

pub(super) fn is_object(node: &Node) -> bool {
    let object = node.as_list().and_then(<[Node]>::first).unwrap_or(node);
    object.str("kind").is_some_and(|kind| {
        object.get("apiVersion").is_some() || among(BUILT_IN, &kind.to_lowercase())
    })
}

pub(super) fn read(source: &Source, parsed: Parsed, files: &Files) -> Result<Loaded> {
    let mut reader =
        Reader { source, files, loaded: Loaded::default(), budget: Budget::of_values() };
    for (index, document) in parsed.documents.iter().enumerate() {
        reader.object(document, "", &[Step::Index(index)])?;
    }
    reader.loaded.workloads.shrink_to_fit();
    Ok(reader.loaded)
}

struct Reader<'a> {
    source: &'a Source,
    files: &'a Files,
    loaded: Loaded,
    budget: Budget,
}

/// A pod, and the object that it is made from.
struct Pod<'a> {
    object: &'a Node,
    /// What has the pod's `metadata` and `spec`.
    template: &'a Node,
    spec: &'a Node,
}

impl Reader<'_> {
    /// The items of a `PodList` may leave out their kind, which is then `implied`.
    fn object(&mut self, object: &Node, implied: &str, path: &[Step]) -> Result<()> {
        let kind = object.str("kind").unwrap_or(implied);
        let lower = kind.to_lowercase();
        if object.as_list().is_some() || lower.ends_with("list") && object.get("items").is_some() {
            let (items, path) = match object.as_list() {
                Some(items) => (items, path.to_vec()),
                None => (object.list("items")?, below(path, "items")),
            };
            let implied = kind.get(..kind.len().saturating_sub(4)).unwrap_or_default();
            let mut items = items.iter().enumerate();
            return items.try_for_each(|(index, item)| {
                self.object(item, implied, &[&path[..], &[Step::Index(index)]].concat())
            });
        }
        let name = object.str("metadata.name").or(object.str("metadata.generateName"));
        let subject = format!("{kind} {}", name.unwrap_or("(unnamed)"));
        match lower.as_str() {
            "networkpolicy" | "limitrange" => self.loaded.objects.add(&lower, object),
            "secret" | "configmap" => self.data(object, subject, lower == "secret"),
            _ => self.pod(object, &subject, among(BUILT_IN, &lower), path),
        }
    }

    fn pod(&mut self, object: &Node, subject: &str, built_in: bool, path: &[Step]) -> Result<()> {
        let found = TEMPLATES.into_iter().find_map(|at| {
            let template = if at.is_empty() { object } else { object.get(at)? };
            let spec = template.get("spec")?;
            let containers = spec.get("containers").or(spec.get("initContainers"))?;
            (built_in || containers.as_list().is_some())
                .then_some((at, Pod { object, template, spec }))
        });
        let is_patch = || {
            self.source.path.is_some()
                && ["kustomization.yaml", "kustomization.yml"]
                    .iter()
                    .any(|name| self.source.folder().join(name).exists())
        };
        let Some((at, pod)) = found else {
            // Other API groups reuse names such as `Job`.
            let group = object
                .str("apiVersion")
                .and_then(|version| version.split_once('/'))
                .map_or("apps", |(group, _)| group);
            if built_in && among("apps batch extensions", group) && !is_patch() {
                return Err(object.place.error("this workload has no `containers`; if it is a patch, check the patched manifest"));
            }
            return Ok(());
        };
        let first = self.loaded.workloads.len();
        // Each container has its own copy of these.
        let shared =
            [pod.spec.get("volumes"), pod.template.get("metadata"), object.get("metadata")];
        let shared = shared.into_iter().flatten().map(Node::weight).sum();
        for (key, role) in [
            ("initContainers", "init container"),
            ("containers", "container"),
            ("ephemeralContainers", "ephemeral container"),
        ] {
            for (index, node) in pod.spec.list(key)?.iter().enumerate() {
                self.budget.spend(shared, &node.place)?;
                let name = node
                    .text("name")?
                    .map(|name| name.to_string())
                    .unwrap_or_else(|| index.to_string());
                let mut workload = Workload::new(
                    Format::Kubernetes,
                    format!("{subject}, {role} {name}"),
                    &node.place,
                );
                workload.home.path = below(path, &format!("{at}.spec.{key}"));
                workload.home.path.push(Step::Index(index));
                container::read(&mut workload, &pod, node, &self.source.folder(), self.files)?;
                if node.get("image").is_none() && is_patch() {
                    workload.doubt_all(
                        "it is a patch; check the output of `kustomize build`".into(),
                        &node.place,
                    );
                }
                self.loaded.workloads.push(workload);
            }
        }
        self.loaded.objects.add_pod(object, pod.template, first..self.loaded.workloads.len())
    }

    fn data(&mut self, object: &Node, subject: String, is_secret: bool) -> Result<()> {
        let mut workload = Workload::new(Format::Kubernetes, subject, &object.place);
        workload.scope = Scope::Data;
        workload.waivers = Waiver::under(object, "metadata.annotations")?;
        for (name, value) in object.entries("data")?.chain(object.entries("stringData")?) {
            // SOPS leaves the keys readable and encrypts the values.
            let value = value.to_text().ok().filter(|value: &Text| !value.starts_with("ENC["));
            // Base64 hides a value's shape, so in a Secret the name must not have to tell.
            let declared = is_secret && !name.ends_with(".crt");
            workload
                .variables
                .extend(value.map(|value| Variable { declared, ..Variable::new(name, value) }));
        }
        self.loaded.workloads.push(workload);
        Ok(())
    }
}
