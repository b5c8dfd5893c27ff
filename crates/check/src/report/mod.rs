//! Findings, and the forms that they are printed in.

mod json;
mod sarif;
mod text;

pub(crate) use json::printable;
use serde::Serialize;

use crate::error::Error;
use crate::waiver::Waiver;

/// How a rule came out, from the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// The protection holds.
    Pass,
    /// What was read cannot show whether it does.
    Unknown,
    /// It holds in part.
    Warn,
    /// It does not hold.
    Fail,
}

impl Status {
    /// The name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Unknown => "unknown",
            Self::Warn => "warn",
            Self::Fail => "fail",
        }
    }
}

/// One rule's answer about one container. Its strings may hold text from the checked files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Such as `non-root`.
    pub rule: &'static str,
    /// How it came out. A waiver does not change this.
    pub status: Status,
    /// What was judged, such as `service api`.
    pub subject: String,
    /// The file with the setting, or with the container if the setting is missing.
    pub file: String,
    /// From 1.
    pub line: Option<u32>,
    /// The reason.
    pub message: String,
    /// What to do about it, unless it passed.
    pub fix: Option<&'static str>,
    /// Why it does not count.
    pub waived: Option<String>,
}

/// What a check found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// In the order of the files, their containers and the rules.
    pub findings: Vec<Finding>,
    /// Input that could not be read.
    pub errors: Vec<Error>,
    /// Templates that a folder held. They have to be rendered first.
    pub skipped: Vec<Error>,
}

impl Report {
    /// Waives a rule for every container.
    pub fn waive(&mut self, waiver: &Waiver) {
        let open = self.findings.iter_mut().filter(|finding| finding.status != Status::Pass);
        for finding in open.filter(|finding| finding.rule == waiver.rule) {
            finding.waived.get_or_insert_with(|| waiver.reason.clone());
        }
    }

    /// The worst status that is not waived. A skipped file counts as unknown.
    pub fn worst(&self) -> Status {
        let floor = if self.skipped.is_empty() { Status::Pass } else { Status::Unknown };
        self.counted().map(|finding| finding.status).fold(floor, Status::max)
    }

    fn counted(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.waived.is_none())
    }

    fn summary(&self) -> Summary {
        let count = |status| self.counted().filter(|finding| finding.status == status).count();
        Summary {
            pass: count(Status::Pass),
            unknown: count(Status::Unknown),
            warn: count(Status::Warn),
            fail: count(Status::Fail),
            waived: self.findings.len() - self.counted().count(),
        }
    }
}

#[derive(Serialize)]
struct Summary {
    pass: usize,
    unknown: usize,
    warn: usize,
    fail: usize,
    waived: usize,
}
