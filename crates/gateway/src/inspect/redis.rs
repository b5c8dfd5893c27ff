//! Swaps the handle in Redis's `AUTH` and `HELLO`.
//!
//! Commands are followed strictly. Were the server to cut them differently, what we took for a
//! login could be part of a stored value.

use std::io;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Session;
use crate::connection::refused;
use crate::limits;
use crate::link::{Link, send};
use crate::secrets::scrub::{Hold, Length, Scrubber};

/// A client's commands are arrays.
pub const FIRST_BYTE: u8 = b'*';
/// The longest line with a count in it.
const COUNT_BYTES: usize = 14;

pub async fn serve(session: &Session, client: Link, server: Link) -> io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let up = async {
        match pass_commands(session, &mut from_client, &mut to_server).await {
            Ok(None) => std::future::pending().await,
            ended => ended,
        }
    };
    let both = async {
        let refusal = tokio::select! {
            refusal = up => refusal?,
            ended = pass_replies(session, &mut from_server, &mut to_client) => ended.map(|()| None)?,
        };
        if let Some(text) = &refusal {
            send(&mut to_client, format!("-ERR {text}\r\n").as_bytes()).await?;
        }
        to_client.shutdown().await?;
        refusal.map_or(Ok(()), |_| Err(refused()))
    };
    session.in_use.guard(&session.connection, both).await
}

