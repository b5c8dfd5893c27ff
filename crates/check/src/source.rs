//! A file's text, in whichever encoding it was saved.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Mode, OFlags};

use crate::error::{Error, Result};
use crate::limits::FILE_BYTES;
use crate::paths;
use crate::text::Place;

#[derive(Debug)]
pub(crate) struct Source {
    /// The path as it is shown.
    pub name: Rc<str>,
    /// `None` for standard input or a pipe.
    pub path: Option<PathBuf>,
    /// Without its byte order mark.
    pub text: String,
    encoding: Encoding,
    line_starts: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Encoding {
    Utf8,
    Utf8Marked,
    Utf16Le,
    Utf16Be,
    /// What is not UTF-8 is read a byte to a character, so that it is written back unchanged.
    Latin1,
}

impl Source {
    pub fn new(name: &str, path: Option<&Path>, text: String) -> Self {
        let ends = text.match_indices('\n').map(|(offset, _)| offset + 1);
        let line_starts = [0].into_iter().chain(ends).collect();
        let path = path.map(Path::to_owned);
        Self { name: name.into(), path, text, encoding: Encoding::Utf8, line_starts }
    }

    pub fn decode(name: &str, path: Option<&Path>, bytes: Vec<u8>) -> Result<Self> {
        if bytes.len() > FILE_BYTES {
            return Err(Error::in_file(name, "it is larger than 8 MiB; split it"));
        }
        let (encoding, text) = match &bytes[..] {
            [0xff, 0xfe, rest @ ..] => (Encoding::Utf16Le, utf16(rest, u16::from_le_bytes)),
            [0xfe, 0xff, rest @ ..] => (Encoding::Utf16Be, utf16(rest, u16::from_be_bytes)),
            [0xef, 0xbb, 0xbf, rest @ ..] => {
                (Encoding::Utf8Marked, String::from_utf8(rest.to_vec()).ok())
            }
            _ => match String::from_utf8(bytes) {
                Ok(text) => (Encoding::Utf8, Some(text)),
                Err(error) => {
                    let text = error.as_bytes().iter().copied().map(char::from).collect();
                    (Encoding::Latin1, Some(text))
                }
            },
        };
        let text = text.filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| Error::in_file(name, "it is not text; save it as UTF-8"))?;
        Ok(Self { encoding, ..Self::new(name, path, text) })
    }

    /// The same file with other contents.
    pub fn with_text(&self, text: String) -> Self {
        Self { encoding: self.encoding, ..Self::new(&self.name, self.path.as_deref(), text) }
    }

    /// The text in the encoding that it was read in.
    pub fn encode(&self) -> Vec<u8> {
        let units = || [0xfeff].into_iter().chain(self.text.encode_utf16());
        match self.encoding {
            Encoding::Utf8 => self.text.clone().into_bytes(),
            Encoding::Utf8Marked => format!("\u{feff}{}", self.text).into_bytes(),
            Encoding::Utf16Le => units().flat_map(u16::to_le_bytes).collect(),
            Encoding::Utf16Be => units().flat_map(u16::to_be_bytes).collect(),
            Encoding::Latin1 => self.text.chars().map(|c| c.try_into().unwrap_or(b'?')).collect(),
        }
    }

    /// The byte order mark, where a diff of the text has to show it.
    pub fn mark(&self) -> &'static str {
        if self.encoding == Encoding::Utf8Marked { "\u{feff}" } else { "" }
    }

    pub fn place(&self, span: Range<usize>) -> Place {
        let line = self.line_starts.partition_point(|&start| start <= span.start);
        Place { file: self.name.clone(), line: line as u32, span }
    }

    /// The line that holds `offset`, without its ending.
    pub fn line_at(&self, offset: usize) -> Range<usize> {
        let next = self.line_starts.partition_point(|&start| start <= offset);
        let start = self.line_starts[next - 1];
        let end = self.line_starts.get(next).copied().unwrap_or(self.text.len());
        start..start + self.text[start..end].trim_end_matches(['\r', '\n']).len()
    }

    pub fn newline(&self) -> &'static str {
        let first = self.line_starts.get(1).map_or("", |&end| &self.text[..end]);
        if first.ends_with("\r\n") { "\r\n" } else { "\n" }
    }

    /// Where its relative paths start.
    pub fn folder(&self) -> PathBuf {
        paths::tidy(self.path.as_deref().and_then(Path::parent).unwrap_or(Path::new("")))
    }

    pub fn file_name(&self) -> String {
        self.path.as_deref().map(paths::lower_name).unwrap_or_default()
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}

/// Reads a file that a stranger may have named. A device or a FIFO is never opened.
pub(crate) fn read_regular(path: &Path) -> io::Result<Vec<u8>> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    read_bounded(File::from(rustix::fs::open(path, flags, Mode::empty())?))
}

/// Reads up to one byte more than a file may have.
pub(crate) fn read_bounded(input: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(8192);
    input.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    bytes.shrink_to_fit();
    Ok(bytes)
}
