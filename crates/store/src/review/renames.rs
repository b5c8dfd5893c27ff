//! Pairs removed files with added ones that have the same, or mostly the same, contents.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use sha1::{Digest, Sha1};

use super::{Change, Review, Version};
use crate::dir::Kind;
use crate::error::{Result, Step};

/// Beyond these, only files with the same contents are paired.
const MAX_PAIRS: usize = 250_000;
const MAX_SIMILAR: u64 = 256 << 10;
/// Beyond this, not even those.
const MAX_SAME: u64 = 1 << 30;
const LEAST_PERCENT: u8 = 50;

/// A change as a reader sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Paired<'a> {
    /// The change, or the addition of a rename.
    pub change: &'a Change,
    /// A rename's removal, and the percentage of the contents that stayed.
    pub from: Option<(&'a Change, u8)>,
}

/// A removal or an addition, by its place among the changes.
type Side<'a> = (usize, &'a Change, &'a Version);

impl Review {
    /// The changes in their order, with each rename as one.
    pub fn pair<'a>(&self, changes: &[&'a Change]) -> Result<Vec<Paired<'a>>> {
        let side = |pick: fn(&'a Change) -> [&'a Option<Version>; 2]| -> Vec<Side<'a>> {
            let one = |(index, change): (usize, &&'a Change)| match pick(change) {
                [Some(it), None] if it.kind != Kind::Folder && (1..MAX_SAME).contains(&it.len) => {
                    Some((index, *change, it))
                }
                _ => None,
            };
            changes.iter().enumerate().filter_map(one).collect()
        };
        let (mut gone, mut added) = (side(|it| [&it.old, &it.new]), side(|it| [&it.new, &it.old]));
        let mut found = self.same_contents(&gone, &added)?;
        let mut taken: BTreeSet<_> = found.values().map(|(from, _)| *from).collect();

        let may_be_similar =
            |version: &Version| version.kind == Kind::File && version.len <= MAX_SIMILAR;
        gone.retain(|(index, _, version)| !taken.contains(index) && may_be_similar(version));
        added.retain(|(index, _, version)| !found.contains_key(index) && may_be_similar(version));
        if (1..=MAX_PAIRS).contains(&(gone.len() * added.len())) {
            for (percent, from, to) in self.similar(&gone, &added)? {
                if !found.contains_key(&to) && taken.insert(from) {
                    found.insert(to, (from, percent));
                }
            }
        }
        let paired = |(index, change): (usize, &&'a Change)| {
            let from = found.get(&index).map(|(from, percent)| (changes[*from], *percent));
            (!taken.contains(&index)).then_some(Paired { change, from })
        };
        Ok(changes.iter().enumerate().filter_map(paired).collect())
    }

    fn same_contents(
        &self,
        gone: &[Side<'_>],
        added: &[Side<'_>],
    ) -> Result<BTreeMap<usize, (usize, u8)>> {
        let lengths = |sides: &[Side<'_>]| sides.iter().map(|it| it.2.len).collect::<BTreeSet<_>>();
        let shared = &lengths(gone) & &lengths(added);
        let digest = |(_, change, version): &Side<'_>| {
            let mut hasher = Hashing(Sha1::new_with_prefix([u8::from(version.kind == Kind::Link)]));
            let copied = self
                .sides
                .open(&change.path, version)
                .and_then(|mut it| std::io::copy(&mut it, &mut hasher));
            copied.step_on("read", &change.path).map(|_| hasher.0.finalize())
        };
        let mut sources = HashMap::<_, Vec<&Side<'_>>>::new();
        for side in gone.iter().rev().filter(|it| shared.contains(&it.2.len)) {
            sources.entry(digest(side)?).or_default().push(side);
        }
        let mut found = BTreeMap::new();
        for side in added.iter().filter(|it| shared.contains(&it.2.len)) {
            let source = sources.get_mut(&digest(side)?).and_then(Vec::pop);
            found.extend(source.map(|source| (side.0, (source.0, 100))));
        }
        Ok(found)
    }

    /// Each pair that is similar enough, the best first.
    fn similar(&self, gone: &[Side<'_>], added: &[Side<'_>]) -> Result<Vec<(u8, usize, usize)>> {
        // The bytes that each distinct line takes.
        let lines = |(_, change, version): &Side<'_>| {
            let mut lines = HashMap::<u64, u64>::new();
            for line in self.contents(&change.path, version)?.split_inclusive(|byte| *byte == b'\n')
            {
                *lines
                    .entry(BuildHasherDefault::<DefaultHasher>::new().hash_one(line))
                    .or_default() += line.len() as u64;
            }
            Ok(lines)
        };
        let mut holders = HashMap::<u64, Vec<(usize, u64)>>::new();
        for (place, side) in gone.iter().enumerate() {
            lines(side)?
                .into_iter()
                .for_each(|(line, bytes)| holders.entry(line).or_default().push((place, bytes)));
        }
        let mut pairs = Vec::new();
        for side in added {
            let mut common = vec![0; gone.len()];
            for (line, bytes) in lines(side)? {
                for (place, theirs) in holders.get(&line).into_iter().flatten() {
                    common[*place] += bytes.min(*theirs);
                }
            }
            let pair = |(from, common): (&Side<'_>, u64)| {
                ((common * 100 / from.2.len.max(side.2.len)).min(99) as u8, from.0, side.0)
            };
            pairs.extend(gone.iter().zip(common).map(pair).filter(|it| it.0 >= LEAST_PERCENT));
        }
        pairs.sort_by_key(|(percent, ..)| std::cmp::Reverse(*percent));
        Ok(pairs)
    }
}

struct Hashing(Sha1);

impl std::io::Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
