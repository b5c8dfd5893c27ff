//! Applies the NetworkPolicies and LimitRanges of all the checked files to their pods.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use super::network_policy::{Labels, NetworkPolicy, labels};
use crate::error::Result;
use crate::tree::Node;
use crate::units::quantity;
use crate::workload::{Fact, Workload};

/// Default limits on memory and CPU.
type Defaults = (Fact<f64>, Fact<f64>);
/// A namespace, and a label with its value or none.
type Key = (String, Option<(String, String)>);

/// What one file holds, each with its namespace.
#[derive(Default)]
pub(crate) struct Objects {
    /// The range is that of its containers among the file's workloads.
    pods: Vec<(String, Labels, Range<usize>)>,
    policies: Vec<(String, Rc<NetworkPolicy>)>,
    defaults: Vec<(String, Defaults)>,
}

impl Objects {
    pub(super) fn add(&mut self, kind: &str, object: &Node) -> Result<()> {
        if kind == "networkpolicy" {
            self.policies.extend(
                NetworkPolicy::read(object)?.map(|policy| (namespace(object), policy.into())),
            );
            return Ok(());
        }
        for range in object
            .list("spec.limits")?
            .iter()
            .filter(|range| range.str("type") == Some("Container"))
        {
            // Without a default, the maximum is one.
            let limit = |key| -> Result<_> {
                Ok(range
                    .fact(&format!("default.{key}"), quantity)?
                    .or(range.fact(&format!("max.{key}"), quantity)?)
                    .if_positive())
            };
            self.defaults.push((namespace(object), (limit("memory")?, limit("cpu")?)));
        }
        Ok(())
    }

    pub(super) fn add_pod(
        &mut self,
        object: &Node,
        template: &Node,
        containers: Range<usize>,
    ) -> Result<()> {
        self.pods.push((namespace(object), labels(template, "metadata.labels")?, containers));
        Ok(())
    }
}

fn namespace(object: &Node) -> String {
    object.str("metadata.namespace").unwrap_or("default").to_owned()
}

#[derive(Default)]
pub(crate) struct Cluster {
    /// Each is filed under the rarest label that it asks for, so a pod meets few that miss it.
    policies: HashMap<Key, Vec<Rc<NetworkPolicy>>>,
    defaults: HashMap<String, Defaults>,
}

impl Cluster {
    pub fn of<'a>(files: impl Iterator<Item = &'a Objects> + Clone) -> Self {
        let mut counts = HashMap::<_, usize>::new();
        for label in files.clone().flat_map(|file| &file.pods).flat_map(|pod| &pod.1) {
            *counts.entry(label).or_default() += 1;
        }
        // Of the policies with one selector, only the most open matters.
        let mut widest = indexmap::IndexMap::new();
        for (namespace, policy) in files.clone().flat_map(|file| &file.policies) {
            let own = widest.entry((namespace, &policy.selector)).or_insert(policy);
            if policy.reach > own.reach {
                *own = policy;
            }
        }
        let mut cluster = Self::default();
        for ((namespace, selector), policy) in widest {
            let rarest = selector.labels.iter().min_by_key(|label| counts.get(label));
            let key = (namespace.clone(), rarest.map(|(key, value)| (key.clone(), value.clone())));
            cluster.policies.entry(key).or_default().push(policy.clone());
        }
        for (namespace, (memory, cpus)) in files.flat_map(|file| &file.defaults).cloned() {
            let own = cluster.defaults.entry(namespace).or_default();
            *own = (own.0.clone().or(memory), own.1.clone().or(cpus));
        }
        cluster
    }

    pub fn settle(&self, objects: &Objects, workloads: &mut [Workload]) {
        for (namespace, labels, containers) in &objects.pods {
            let keys = labels.clone().into_iter().map(Some).chain([None]);
            let candidates =
                keys.filter_map(|label| self.policies.get(&(namespace.clone(), label))).flatten();
            // Policies add up, so the most open one decides.
            let policy = candidates
                .filter(|policy| policy.selector.matches(labels))
                .max_by_key(|policy| &policy.reach);
            for workload in &mut workloads[containers.clone()] {
                workload.egress = match policy {
                    Some(policy) => Fact::Is(policy.reach.clone(), policy.place.clone()),
                    None => Fact::Unknown("no NetworkPolicy in these files limits it, and by default a pod reaches every host".into(), workload.place.clone()),
                };
                if let Some((memory, cpus)) = self.defaults.get(namespace).cloned() {
                    workload.memory = std::mem::take(&mut workload.memory).or(memory);
                    workload.cpus = std::mem::take(&mut workload.cpus).or(cpus);
                }
            }
        }
    }
}
