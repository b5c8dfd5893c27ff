//! A secret's value.

use std::fmt;
use std::io::{self, Read};

use zeroize::Zeroizing;

use crate::Error;

/// One line of text. It has no `Display`, and is wiped when it is dropped.
#[derive(Clone, PartialEq, Eq)]
pub struct Value(Zeroizing<String>);

impl Value {
    /// The size of the largest value.
    pub const MAX_BYTES: usize = 16 * 1024;

    /// Takes a value as a person saved it: a byte order mark and the blank space around it go.
    /// A server would drop that space too, and its echo would no longer be recognised.
    pub fn new(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() > Self::MAX_BYTES {
            return Err(Error::Value("is longer than 16 KiB"));
        }
        let text = Zeroizing::new(decode(bytes).ok_or(Error::Value("is not UTF-8 text"))?);
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return Err(Error::Value("is empty"));
        }
        if text.contains(char::is_control) {
            return Err(Error::Value("has several lines or a control character; give one line"));
        }
        Ok(Self(Zeroizing::new(text.to_owned())))
    }

    /// Reads a value up to the end of `from`.
    pub fn read(from: impl Read) -> io::Result<Self> {
        // With room for all of it, growing leaves no copy behind.
        let mut bytes = Zeroizing::new(Vec::with_capacity(Self::MAX_BYTES + 64));
        from.take(Self::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Self::new(&bytes).map_err(io::Error::other)
    }

    /// The text. Each caller is a place where the secret leaves this type.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

pub(crate) fn decode(bytes: &[u8]) -> Option<String> {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return str::from_utf8(bytes).ok().map(str::to_owned),
    };
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}

impl fmt::Debug for Value {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Value(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_file_reads_like_a_clean_one() {
        for bytes in
            [&b"a b"[..], b"\xef\xbb\xbfa b\r\n\r\n", b"\n a b \n", b"\xff\xfea\0 \0b\0\n\0"]
        {
            assert_eq!(Value::new(bytes).unwrap().expose(), "a b");
        }
    }

    #[test]
    fn a_refusal_does_not_quote_the_value() {
        for bytes in [&b" \n"[..], b"zq\nzq", b"zq\0", b"zq\xff", &b"zq".repeat(9000)] {
            assert!(!Value::new(bytes).unwrap_err().to_string().contains("zq"));
        }
        assert!(!format!("{:?}", Value::new(b"zq").unwrap()).contains("zq"));
    }
}