/// Passes commands on up to their end, or returns why a login was refused.
async fn pass_commands(
    session: &Session,
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<Option<String>> {
    let (mut commands, mut pending) = (Commands::default(), BytesMut::new());
    loop {
        let (checked, password) = commands.advance(&pending)?;
        send(to, &pending.split_to(checked)).await?;
        if let Some((header, length)) = password {
            let argument = pending.split_to(header + length + 2);
            match session.log_in(&argument[header..][..length], "redis login").await {
                Ok(Some(value)) => {
                    let value = value.expose();
                    send(to, format!("${}\r\n{value}\r\n", value.len()).as_bytes()).await?;
                }
                Ok(None) => send(to, &argument).await?,
                Err(refusal) => return Ok(Some(refusal)),
            }
            continue;
        }
        pending.reserve(limits::BUFFER_BYTES);
        if from.read_buf(&mut pending).await? == 0 {
            return to.shutdown().await.map(|()| None);
        }
    }
}

async fn pass_replies(
    session: &Session,
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut scrubber = Scrubber::new(&session.bound, Length::Kept);
    loop {
        let mut piece = BytesMut::with_capacity(limits::BUFFER_BYTES);
        if from.read_buf(&mut piece).await? == 0 {
            return Ok(());
        }
        // Every reply ends with a line break, so none is left waiting.
        send(to, &scrubber.push(piece.freeze(), Hold::Line)?).await?;
    }
}

/// Where the stream of commands stands.
#[derive(Default)]
struct Commands {
    /// The current command's arguments, and how many of them have begun.
    count: usize,
    begun: usize,
    /// Which of them is a password.
    password: Option<usize>,
    is_hello: bool,
    /// What is left of a long argument, with its line break.
    unseen: usize,
}

impl Commands {
    /// Reads on, and returns how many bytes can be passed on. If a password comes next, it is
    /// complete, and the lengths of its header and of itself are given.
    fn advance(&mut self, bytes: &[u8]) -> io::Result<(usize, Option<(usize, usize)>)> {
        let mut rest = bytes;
        loop {
            let skipped = self.unseen.min(rest.len());
            self.unseen -= skipped;
            rest.advance(skipped);
            let checked = bytes.len() - rest.len();
            if self.begun == self.count && rest.first().is_some_and(|first| *first != FIRST_BYTE) {
                // An inline command is one line.
                match rest.iter().position(|byte| *byte == b'\n') {
                    Some(end) => self.unseen = end + 1,
                    None if rest.len() < limits::HEAD_BYTES => return Ok((checked, None)),
                    None => return Err(malformed()),
                }
                continue;
            }
            let mark = if self.begun == self.count { FIRST_BYTE } else { b'$' };
            let Some((header, number)) = count(rest, mark)? else { return Ok((checked, None)) };
            if mark == FIRST_BYTE {
                *self = Self { count: number, unseen: header, ..Self::default() };
                continue;
            }
            let index = self.begun;
            if index <= 4 && number <= limits::BUFFER_BYTES + 128 {
                let Some(argument) = rest.get(header..header + number + 2) else {
                    return Ok((checked, None));
                };
                if self.password == Some(index) {
                    self.begun += 1;
                    return Ok((checked, Some((header, number))));
                }
                self.note(index, &argument[..number]);
            }
            self.begun += 1;
            self.unseen = header + number + 2;
        }
    }

    /// `AUTH [user] password`, or `HELLO version AUTH user password`.
    fn note(&mut self, index: usize, argument: &[u8]) {
        let is = |word: &[u8]| argument.eq_ignore_ascii_case(word);
        match index {
            0 if is(b"auth") && self.count <= 3 => self.password = Some(self.count - 1),
            0 => self.is_hello = is(b"hello"),
            2 if self.is_hello && is(b"auth") => self.password = Some(4),
            _ => {}
        }
    }
}

/// Reads a line such as `$12`, and returns its length and its number.
fn count(bytes: &[u8], mark: u8) -> io::Result<Option<(usize, usize)>> {
    let Some(end) = bytes.iter().take(COUNT_BYTES).position(|byte| *byte == b'\n') else {
        return if bytes.len() < COUNT_BYTES { Ok(None) } else { Err(malformed()) };
    };
    let digits = bytes[..end].strip_prefix(&[mark]).and_then(|line| line.strip_suffix(b"\r"));
    let digits = digits.filter(|it| matches!(it, [b'0'] | [b'1'..=b'9', ..]));
    let number = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse::<u32>().ok());
    Ok(Some((end + 1, number.ok_or_else(malformed)? as usize)))
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "not a Redis command")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(words: &[&str]) -> String {
        let arguments = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len()));
        format!("*{}\r\n{}", words.len(), arguments.collect::<String>())
    }

    /// The passwords in a stream that arrives `step` bytes at a time.
    fn passwords(stream: &str, step: usize) -> io::Result<String> {
        let (mut commands, mut pending, mut found) = (Commands::default(), Vec::new(), Vec::new());
        for piece in stream.as_bytes().chunks(step) {
            pending.extend(piece);
            loop {
                let (checked, password) = commands.advance(&pending)?;
                pending.drain(..checked);
                let Some((header, length)) = password else { break };
                found.extend(pending.drain(..header + length + 2).skip(header).take(length));
            }
        }
        assert!(pending.is_empty());
        Ok(String::from_utf8(found).unwrap())
    }

    #[test]
    fn only_a_logins_password_is_one() {
        let disguised = command(&["AUTH", "x"]);
        let stream = [
            command(&["auth", "a"]),
            command(&["SET", "AUTH", &disguised]),
            command(&["SET", "k", &disguised.repeat(2000)]),
            "PING *2\r\n\r\n".into(),
            command(&["AUTH", "x", "b"]),
            command(&["AUTH"]),
            command(&[]),
            command(&["HELLO", "3", "SETNAME", "x", "x"]),
            command(&["HELLO", "3", "AUTH", "x", "c", "SETNAME", "x"]),
        ];
        for step in [1, 7, 100_000] {
            assert_eq!(passwords(&stream.concat(), step).unwrap(), "abc");
        }
    }

    #[test]
    fn a_count_that_the_server_might_read_otherwise_ends_the_connection() {
        for stream in
            ["*-1\r\n", "*01\r\n", "*+1\r\n", "*1\n", "*1\r\n:1\r\n", "*1\r\n$99999999999\r\n"]
        {
            assert!(passwords(stream, 3).is_err(), "{stream:?}");
        }
    }
}
