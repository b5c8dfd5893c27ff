//! `data/advisories.json`, and which versions each entry covers.

use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct Advisories {
    /// The date up to which the projects' notices were read.
    pub reviewed: String,
    advisories: Vec<Advisory>,
}

#[derive(Deserialize)]
pub(super) struct Advisory {
    runtime: String,
    pub id: String,
    /// Without it, every earlier version counts as affected.
    introduced: Option<String>,
    /// The first release with the fix in each series, from the oldest.
    pub fixed: Vec<String>,
    /// Whether it falls short of an escape, or needs a rare set-up.
    #[serde(default)]
    pub minor: bool,
    pub effect: String,
}

/// Major, minor and patch, then the stage and number of a pre-release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version([u32; 3], (usize, u32));

impl Advisories {
    pub fn built_in() -> Self {
        serde_json::from_str(include_str!("../../data/advisories.json")).expect("a test parses it")
    }

    pub fn of(&self, runtime: &str) -> impl Iterator<Item = &Advisory> {
        self.advisories.iter().filter(move |advisory| advisory.runtime == runtime)
    }
}

impl Advisory {
    pub fn affects(&self, version: &Version) -> bool {
        let fixes: Vec<_> = self.fixed.iter().filter_map(|text| Version::parse(text)).collect();
        let own_series = fixes.iter().find(|fix| fix.0[..2] == version.0[..2]);
        self.introduced.as_deref().and_then(Version::parse).is_none_or(|first| *version >= first)
            && own_series.or(fixes.last()).is_none_or(|fix| version < fix)
    }

    /// Whether a changelog's latest word on it is anything but that a fix was withdrawn.
    pub fn is_fixed_in(&self, changelog: &str) -> bool {
        let names_it = |line: &&str| {
            line.match_indices(&self.id)
                .any(|(at, id)| !line[at + id.len()..].starts_with(|c: char| c.is_ascii_digit()))
        };
        let denials = ["revert", "not fixed", "unfixed", "not yet", "still vulnerable"];
        changelog
            .lines()
            .find(names_it)
            .is_some_and(|line| !denials.iter().any(|word| line.to_lowercase().contains(word)))
    }
}

impl Version {
    /// The first version in what `--version` printed, as it was written and as it compares.
    pub fn find(output: &str) -> Option<(&str, Self)> {
        output.lines().next()?.split_whitespace().find_map(|word| Some((word, Self::parse(word)?)))
    }

    fn parse(text: &str) -> Option<Self> {
        const STAGES: [&str; 4] = ["dev", "alpha", "beta", "rc"];
        let text = text.trim_start_matches('v');
        let (numbers, rest) = text
            .split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let mut parts = numbers.split('.').map(|part| part.parse().ok());
        let numbers = [parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)];
        let pre_release = STAGES.iter().enumerate().find_map(|(stage, name)| {
            let digits = rest.strip_prefix(['-', '~'])?.strip_prefix(name)?.trim_start_matches('.');
            Some((stage, digits.split(|c: char| !c.is_ascii_digit()).next()?.parse().unwrap_or(0)))
        });
        Some(Self(numbers, pre_release.unwrap_or((STAGES.len(), 0))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn affects(runtime: &str, id: &str, version: &str) -> bool {
        let all = Advisories::built_in();
        all.of(runtime).find(|own| own.id == id).unwrap().affects(&Version::parse(version).unwrap())
    }

    #[test]
    fn each_fix_ends_its_advisory() {
        for advisory in Advisories::built_in().advisories {
            let fixes: Vec<_> =
                advisory.fixed.iter().map(|text| Version::parse(text).unwrap()).collect();
            assert!(
                fixes.is_sorted() && !fixes.iter().any(|fix| advisory.affects(fix)),
                "{}",
                advisory.id
            );
            let first = Version::parse(advisory.introduced.as_deref().unwrap_or("0.0.1")).unwrap();
            assert!(advisory.affects(&first), "{}", advisory.id);
        }
    }

    #[test]
    fn a_version_is_compared_within_its_series() {
        let open =
            ["1.1.15", "1.2.7", "1.3.0", "v1.3.2", "1.4.0-rc.2", "1.4.0~rc1+ds1", "1.0.0-rc95"];
        let fixed = [
            "1.2.8",
            "1.2.10",
            "1.3.3-0ubuntu1~24.04.2",
            "1.4.0",
            "1.5.0-rc.1",
            "1.4.0+dev",
            "2.0",
        ];
        assert_eq!(open.map(|version| affects("runc", "CVE-2025-52881", version)), [true; 7]);
        assert_eq!(fixed.map(|version| affects("runc", "CVE-2025-52881", version)), [false; 7]);
        assert_eq!(
            ["2.0.5", "2.1.0", "2.1.1"].map(|version| affects(
                "containerd",
                "CVE-2025-47290",
                version
            )),
            [false, true, false]
        );
    }

    #[test]
    fn a_changelog_counts_only_for_the_very_advisory_and_until_a_revert() {
        let all = Advisories::built_in();
        let advisory = all.of("runc").find(|own| own.id == "CVE-2019-5736").unwrap();
        assert!(advisory.is_fixed_in("  * Fix CVE-2019-5736."));
        assert!(!advisory.is_fixed_in("  * Fix CVE-2019-57360."));
        assert!(
            !advisory.is_fixed_in("  * Revert the patch for CVE-2019-5736\n  * Fix CVE-2019-5736")
        );
    }
}
