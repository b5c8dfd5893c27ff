//! Changes in the form of `git diff`.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use bulkhead_plan::text::write_safely;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha1::{Digest, Sha1};
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::{MODE_BITS, Paired, Review, Version};
use crate::dir::Kind;
use crate::error::{Result, Step};

/// A larger file is shown as binary.
const MAX_TEXT: u64 = 8 << 20;
const MAX_BINARY: u64 = 256 << 20;
/// After this long on one file, the rest of it gets a correct but longer diff.
const PATIENCE: Duration = Duration::from_secs(2);
const CONTEXT: usize = 3;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// Whom a patch is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Style {
    /// A reader: what a terminal would act on is escaped, and binary files are only named.
    Readable,
    /// `git apply`: binary files are included, and so is any text that would need escaping.
    Exact,
}

/// A path and what it holds, on one side of a patch.
type Side<'a> = Option<(&'a Path, &'a Version)>;

impl Review {
    /// The patch for one change. A folder has none.
    pub fn patch(&self, paired: Paired<'_>, style: Style) -> Result<Vec<u8>> {
        let (from, to) = (paired.from.map_or(paired.change, |(from, _)| from), paired.change);
        let [old, new] = [(from, &from.old), (to, &to.new)].map(|(change, version)| {
            version.as_ref().filter(|it| it.kind != Kind::Folder).map(|it| (&*change.path, it))
        });
        let parts = match old.zip(new) {
            Some((before, after)) if before.1.kind != after.1.kind => {
                vec![(old, None), (None, new)]
            }
            _ => vec![(old, new)],
        };
        let mut out = Vec::new();
        for (old, new) in parts {
            let percent = paired.from.map(|(_, percent)| percent);
            self.part(old, new, percent, style, &mut out).step_on("show", &to.path)?;
        }
        Ok(out)
    }

    fn part(
        &self,
        old: Side<'_>,
        new: Side<'_>,
        percent: Option<u8>,
        style: Style,
        out: &mut Vec<u8>,
    ) -> io::Result<()> {
        let (Some((from, _)), Some((to, _))) = (old.or(new), new.or(old)) else { return Ok(()) };
        let (a, b) = (quoted("a/", from), quoted("b/", to));
        writeln!(out, "diff --git {a} {b}")?;
        let mut kept_mode = String::new();
        match (old.map(|it| it.1), new.map(|it| it.1)) {
            (Some(old), Some(new)) if (old.mode ^ new.mode) & MODE_BITS != 0 => {
                // Git knows only whether a file is executable. Another change is spelled out.
                let exact = git_mode(old) == git_mode(new);
                let [old, new] =
                    [old, new].map(|it| if exact { 0o100000 | it.mode } else { git_mode(it) });
                writeln!(out, "old mode {old:o}\nnew mode {new:o}")?;
            }
            (Some(_), Some(new)) => kept_mode = format!(" {:o}", git_mode(new)),
            (Some(old), None) => writeln!(out, "deleted file mode {:o}", git_mode(old))?,
            (None, new) => writeln!(out, "new file mode {:o}", new.map_or(0, git_mode))?,
        }
        if let Some(percent) = percent {
            let (from, to) = (quoted("", from), quoted("", to));
            writeln!(out, "similarity index {percent}%\nrename from {from}\nrename to {to}")?;
        }
        let label = |side: Side<'_>, name: &str| side.map_or("/dev/null", |_| name).to_owned();
        let (a, b) = (label(old, &a), label(new, &b));
        let longest = [old, new].iter().flatten().map(|(_, it)| it.len).max().unwrap_or(0);
        match style {
            _ if percent == Some(100) => return Ok(()),
            Style::Readable if longest > MAX_TEXT => {
                return writeln!(out, "Binary files {a} and {b} differ");
            }
            Style::Exact if longest > MAX_BINARY => {
                return Err(io::Error::other(
                    "a patch holds files of up to 256 MiB; `cp` copies any",
                ));
            }
            _ => {}
        }
        let read =
            |side: Side<'_>| side.map(|(path, it)| self.sides.contents(path, it)).transpose();
        let (old, new) = (read(old)?, read(new)?);
        if old == new {
            return Ok(());
        }
        let digits = if style == Style::Exact { 40 } else { 7 };
        let [before, after] = [&old, &new].map(|it| object_name(it.as_deref()));
        writeln!(out, "index {}..{}{kept_mode}", &before[..digits], &after[..digits])?;
        let [old, new] = [old, new].map(Option::unwrap_or_default);
        let is_binary = |bytes: &Vec<u8>| match style {
            Style::Readable => bytes.iter().take(8000).any(|byte| *byte == 0),
            Style::Exact => bytes.len() as u64 > MAX_TEXT || safe(bytes) != *bytes,
        };
        match [&old, &new].into_iter().any(is_binary) {
            true if style == Style::Exact => literal(&new, out),
            true => writeln!(out, "Binary files {a} and {b} differ"),
            false if old == new => Ok(()),
            false => {
                let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
                writeln!(out, "--- {a}{}\n+++ {b}{}", end(&a), end(&b))?;
                hunks(&old, &new, out)
            }
        }
    }
}

