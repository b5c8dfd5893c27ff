//! What a NetworkPolicy selects, and how far it lets traffic out.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::text::{Place, quote};
use crate::tree::Node;
use crate::workload::Egress;

pub(super) type Labels = BTreeMap<String, String>;

/// An address block with a shorter prefix counts as the whole internet.
const NARROW_PREFIX: u32 = 8;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Selector {
    pub labels: Labels,
    /// Key, operator and values.
    expressions: Vec<(String, String, Vec<String>)>,
}

pub(super) struct NetworkPolicy {
    pub selector: Selector,
    pub reach: Egress,
    pub place: Place,
}

impl NetworkPolicy {
    /// `None` if it does not govern egress, or is another project's kind of that name.
    pub fn read(object: &Node) -> Result<Option<Self>> {
        let standard = object
            .str("apiVersion")
            .is_none_or(|version| version.starts_with("networking.k8s.io/"));
        if !standard {
            return Ok(None);
        }
        let (types, rules) = (object.texts("spec.policyTypes")?, object.list("spec.egress")?);
        let governs = if types.is_empty() {
            !rules.is_empty()
        } else {
            types.iter().any(|own| own.eq_ignore_ascii_case("egress"))
        };
        let name =
            format!("the NetworkPolicy {}", quote(object.str("metadata.name").unwrap_or_default()));
        let mut widest =
            (Egress::Restricted(format!("{name} names all that it may reach")), &object.place);
        for rule in rules {
            if let Some(reach) = reach(rule, &name)?.filter(|reach| *reach > widest.0) {
                widest = (reach, &rule.place);
            }
        }
        let selector = Selector::read(object)?;
        Ok(governs.then(|| Self { selector, reach: widest.0, place: widest.1.clone() }))
    }
}

/// `None` for a rule that names its destinations.
fn reach(rule: &Node, name: &str) -> Result<Option<Egress>> {
    let is_wide = |peer: &Node| {
        let prefix = peer
            .str("ipBlock.cidr")
            .map(|cidr| cidr.rsplit('/').next().and_then(|bits| bits.parse().ok()));
        prefix.is_some_and(|bits: Option<u32>| bits.is_none_or(|bits| bits < NARROW_PREFIX))
    };
    let (peers, ports) = (rule.list("to")?, rule.list("ports")?);
    if !peers.is_empty() && !peers.iter().any(is_wide) {
        return Ok(None);
    }
    let only_dns = !ports.is_empty()
        && ports.iter().all(|port| port.str("port") == Some("53") && port.get("endPort").is_none());
    Ok(Some(match only_dns {
        true => Egress::Leaky(format!("{name} lets it reach port 53 of any host")),
        false => Egress::Open(format!("{name} lets it reach any host")),
    }))
}

pub(super) fn labels(node: &Node, path: &str) -> Result<Labels> {
    node.entries(path)?
        .map(|(key, value)| Ok((key.to_string(), value.to_text()?.to_string())))
        .collect()
}

impl Selector {
    fn read(object: &Node) -> Result<Self> {
        let expression = |node: &Node| {
            let word = |key| node.str(key).unwrap_or_default().to_owned();
            Ok((
                word("key"),
                word("operator"),
                node.texts("values")?.iter().map(|value| value.to_string()).collect(),
            ))
        };
        let expressions = object
            .list("spec.podSelector.matchExpressions")?
            .iter()
            .map(expression)
            .collect::<Result<_>>()?;
        Ok(Self { labels: labels(object, "spec.podSelector.matchLabels")?, expressions })
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.expressions.iter().all(|(key, operator, values)| {
                let listed = labels.get(key).is_some_and(|value| values.contains(value));
                match operator.as_str() {
                    "In" => listed,
                    "NotIn" => !listed,
                    "Exists" => labels.contains_key(key),
                    "DoesNotExist" => !labels.contains_key(key),
                    _ => false,
                }
            })
    }
}
