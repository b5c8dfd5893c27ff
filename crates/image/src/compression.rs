//! Tells a stream's compression by its first bytes, since media types are often wrong.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub(crate) const BUFFER_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Reads the first bytes of `source`, and returns them.
    pub fn sniff(source: impl Read) -> io::Result<(Self, Vec<u8>)> {
        let mut head = Vec::new();
        source.take(6).read_to_end(&mut head)?;
        let kind = match head[..] {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0] | [b'B', b'Z', b'h', _, b'1', b'A'] => {
                return Err(io::Error::other("it is xz or bzip2, and only gzip and zstd are read"));
            }
            _ => Self::None,
        };
        Ok((kind, head))
    }
}

/// What `source` holds, whether it is gzip, zstd or plain.
pub(crate) fn decompress<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (kind, head) = Compression::sniff(&mut source)?;
    let source = BufReader::with_capacity(BUFFER_BYTES, io::Cursor::new(head).chain(source));
    Ok(match kind {
        Compression::None => Box::new(source),
        Compression::Gzip => Box::new(MultiGzDecoder::new(source)),
        Compression::Zstd => Box::new(Zstd { source, frame: FrameDecoder::new() }),
    })
}

/// A layer may be many frames, with others between them that are to be skipped.
struct Zstd<R> {
    source: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        use {FrameDecoderError::ReadFrameHeaderError as Header, ReadFrameHeaderError::SkipFrame};
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.source, block).map_err(io::Error::other)?;
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                match self.frame.reset(&mut self.source) {
                    Err(Header(SkipFrame { length, .. })) => {
                        io::copy(&mut (&mut self.source).take(length.into()), &mut io::sink())?;
                    }
                    begun => begun.map_err(io::Error::other)?,
                }
            }
        }
        self.frame.read(buffer)
    }
}
