//! Findings that their owner has accepted.

use crate::error::Result;
use crate::rules;
use crate::text::{Text, quote};

/// A label or an annotation with this start names a rule, and its value is the reason.
pub(crate) const PREFIX: &str = "bulkhead.waive.";

/// A rule whose findings do not count, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Waiver {
    pub(crate) rule: &'static str,
    pub(crate) reason: String,
}

impl Waiver {
    fn new(rule: &str, reason: &str) -> Result<Self, String> {
        let wanted = rule.trim().to_lowercase().replace('_', "-");
        let Some(found) = rules::ALL.iter().find(|own| own.id == wanted) else {
            let known: Vec<_> = rules::ALL.iter().map(|rule| rule.id).collect();
            return Err(format!("{} is not a rule; there are {}", quote(rule), known.join(", ")));
        };
        if reason.trim().is_empty() {
            return Err(format!("the waiver of `{wanted}` needs a reason as its value"));
        }
        Ok(Self { rule: found.id, reason: reason.trim().to_owned() })
    }

    /// The waiver that a label stands for, if it is one.
    pub(crate) fn of_label(name: &str, value: &Text) -> Result<Option<Self>> {
        let ours = name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX));
        let reason = if value.is_open() { "" } else { &**value };
        let waiver = ours.then(|| Self::new(&name[PREFIX.len()..], reason));
        waiver.transpose().map_err(|problem| value.place.error(problem))
    }

    /// The waivers in a mapping of labels.
    pub(crate) fn under(node: &crate::tree::Node, path: &str) -> Result<Vec<Self>> {
        let labels =
            node.entries(path)?.filter_map(|(name, node)| Some((name, node.to_text().ok()?)));
        labels.filter_map(|(name, value)| Self::of_label(name, &value).transpose()).collect()
    }
}

/// Reads `RULE=REASON`.
impl std::str::FromStr for Waiver {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (rule, reason) = text.split_once('=').unwrap_or((text, ""));
        Self::new(rule, reason)
    }
}
