//! Encrypts an object with the fleet's key, and binds it to its name.
//!
//! An object is the line `bulkhead-sealed 1`, 32 random bytes, and then chunks of AES-256-GCM. Its
//! key is an HMAC of those bytes and its name. Each chunk's nonce is its number. All chunks are full
//! but the last, so none can be moved or left out unnoticed.

use std::io::{self, ErrorKind, Read, Write};

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, Nonce, UnboundKey};
use ring::{hmac, rand};

const TITLE: &[u8] = b"bulkhead-sealed ";
const VERSION: &[u8] = b"1\n";
const SALT: usize = 32;
const CHUNK: usize = 64 << 10;

/// The key to a fleet's objects.
#[derive(Clone, Debug)]
pub struct Seal(hmac::Key);

struct Cipher {
    key: LessSafeKey,
    chunks: u64,
}

impl Cipher {
    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = [0; 12];
        nonce[4..].copy_from_slice(&self.chunks.to_be_bytes());
        self.chunks += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

impl Seal {
    /// `secret` must be random, and used for nothing else.
    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    fn cipher(&self, salt: &[u8], name: &str) -> io::Result<Cipher> {
        let key = hmac::sign(&self.0, &[salt, name.as_bytes()].concat());
        let key =
            UnboundKey::new(&AES_256_GCM, key.as_ref()).map_err(|_| ErrorKind::Unsupported)?;
        Ok(Cipher { key: LessSafeKey::new(key), chunks: 0 })
    }

    /// Begins to write the object `name` to `out`.
    pub fn writer<W: Write>(&self, name: &str, mut out: W) -> io::Result<Sealed<W>> {
        let salt = rand::generate::<[u8; SALT]>(&rand::SystemRandom::new());
        let salt = salt.map_err(|_| ErrorKind::Unsupported)?.expose();
        out.write_all(&[TITLE, VERSION, &salt].concat())?;
        Ok(Sealed { out, cipher: self.cipher(&salt, name)?, chunk: Vec::new() })
    }

    /// Begins to read the object `name`. It gives only bytes that have been checked.
    pub fn reader<R: Read>(&self, name: &str, mut from: R) -> io::Result<Opened<R>> {
        let mut head = Vec::new();
        (&mut from).take((TITLE.len() + VERSION.len() + SALT) as u64).read_to_end(&mut head)?;
        let rest = head.strip_prefix(TITLE).filter(|it| it.len() == VERSION.len() + SALT);
        let newer = "it has a format that this Bulkhead does not know; upgrade Bulkhead";
        let salt = rest.ok_or_else(damaged)?.strip_prefix(VERSION);
        let salt = salt.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, newer))?;
        let cipher = self.cipher(salt, name)?;
        Ok(Opened { from, cipher, chunk: Default::default(), has_ended: false })
    }
}

fn damaged() -> io::Error {
    let text = "it is damaged, or was not written under this name with this fleet's key";
    io::Error::new(ErrorKind::InvalidData, text)
}

/// An object that is being encrypted.
pub struct Sealed<W> {
    out: W,
    cipher: Cipher,
    chunk: Vec<u8>,
}

impl<W: Write> Sealed<W> {
    fn write_chunk(&mut self) -> io::Result<()> {
        let (nonce, mut chunk) = (self.cipher.next_nonce(), std::mem::take(&mut self.chunk));
        let sealed = self.cipher.key.seal_in_place_append_tag(nonce, Aad::empty(), &mut chunk);
        sealed.map_err(|_| ErrorKind::Unsupported)?;
        self.out.write_all(&chunk)
    }

    /// Writes its end, without which it cannot be read.
    pub fn finish(mut self) -> io::Result<W> {
        self.write_chunk().map(|()| self.out)
    }
}

impl<W: Write> Write for Sealed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(CHUNK - self.chunk.len());
        self.chunk.extend_from_slice(&bytes[..count]);
        if self.chunk.len() == CHUNK {
            self.write_chunk()?;
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An object that is being decrypted.
pub struct Opened<R> {
    from: R,
    cipher: Cipher,
    chunk: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl<R: Read> Read for Opened<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 && !self.has_ended {
            let mut chunk = Vec::with_capacity(CHUNK + MAX_TAG_LEN);
            (&mut self.from).take((CHUNK + MAX_TAG_LEN) as u64).read_to_end(&mut chunk)?;
            let nonce = self.cipher.next_nonce();
            let opened = self.cipher.key.open_in_place(nonce, Aad::empty(), &mut chunk);
            // A reader that goes on after an error must not get the chunk after this one.
            let length =
                opened.inspect_err(|_| self.cipher.chunks -= 1).map_err(|_| damaged())?.len();
            chunk.truncate(length);
            (self.chunk, self.has_ended) = (io::Cursor::new(chunk), length < CHUNK);
        }
        self.chunk.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed(plain: &[u8]) -> Vec<u8> {
        let mut writer = Seal::new(b"key").writer("name", Vec::new()).unwrap();
        writer.write_all(plain).unwrap();
        writer.finish().unwrap()
    }

    fn opened(key: &[u8], name: &str, object: &[u8]) -> Result<Vec<u8>, String> {
        let mut plain = Vec::new();
        let read =
            Seal::new(key).reader(name, object).and_then(|mut it| it.read_to_end(&mut plain));
        read.map(|_| plain).map_err(|it| it.to_string())
    }

    #[test]
    fn what_was_written_is_read() {
        for length in [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK] {
            let plain: Vec<_> = (0..length).map(|it| (it % 251) as u8).collect();
            assert_eq!(opened(b"key", "name", &sealed(&plain)).unwrap(), plain);
        }
    }

    #[test]
    fn any_other_object_is_refused() {
        let whole = sealed(&[7; 2 * CHUNK]);
        assert!(!whole.windows(16).any(|it| it == [7; 16]));
        let (head, chunks) = whole.split_at(TITLE.len() + VERSION.len() + SALT);
        let [first, second, last] = Vec::from_iter(chunks.chunks(CHUNK + MAX_TAG_LEN))[..] else {
            panic!("it has not three chunks")
        };
        let mut edited = whole.clone();
        edited[1000] ^= 1;
        for other in [
            edited,
            Vec::new(),
            head.into(),
            [head, first, second].concat(),
            [head, first, last].concat(),
            [head, second, first, last].concat(),
            [&whole[..], b"x"].concat(),
        ] {
            assert!(opened(b"key", "name", &other).unwrap_err().contains("damaged"));
        }
        assert!(opened(b"other", "name", &whole).is_err());
        assert!(opened(b"key", "other", &whole).is_err());

        let mut newer = whole;
        newer[TITLE.len()] = b'2';
        assert!(opened(b"key", "name", &newer).unwrap_err().contains("upgrade"));
    }
}