fn safe(bytes: &[u8]) -> Vec<u8> {
    let mut text = String::new();
    write_safely(bytes, &mut text);
    text.into_bytes()
}

fn git_mode(version: &Version) -> u32 {
    match version.kind {
        Kind::Link => 0o120000,
        _ if version.mode & 0o100 != 0 => 0o100755,
        _ => 0o100644,
    }
}

fn object_name(contents: Option<&[u8]>) -> String {
    let Some(contents) = contents else { return "0".repeat(40) };
    let digest = Sha1::new_with_prefix(format!("blob {}\0", contents.len())).chain_update(contents);
    digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A path as git writes it: in quotes, with octal escapes, unless it is plain ASCII.
fn quoted(prefix: &str, path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(*byte)),
        b' '..=b'~' => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let text: String = bytes.iter().map(escape).collect();
    if text.len() == bytes.len() {
        format!("{prefix}{text}")
    } else {
        format!("\"{prefix}{text}\"")
    }
}

fn hunks(old: &[u8], new: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let [old, new] =
        [old, new].map(|it| it.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let steps =
        capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(Instant::now() + PATIENCE));
    // The ranges of the steps say how long each is, but not always where an empty one stands.
    let (mut old_at, mut new_at) = (0, 0);
    for hunk in group_diff_ops(steps, CONTEXT) {
        if let Some(first) = hunk.first().filter(|it| it.tag() == DiffTag::Equal) {
            (old_at, new_at) = (first.old_range().start, first.new_range().start);
        }
        let span = |at: usize, length: usize| match length {
            0 => format!("{at},0"),
            1 => format!("{}", at + 1),
            _ => format!("{},{length}", at + 1),
        };
        let old_span = span(old_at, hunk.iter().map(|it| it.old_range().len()).sum());
        let new_span = span(new_at, hunk.iter().map(|it| it.new_range().len()).sum());
        writeln!(out, "@@ -{old_span} +{new_span} @@")?;
        for step in hunk {
            let (before, after) = (&old[step.old_range()], &new[step.new_range()]);
            let groups = match step.tag() {
                DiffTag::Equal => [(b' ', before), (b' ', &[][..])],
                _ => [(b'-', before), (b'+', after)],
            };
            for (sign, line) in
                groups.iter().flat_map(|(sign, lines)| lines.iter().map(move |line| (sign, line)))
            {
                out.push(*sign);
                out.extend(safe(line));
                if !line.ends_with(b"\n") {
                    out.extend(b"\n\\ No newline at end of file\n");
                }
            }
        }
    }
    Ok(())
}

/// The whole new file, deflated, in lines of base 85 that each start with their length.
fn literal(contents: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    writeln!(out, "GIT binary patch\nliteral {}", contents.len())?;
    let mut deflater = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflater.write_all(contents)?;
    for line in deflater.finish()?.chunks(52) {
        let length = line.len() as u8;
        out.push(if length <= 26 { b'A' + length - 1 } else { b'a' + length - 27 });
        for group in line.chunks(4) {
            let mut bytes = [0; 4];
            bytes[..group.len()].copy_from_slice(group);
            let value = u32::from_be_bytes(bytes);
            out.extend((0..5).rev().map(|place| BASE85[(value / 85_u32.pow(place) % 85) as usize]));
        }
        out.push(b'\n');
    }
    writeln!(out)
}
