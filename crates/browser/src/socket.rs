//! The two framings that a browser's messages travel in: ended by NUL on pipes, and WebSocket.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};

use bulkhead_plan::sync::lock;
use data_encoding::HEXLOWER;
use rustix::rand::{GetRandomFlags, getrandom};
use tungstenite::protocol::{Role, WebSocketConfig};
use tungstenite::{Message, WebSocket};

/// The largest message in either direction. Playwright sends uploads of up to 50 MB in base64.
pub const MAX_MESSAGE: usize = 128 << 20;

/// The next message on a pipe. A closed one is an `UnexpectedEof`.
pub fn receive(from: &mut impl BufRead) -> io::Result<String> {
    let mut bytes = Vec::new();
    from.take(MAX_MESSAGE as u64).read_until(0, &mut bytes)?;
    match bytes.pop() {
        Some(0) => Ok(String::from_utf8(bytes)
            .unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into())),
        _ if bytes.len() + 1 == MAX_MESSAGE => Err(ErrorKind::FileTooLarge.into()),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

pub fn send(to: &mut impl Write, mut message: String) -> io::Result<()> {
    message.push('\0');
    to.write_all(message.as_bytes()).and_then(|()| to.flush())
}

/// One direction of a WebSocket whose handshake is done.
pub struct Half(WebSocket<Shared>);

/// Both halves write, since the reading one answers pings. Each write is of whole frames, and
/// takes its turn.
#[derive(Clone)]
struct Shared(Arc<(TcpStream, Mutex<()>)>);

/// A half to read from and one to write to, for two threads.
pub fn split(stream: TcpStream, role: Role) -> io::Result<[Half; 2]> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(None)?;
    let limit = Some(MAX_MESSAGE);
    let config = WebSocketConfig::default().max_message_size(limit).max_frame_size(limit);
    let shared = Shared(Arc::new((stream, Mutex::new(()))));
    Ok([shared.clone(), shared].map(|it| Half(WebSocket::from_raw_socket(it, role, Some(config)))))
}

impl Half {
    /// The next text, or `None` at the end.
    pub fn receive(&mut self) -> Option<String> {
        loop {
            if let Message::Text(text) = self.0.read().ok()? {
                return Some(text.as_str().into());
            }
        }
    }

    /// A failure closes both halves.
    pub fn send(&mut self, text: String) {
        if self.0.send(Message::text(text)).is_err() {
            self.close();
        }
    }

    pub fn close(&self) {
        _ = self.0.get_ref().0.0.shutdown(Shutdown::Both);
    }
}

impl Read for Shared {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0.0).read(buffer)
    }
}

impl Write for Shared {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _turn = lock(&self.0.1);
        (&self.0.0).write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn random_hex<const BYTES: usize>() -> io::Result<String> {
    let mut bytes = [0; BYTES];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(HEXLOWER.encode(&bytes))
}
