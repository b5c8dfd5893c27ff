//! Reads the encodings that editors save text in.

/// The text without its byte order mark, or, as the error, a lossy reading and the offset in it
/// of the first bad character.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, (String, usize)> {
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) => Ok(text.to_owned()),
            Err(error) => Err((String::from_utf8_lossy(rest).into_owned(), error.valid_up_to())),
        },
    }
    // A NUL is the sign of UTF-32, or of UTF-16 that lacks its mark.
    .and_then(|text| match text.find('\0') {
        Some(offset) => Err((text, offset)),
        None => Ok(text),
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, (String, usize)> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::new();
    let mut bad = None;
    for decoded in char::decode_utf16(pairs.iter().copied().map(unit)) {
        if decoded.is_err() {
            bad.get_or_insert(text.len());
        }
        text.push(decoded.unwrap_or(char::REPLACEMENT_CHARACTER));
    }
    match bad.or((!odd.is_empty()).then_some(text.len())) {
        Some(offset) => Err((text, offset)),
        None => Ok(text),
    }
}
