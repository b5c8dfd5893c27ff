//! Keeps text from a sandbox, or from an untrusted file, as text.

use std::fmt::{self, Write};

/// Displays a string with control and direction-changing characters escaped, so that it can
/// neither drive a terminal nor forge a line.
#[derive(Clone, Copy, Debug)]
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            let invisible = matches!(c,
                '\u{061c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}'
                | '\u{2060}'..='\u{206f}' | '\u{feff}');
            if c.is_control() || invisible {
                write!(out, "{}", c.escape_default())
            } else {
                out.write_char(c)
            }
        })
    }
}

/// A number of bytes, such as `384M`.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = format!("{:.2}", bytes as f64 / (1_u64 << (10 * power)) as f64);
    let number = number.trim_end_matches('0').trim_end_matches('.');
    format!("{number}{}", ["B", "K", "M", "G", "T"][power as usize])
}

/// Appends lines of a sandbox's text as [`Printable`] shows them, but keeps tabs and line ends.
/// Bytes that are not UTF-8 are escaped too.
pub fn write_safely(bytes: &[u8], out: &mut String) {
    for chunk in bytes.utf8_chunks() {
        for piece in chunk.valid().split_inclusive(['\n', '\t']) {
            let body =
                piece.strip_suffix("\r\n").or(piece.strip_suffix(['\n', '\t'])).unwrap_or(piece);
            _ = write!(out, "{}{}", Printable(body), &piece[body.len()..]);
        }
        _ = write!(out, "{}", chunk.invalid().escape_ascii());
    }
}

/// Escapes all but ASCII in a JSON text, since JSON itself lets through characters that a terminal
/// acts on.
pub fn ascii_json(json: String) -> String {
    if json.bytes().all(|byte| byte < 0x7f) {
        return json;
    }
    let unit = |unit| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(unit).collect()
}

#[cfg(test)]
mod tests {
    use super::Printable;

    #[test]
    fn escapes_what_a_terminal_would_act_on() {
        let shown = Printable("a\x1b[2J\n\u{9b}\u{202e}é").to_string();
        assert_eq!(shown, r"a\u{1b}[2J\n\u{9b}\u{202e}é");
    }
}
