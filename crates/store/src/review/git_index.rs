//! Compares two git indexes by what they stage. `git status` rewrites the index with the inode
//! numbers and owners that it sees, and that is no change to anyone's work.

/// Times, device and inode come before an entry's mode; owner, group and size follow it.
const MODE: std::ops::Range<usize> = 24..28;
const OBJECT: usize = 40;
const FLAGS: usize = 60;
const EXTENDED: u8 = 0x40;

pub(super) fn same(one: &[u8], other: &[u8]) -> bool {
    one == other || staged(one).is_some_and(|entries| Some(entries) == staged(other))
}

/// Each entry's mode, and its object, flags and path. `None` for a version other than 2 and 3, for
/// SHA-256, and for an index with an extension that git may not ignore.
fn staged(index: &[u8]) -> Option<Vec<[&[u8]; 2]>> {
    let number = |bytes: &[u8], at: usize| {
        Some(u32::from_be_bytes(bytes.get(at..at + 4)?.try_into().ok()?) as usize)
    };
    if !index.starts_with(b"DIRC") || !matches!(number(index, 4)?, 2 | 3) {
        return None;
    }
    let (mut rest, mut entries) = (index.get(12..)?, Vec::new());
    for _ in 0..number(index, 8)? {
        let path = FLAGS + if rest.get(FLAGS)? & EXTENDED == 0 { 2 } else { 4 };
        let end = path + rest.get(path..)?.iter().position(|byte| *byte == 0)?;
        entries.push([&rest[MODE], &rest[OBJECT..end]]);
        rest = rest.get((end + 8) & !7..)?;
    }
    while rest.len() != 20 {
        rest.first().filter(|letter| letter.is_ascii_uppercase())?;
        rest = rest.get(8 + number(rest, 4)?..)?;
    }
    Some(entries)
}
