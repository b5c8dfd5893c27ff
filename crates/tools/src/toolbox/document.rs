//! A text file in memory. An edit changes no byte but those that it is about.

use crate::error::{Result, refused};

const BOM: char = '\u{feff}';
/// How many of an ambiguous text's places are named.
const NAMED: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Encoding {
    Utf8,
    Utf16 {
        big: bool,
    },
    /// What is not UTF-8 is read as Latin-1, which keeps every byte.
    Latin1,
}

#[derive(Debug)]
pub struct Document {
    /// With the file's own line ends, and without its byte order mark.
    text: String,
    encoding: Encoding,
    bom: bool,
}

impl Document {
    /// `None` for a binary file.
    pub fn read(bytes: Vec<u8>) -> Option<Self> {
        let (mut text, encoding) = match bytes[..] {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                let big = bytes[0] == 0xfe;
                let (pairs, []) = bytes.as_chunks() else { return None };
                let unit = if big { u16::from_be_bytes } else { u16::from_le_bytes };
                let units: Vec<_> = pairs.iter().copied().map(unit).collect();
                (String::from_utf16(&units).ok()?, Encoding::Utf16 { big })
            }
            _ => match String::from_utf8(bytes) {
                Ok(text) => (text, Encoding::Utf8),
                Err(it) => {
                    (it.as_bytes().iter().copied().map(char::from).collect(), Encoding::Latin1)
                }
            },
        };
        let bom = text.starts_with(BOM);
        text.drain(..if bom { BOM.len_utf8() } else { 0 });
        (!text.contains('\0')).then_some(Self { text, encoding, bom })
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let text = String::from_iter(self.bom.then_some(BOM)) + &self.text;
        match self.encoding {
            Encoding::Utf8 => Ok(text.into_bytes()),
            Encoding::Utf16 { big } => {
                let pair = if big { u16::to_be_bytes } else { u16::to_le_bytes };
                Ok(text.encode_utf16().flat_map(pair).collect())
            }
            Encoding::Latin1 => {
                text.chars().map(u8::try_from).collect::<Result<_, _>>().or_else(|_| {
                    refused(
                        "the file is not UTF-8, and the new text is not Latin-1; convert it first",
                    )
                })
            }
        }
    }

    pub fn lines(&self) -> std::str::Lines<'_> {
        self.text.lines()
    }

    /// Replaces the one place that has `old`, where any line end matches any other. Returns the
    /// number of the first line of it.
    pub fn replace(&mut self, old: &str, new: &str) -> Result<usize> {
        let (plain, old) = (self.text.replace("\r\n", "\n"), old.replace("\r\n", "\n"));
        let Some(step) = old.chars().next().map(char::len_utf8) else {
            return refused("`old_str` is empty; to add text, use `insert`");
        };
        let line = |at: &usize| plain[..*at].matches('\n').count() + 1;
        let next = |at: &usize| plain[at + step..].find(&old).map(|found| at + step + found);
        let places: Vec<_> = std::iter::successors(plain.find(&old), next).take(NAMED).collect();
        let start = match places[..] {
            [start] => start,
            [] => {
                return refused(
                    "`old_str` is not in the file, so nothing was changed; it must match exactly, \
                     with its white space",
                );
            }
            _ => {
                let lines: Vec<_> = places.iter().map(|at| line(at).to_string()).collect();
                return refused(format!(
                    "`old_str` is in the file more than once (lines {}), so nothing was changed; \
                     add text around it until it is unique",
                    lines.join(", ")
                ));
            }
        };
        let range = self.offset(start)..self.offset(start + old.len());
        let new = self.with_line_ends(new, range.start);
        self.text.replace_range(range, &new);
        Ok(line(&start))
    }

    /// Adds whole lines after line `after`.
    pub fn insert(&mut self, after: usize, new: &str) -> Result<()> {
        let count = self.lines().count();
        if after > count {
            return refused(format!("`insert_line` is from 0 to {count}, the file's last line"));
        }
        let at: usize = self.text.split_inclusive('\n').take(after).map(str::len).sum();
        let lines = match (at > 0 && !self.text[..at].ends_with('\n'), new.ends_with('\n')) {
            (true, _) => format!("\n{new}"),
            (false, false) => format!("{new}\n"),
            (false, true) => new.into(),
        };
        let lines = self.with_line_ends(&lines, at);
        self.text.insert_str(at, &lines);
        Ok(())
    }

    /// The place in the text of one that was counted with each CRLF as a single byte.
    fn offset(&self, plain: usize) -> usize {
        let ends = self.text.match_indices("\r\n").enumerate();
        plain + ends.take_while(|(before, (at, _))| at - before < plain).count()
    }

    /// `new`, with the end of the line at `at`, or else of the one before it.
    fn with_line_ends(&self, new: &str, at: usize) -> String {
        let end = self.text[at..].find('\n').map(|found| at + found).or(self.text.rfind('\n'));
        match end.map(|end| self.text[..end].ends_with('\r')) {
            Some(true) => new.replace("\r\n", "\n").replace('\n', "\r\n"),
            _ => new.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited<T>(bytes: &[u8], edit: impl Fn(&mut Document) -> Result<T>) -> Result<Vec<u8>> {
        let mut document = Document::read(bytes.into()).unwrap();
        edit(&mut document).and_then(|_| document.to_bytes())
    }

    #[test]
    fn an_edit_keeps_the_encoding_and_each_line_end() {
        let cases: [(&[u8], &[u8]); 6] = [
            (b"a\nb\nc", b"x\ny\nz\nc"),
            (b"\xef\xbb\xbfa\r\nb\r\nc\r\n", b"\xef\xbb\xbfx\r\ny\r\nz\r\nc\r\n"),
            (b"0\n1\r\na\r\nb\nc\r", b"0\n1\r\nx\r\ny\r\nz\nc\r"),
            (b"\xe9\ta\nb", b"\xe9\tx\ny\nz"),
            (b"\xff\xfea\0\n\0b\0", b"\xff\xfex\0\n\0y\0\n\0z\0"),
            (b"\xfe\xff\0a\0\n\0b", b"\xfe\xff\0x\0\n\0y\0\n\0z"),
        ];
        for (before, after) in cases {
            assert_eq!(edited(before, |it| it.replace("a\nb", "x\ny\nz")).unwrap(), after);
        }
        assert_eq!(edited(b"a\r\nb\r\nc", |it| it.replace("\nb\n", "")).unwrap(), b"ac");
        assert!(edited(b"\xe9", |it| it.replace("é", "€")).is_err());
        assert!(Document::read(b"\x7fELF\0".into()).is_none());
    }

    #[test]
    fn only_a_text_with_one_place_is_replaced() {
        for old in ["", "aa", "b"] {
            assert!(edited(b"aaa", |it| it.replace(old, "x")).is_err(), "{old}");
        }
    }

    #[test]
    fn an_insertion_is_of_whole_lines() {
        let cases: [(&[u8], _, _, &[u8]); 6] = [
            (b"", 0, "x\n", b"x\n"),
            (b"\xef\xbb\xbfa\r\n", 0, "x", b"\xef\xbb\xbfx\r\na\r\n"),
            (b"a\nb\n", 1, "x\ny\n", b"a\nx\ny\nb\n"),
            (b"a\r\nb\r\n", 2, "x", b"a\r\nb\r\nx\r\n"),
            (b"a\r\nb", 2, "x", b"a\r\nb\r\nx"),
            (b"a\nb\n", 1, "", b"a\n\nb\n"),
        ];
        for (before, line, new, after) in cases {
            assert_eq!(edited(before, |it| it.insert(line, new)).unwrap(), after);
        }
        assert!(edited(b"a\n", |it| it.insert(2, "x")).is_err());
    }
}
