//! Undoes what could hide an echo in a body, scrubs it, and keeps its format. Each step yields a
//! bounded amount, however well the body compresses.

use std::io::{self, Write};
use std::rc::Rc;

use bytes::{Buf, Bytes};
use flate2::Crc;
use flate2::write::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use hyper::header::{self, HeaderMap};

use crate::secrets::Bound;
use crate::secrets::scrub::{Hold, Length, Scrubber};

/// No name, no time, and an unknown system.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
/// The flags and the length before each message of gRPC and Connect.
const PREFIX_BYTES: usize = 5;
/// They mark the last message, in gRPC-Web and in Connect.
const END_FLAGS: u8 = 0x80 | 0x02;

pub struct Filter {
    format: Format,
    scrubber: Scrubber,
}

enum Format {
    Plain,
    /// It stays gzip, in stored blocks, since some clients keep such a body as it is.
    Gzip {
        decoder: Box<MultiGzDecoder<Vec<u8>>>,
        sum: Option<Crc>,
    },
    /// `deflate` means either of the next two, and the first byte tells which.
    Undecided,
    Zlib(Box<ZlibDecoder<Vec<u8>>>),
    Deflate(Box<DeflateDecoder<Vec<u8>>>),
    /// Messages with a length before each. The end of one must not wait for the next.
    Messages {
        prefix: Vec<u8>,
        left: usize,
    },
}

impl Filter {
    /// Reads the format from a response's headers, and makes them true of what will come out.
    /// There is none for an encoding that we cannot read.
    pub fn new(headers: &mut HeaderMap, bound: &Rc<Bound>, keeps_length: bool) -> Option<Self> {
        let words = |name| {
            let lines =
                headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
            lines.collect::<Vec<_>>().join(",").to_ascii_lowercase()
        };
        let kind = words(header::CONTENT_TYPE);
        let has_messages = ["application/grpc", "application/connect+"]
            .iter()
            .any(|start| kind.starts_with(start) && !kind.contains("-text"));
        if !matches!(&*words(header::TRANSFER_ENCODING), "" | "chunked") {
            return None;
        }
        let format = match &*words(header::CONTENT_ENCODING) {
            "" | "identity" if has_messages => Format::Messages { prefix: Vec::new(), left: 0 },
            // The last two are slips that S3 stores with an object, and mean no encoding.
            "" | "identity" | "none" | "utf-8" | "aws-chunked" => Format::Plain,
            _ if has_messages => return None,
            "gzip" | "x-gzip" => {
                Format::Gzip { decoder: Box::new(MultiGzDecoder::new(Vec::new())), sum: None }
            }
            "deflate" => Format::Undecided,
            _ => return None,
        };
        let is_sized = headers.contains_key(header::CONTENT_LENGTH);
        let length = match format {
            Format::Messages { .. } => Length::Kept,
            Format::Plain if keeps_length && is_sized => Length::Kept,
            _ => Length::Free,
        };
        if length == Length::Free {
            headers.remove(header::CONTENT_LENGTH);
        }
        if matches!(format, Format::Undecided) {
            headers.remove(header::CONTENT_ENCODING);
        }
        Some(Self { format, scrubber: Scrubber::new(bound, length) })
    }

    pub fn holds_some(&self) -> bool {
        self.scrubber.holds_some()
    }

    /// Takes some of `input`, and returns what can be passed on. `is_last` says that no more
    /// input follows.
    pub fn step(&mut self, input: &mut Bytes, is_last: bool) -> io::Result<Bytes> {
        let Some(&first) = input.first() else { return Ok(Bytes::new()) };
        let mut hold = Hold::Line;
        let piece = match &mut self.format {
            Format::Plain => {
                hold = if is_last { Hold::Nothing } else { hold };
                std::mem::take(input)
            }
            Format::Gzip { decoder, .. } => inflate(&mut **decoder, input, |it| it.get_mut())?,
            Format::Zlib(decoder) => inflate(&mut **decoder, input, |it| it.get_mut())?,
            Format::Deflate(decoder) => inflate(&mut **decoder, input, |it| it.get_mut())?,
            Format::Undecided => {
                self.format = match first & 0xf {
                    8 => Format::Zlib(Box::new(ZlibDecoder::new(Vec::new()))),
                    _ => Format::Deflate(Box::new(DeflateDecoder::new(Vec::new()))),
                };
                return Ok(Bytes::new());
            }
            Format::Messages { prefix, left } => {
                let mut taken = 0;
                if *left == 0 {
                    taken = input.len().min(PREFIX_BYTES - prefix.len());
                    prefix.extend(&input[..taken]);
                }
                match prefix.first().map_or(0, |flags| flags & !END_FLAGS) {
                    0 => {}
                    1 => return Err(io::Error::other("a compressed message could hide a secret")),
                    // This may be the rest of a value, in which the last message's length ended.
                    _ => return Err(io::Error::other("a message has unknown flags")),
                }
                if let [_, a, b, c, d] = prefix[..] {
                    *left = u32::from_be_bytes([a, b, c, d]) as usize;
                    prefix.clear();
                }
                let more = (*left).min(input.len() - taken);
                *left -= more;
                hold = if *left == 0 && prefix.is_empty() { Hold::Nothing } else { hold };
                input.split_to(taken + more)
            }
        };
        let piece = self.scrubber.push(piece, hold)?;
        Ok(self.wrap(piece))
    }

