//! The envelopes of a Connect stream: a byte of flags, a 32-bit length, and the message.

use bytes::{Buf, Bytes, BytesMut};
use serde_json::Value;

const COMPRESSED: u8 = 1;
pub const END: u8 = 2;
const HEAD: usize = 5;
pub const MAX_MESSAGE: usize = 8 << 20;

/// Why an envelope is refused by its head.
#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Compressed,
    TooLarge,
}

pub fn take_message(buffer: &mut BytesMut) -> Result<Option<BytesMut>, Unreadable> {
    let Some([flags, length @ ..]) = buffer.first_chunk::<HEAD>().copied() else { return Ok(None) };
    let length = u32::from_be_bytes(length) as usize;
    if flags & COMPRESSED != 0 {
        return Err(Unreadable::Compressed);
    }
    if length > MAX_MESSAGE {
        return Err(Unreadable::TooLarge);
    }
    if buffer.len() < HEAD + length {
        return Ok(None);
    }
    buffer.advance(HEAD);
    Ok(Some(buffer.split_to(length)))
}

pub fn envelope(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [&[flags][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat().into()
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;
    use serde_json::json;

    use super::*;

    #[test]
    fn messages_are_found_however_their_bytes_arrive() {
        let bytes = [envelope(0, &json!({"a": 1})), envelope(0, &json!({}))].concat();
        for size in 1..=bytes.len() {
            let (mut buffer, mut found) = (BytesMut::new(), Vec::new());
            for chunk in bytes.chunks(size) {
                buffer.put(chunk);
                found.extend(std::iter::from_fn(|| take_message(&mut buffer).unwrap()));
            }
            assert_eq!(found, [&br#"{"a":1}"#[..], b"{}"]);
        }
    }

    #[test]
    fn a_large_or_compressed_message_is_refused_by_its_head() {
        for head in [[0, 255, 255, 255, 255], [COMPRESSED, 0, 0, 0, 1]] {
            assert!(take_message(&mut BytesMut::from(&head[..])).is_err());
        }
    }
}
