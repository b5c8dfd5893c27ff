//! The changes under review as a reviewer sees them.

use bulkhead_store::Kind;
use bulkhead_store::review::{Change, Paired, Version};
use serde_json::{Value, json};

use super::Pending;
use crate::error::Result;

/// A change, or the two that make a rename.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Difference<'a> {
    /// What `Review::patch` takes.
    pub paired: Paired<'a>,
    /// Whether programs on the host run it by themselves.
    pub run_by_host: bool,
    /// Whether it is a folder that comes or goes with what is in it, and so needs no mention.
    pub is_implied: bool,
}

impl Pending {
    /// Whether it is one of git's own files, and nothing about it needs a look.
    pub fn is_routine(&self, change: &Change) -> bool {
        change.is_gits_own() && !change.conflict && !self.run_by_host.contains(&change.path)
    }

    /// `changes` in their order, with each rename as one.
    pub fn differences<'a>(&self, changes: &[&'a Change]) -> Result<Vec<Difference<'a>>> {
        let one = |paired: Paired<'a>| {
            let change = paired.change;
            let next = changes.get(changes.partition_point(|other| other.path <= change.path));
            let is_implied = is_folder(change)
                && !change.conflict
                && next.is_some_and(|next| next.path.starts_with(&change.path));
            Difference { paired, run_by_host: self.run_by_host.contains(&change.path), is_implied }
        };
        Ok(self.review.pair(changes)?.into_iter().map(one).collect())
    }
}

fn is_folder(change: &Change) -> bool {
    [&change.old, &change.new].into_iter().flatten().all(|it| it.kind == Kind::Folder)
}

impl Difference<'_> {
    /// Whether it is a folder on each side that it has.
    pub fn is_folder(&self) -> bool {
        is_folder(self.paired.change)
    }

    /// Whether the host has changed it too.
    pub fn is_in_conflict(&self) -> bool {
        self.paired.change.conflict || self.paired.from.is_some_and(|(from, _)| from.conflict)
    }

    /// `added`, `deleted`, `modified` or `renamed`.
    pub fn status(&self) -> &'static str {
        match (self.paired.from, &self.paired.change.old, &self.paired.change.new) {
            (Some(_), ..) => "renamed",
            (_, None, _) => "added",
            (_, _, None) => "deleted",
            _ => "modified",
        }
    }

    /// As `bulkhead diff --json` has it.
    pub fn to_json(&self) -> Value {
        let version = |it: &Option<Version>| {
            it.as_ref().map(
                |it| json!({"kind": it.kind, "mode": format!("{:o}", it.mode), "bytes": it.len}),
            )
        };
        let (change, from) = (self.paired.change, self.paired.from.map(|(from, _)| from));
        json!({
            "path": change.path.to_string_lossy(),
            "status": self.status(),
            "from": from.map(|from| from.path.to_string_lossy()),
            "old": version(&from.unwrap_or(change).old),
            "new": version(&change.new),
            "conflict": self.is_in_conflict(),
            "run_by_host": self.run_by_host,
        })
    }
}