    /// Passes on what was held, but for `hold`.
    pub fn release(&mut self, hold: Hold) -> io::Result<Bytes> {
        let piece = self.scrubber.push(Bytes::new(), hold)?;
        Ok(self.wrap(piece))
    }

    /// The last bytes, if the body was complete.
    pub fn finish(&mut self) -> io::Result<Bytes> {
        let rest = self.release(Hold::Nothing)?;
        let Format::Gzip { decoder, sum } = &mut self.format else { return Ok(rest) };
        decoder.try_finish()?;
        let header = if sum.is_none() { &GZIP_HEADER[..] } else { &[] };
        let sum = sum.take().unwrap_or_default();
        let (check, size) = (sum.sum().to_le_bytes(), sum.amount().to_le_bytes());
        Ok([&rest[..], header, &[1, 0, 0, 0xff, 0xff], &check, &size].concat().into())
    }

    fn wrap(&mut self, piece: Bytes) -> Bytes {
        let Format::Gzip { sum, .. } = &mut self.format else { return piece };
        if piece.is_empty() {
            return piece;
        }
        let mut out = Vec::with_capacity(piece.len() + 32);
        if sum.is_none() {
            out.extend(GZIP_HEADER);
        }
        sum.get_or_insert_default().update(&piece);
        for block in piece.chunks(u16::MAX.into()) {
            let length = block.len() as u16;
            out.push(0);
            out.extend([length, !length].map(u16::to_le_bytes).as_flattened());
            out.extend(block);
        }
        out.into()
    }
}

/// One write takes no more input than fills the decoder's own buffer.
fn inflate<D: Write>(
    decoder: &mut D,
    input: &mut Bytes,
    output: impl Fn(&mut D) -> &mut Vec<u8>,
) -> io::Result<Bytes> {
    match decoder.write(input)? {
        0 => return Err(io::Error::other("the compressed body goes on after its end")),
        count => input.advance(count),
    }
    decoder.flush()?;
    Ok(std::mem::take(output(decoder)).into())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use flate2::Compression;
    use flate2::read::{DeflateEncoder, GzDecoder, GzEncoder, ZlibEncoder};

    use super::*;
    use crate::secrets::scrub::tests::bound;

    fn filter(name: &'static str, value: &'static str) -> Option<Filter> {
        let mut headers = HeaderMap::new();
        headers.insert(name, value.try_into().unwrap());
        Filter::new(&mut headers, &bound("made-up", "HANDLE!"), true)
    }

    fn pieces(mut filter: Filter, body: &[u8], step: usize) -> io::Result<Vec<Bytes>> {
        let mut out = Vec::new();
        for mut input in body.chunks(step).map(Bytes::copy_from_slice) {
            while !input.is_empty() {
                out.push(filter.step(&mut input, false)?);
            }
        }
        out.push(filter.finish()?);
        Ok(out)
    }

    fn all(mut from: impl Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        from.read_to_end(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn compressed_bodies_are_scrubbed_in_bounded_pieces() {
        let text = "a made-up b ".repeat(100_000);
        let (bytes, level) = (text.as_bytes(), Compression::fast());
        for (name, body) in [
            ("gzip", all(GzEncoder::new(bytes, level))),
            ("deflate", all(ZlibEncoder::new(bytes, level))),
            ("deflate", all(DeflateEncoder::new(bytes, level))),
        ] {
            for step in [3, body.len()] {
                let out = pieces(filter("content-encoding", name).unwrap(), &body, step).unwrap();
                assert!(out.iter().all(|piece| piece.len() < 128 * 1024));
                let out = out.concat();
                let out = if name == "gzip" { all(GzDecoder::new(&out[..])) } else { out };
                assert!(out == text.replace("made-up", "HANDLE!").as_bytes(), "{name}");
            }
        }
    }

    #[test]
    fn what_cannot_be_read_does_not_pass() {
        assert!(filter("content-encoding", "br").is_none());
        assert!(filter("content-encoding", "gzip, gzip").is_none());
        assert!(filter("transfer-encoding", "gzip, chunked").is_none());
        let cut = &all(GzEncoder::new(&b"text"[..], Compression::fast()))[..16];
        assert!(pieces(filter("content-encoding", "gzip").unwrap(), cut, 5).is_err());
        let compressed = b"\x01\0\0\0\x01x";
        assert!(
            pieces(filter("content-type", "application/grpc").unwrap(), compressed, 2).is_err()
        );
    }

    #[test]
    fn a_value_does_not_pass_across_the_end_of_a_message() {
        let read = |body| pieces(filter("content-type", "application/grpc").unwrap(), body, 1);
        assert!(read(b"\0\0\0\0\x02made-up").is_err());
        assert!(read(b"\0\0\0\0\x02ma\x02\0\0\0\0\x80\0\0\0\0").is_ok());
    }

    #[test]
    fn a_message_is_passed_on_whole_without_waiting_for_the_next() {
        for step in [1, 4, 99] {
            let body = b"\0\0\0\0\x08made-up.\0\0\0\0\0\0\0\0\0\x04made";
            let mut out =
                pieces(filter("content-type", "application/grpc").unwrap(), body, step).unwrap();
            assert!(out.pop().unwrap().is_empty());
            assert_eq!(out.concat(), b"\0\0\0\0\x08HANDLE!.\0\0\0\0\0\0\0\0\0\x04made");
        }
    }
}
