//! Finds where an HTTP/1 body ends (RFC 9112, sections 6 and 7), and accepts only one reading.

use httparse::Header;

/// The longest chunk-size line or trailer line.
const LINE_BYTES: usize = 8 * 1024;

/// Framing that is invalid, or that two parsers might read differently.
#[derive(Debug, PartialEq, Eq)]
pub struct Ambiguous;

/// The part of a body that comes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// This many bytes, and then the end.
    Sized(u64),
    /// The line with a chunk's size.
    ChunkSize,
    /// This many bytes of a chunk, and then a line break.
    Chunk(u64),
    /// A trailer, or the empty line that ends the body.
    Trailer,
}

impl Body {
    /// No body, or one that has ended.
    pub const DONE: Self = Self::Sized(0);

    /// The framing that a message's headers declare, if they declare one.
    pub fn declared(headers: &[Header], minor_version: u8) -> Result<Option<Self>, Ambiguous> {
        match (only(headers, "content-length")?, only(headers, "transfer-encoding")?) {
            (None, None) => Ok(None),
            (Some(length), None) => Ok(Some(Self::Sized(number(length, 10)?))),
            (None, Some(coding))
                if minor_version == 1 && coding.eq_ignore_ascii_case(b"chunked") =>
            {
                Ok(Some(Self::ChunkSize))
            }
            _ => Err(Ambiguous),
        }
    }

    /// Reads on through `bytes`, and returns how many of them are checked and part of the body.
    /// An unfinished line is left for the next call.
    pub fn advance(&mut self, bytes: &[u8]) -> Result<usize, Ambiguous> {
        let mut rest = bytes;
        while *self != Self::DONE && !rest.is_empty() {
            if let Self::Sized(left @ 1..) | Self::Chunk(left @ 1..) = self {
                let count = rest.len().min((*left).try_into().unwrap_or(usize::MAX));
                *left -= count as u64;
                rest = &rest[count..];
                continue;
            }
            let Some(end) = rest.iter().take(LINE_BYTES).position(|byte| *byte == b'\n') else {
                if rest.len() >= LINE_BYTES {
                    return Err(Ambiguous);
                }
                break;
            };
            *self = self.after_line(rest[..end].strip_suffix(b"\r").ok_or(Ambiguous)?)?;
            rest = &rest[end + 1..];
        }
        Ok(bytes.len() - rest.len())
    }

    /// Takes the count of the bytes that come next and need no checking, if it is at least `least`.
    pub fn take_opaque(&mut self, least: u64) -> Option<u64> {
        match self {
            Self::Sized(left) | Self::Chunk(left) if *left >= least => Some(std::mem::take(left)),
            _ => None,
        }
    }

    fn after_line(self, line: &[u8]) -> Result<Self, Ambiguous> {
        if line.iter().any(|byte| byte.is_ascii_control() && *byte != b'\t') {
            return Err(Ambiguous);
        }
        match (self, line) {
            (Self::ChunkSize, _) => {
                let mut parts = line.splitn(2, |byte| *byte == b';');
                let size = number(parts.next().unwrap_or(line), 16)?;
                // Some parsers let a quoted string run on past the end of the line.
                let extension = parts.next().unwrap_or_default();
                let quotes = extension.iter().filter(|byte| **byte == b'"').count();
                if quotes % 2 == 1 || extension.contains(&b'\\') {
                    return Err(Ambiguous);
                }
                Ok(if size == 0 { Self::Trailer } else { Self::Chunk(size) })
            }
            (Self::Chunk(_), []) => Ok(Self::ChunkSize),
            (Self::Trailer, []) => Ok(Self::DONE),
            (Self::Trailer, _) if is_harmless_trailer(line) => Ok(self),
            _ => Err(Ambiguous),
        }
    }
}

/// Whether `name` is a header that says where a request goes or where it ends.
pub fn is_structural(name: &[u8]) -> bool {
    let structural = ["host", "content-length", "transfer-encoding"];
    structural.iter().any(|header| name.eq_ignore_ascii_case(header.as_bytes()))
}

fn is_harmless_trailer(line: &[u8]) -> bool {
    let Some(colon) = line.iter().position(|byte| *byte == b':') else { return false };
    let name = &line[..colon];
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    !name.is_empty() && name.iter().all(plain) && !is_structural(name)
}

/// The value of a header that may appear once.
pub fn only<'a>(headers: &[Header<'a>], name: &str) -> Result<Option<&'a [u8]>, Ambiguous> {
    let mut found = headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
    let first = found.next().map(|header| header.value.trim_ascii());
    if found.next().is_some() { Err(Ambiguous) } else { Ok(first) }
}

/// Digits alone, with no sign or space, and small enough that no 64-bit parser overflows.
fn number(digits: &[u8], radix: u32) -> Result<u64, Ambiguous> {
    let text = str::from_utf8(digits).map_err(|_| Ambiguous)?;
    if !text.chars().all(|digit| digit.is_digit(radix)) {
        return Err(Ambiguous);
    }
    u64::from_str_radix(text, radix).ok().filter(|number| *number < 1 << 60).ok_or(Ambiguous)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Feeds a chunked body `step` bytes at a time, and returns where it ended.
    fn end_of(bytes: &[u8], step: usize) -> Result<Option<usize>, Ambiguous> {
        let (mut body, mut checked) = (Body::ChunkSize, 0);
        for arrived in (0..bytes.len()).step_by(step).map(|at| bytes.len().min(at + step)) {
            checked += body.advance(&bytes[checked..arrived])?;
        }
        Ok((body == Body::DONE).then_some(checked))
    }

    #[test]
    fn chunked_framing_with_two_readings_is_refused() {
        let long = format!("1;{}\r\n", "x".repeat(LINE_BYTES));
        for text in [
            "1\nx\r\n0\r\n\r\n",
            "1\r\nx\n0\r\n\r\n",
            "1\r\nxy\r\n0\r\n\r\n",
            "1;a\rb\r\n",
            "1;a=\"\r\n",
            "1;a=\"\\\"\r\n",
            "+1\r\n",
            "0x1\r\n",
            " 1\r\n",
            "1 \r\n",
            "\r\n",
            "10000000000000001\r\n",
            "ffffffffffffffff\r\n",
            "0\r\n\n",
            "0\r\nHost: b.test\r\n\r\n",
            "0\r\nGET http://b.test/ HTTP/1.1\r\n\r\n",
            &long,
        ] {
            assert_eq!(end_of(text.as_bytes(), 7), Err(Ambiguous), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_chunked_body_ends_where_it_was_made_to(
            chunks in prop::collection::vec(("[0a\r\n]{1,40}", r#"(;x(="y")?)?"#), 0..5),
            trailers in "(X-Sum: [a-z]{0,4}\r\n){0,2}",
            step in 1..50_usize,
        ) {
            let chunks = chunks.iter().map(|(data, more)| format!("{:x}{more}\r\n{data}\r\n", data.len()));
            let body = format!("{}0\r\n{trailers}\r\n", chunks.collect::<String>());
            let stream = format!("{body}GET / HTTP/1.1\r\n");
            prop_assert_eq!(end_of(stream.as_bytes(), step), Ok(Some(body.len())));
        }

        #[test]
        fn the_reading_does_not_depend_on_how_bytes_arrive(
            text in "([0-2];?|\r\n|\r\n|\r|\n|a:){0,14}",
            step in 1..9_usize,
        ) {
            prop_assert_eq!(end_of(text.as_bytes(), step), end_of(text.as_bytes(), 99));
        }
    }
}
