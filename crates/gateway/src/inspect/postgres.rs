//! Logs in to PostgreSQL for a client that has only the handle, and then steps aside.
//!
//! The client is asked for its password in the clear, whatever the server asks of us.

use std::io;

use bytes::BytesMut;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use zeroize::Zeroizing;

use super::Session;
use crate::connection::refused;
use crate::limits;
use crate::link::{Link, send};
use crate::secrets::scrub::Length;

/// A client starts with a length, which is far below 16 MiB.
pub const FIRST_BYTE: u8 = 0;
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
const GSS_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 48];

const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// Passes on the client's request for TLS, if it makes one, and the server's answer.
pub async fn negotiate(client: &mut Link, server: &mut Link) -> io::Result<()> {
    if client.peek(8).await? == GSS_REQUEST {
        client.next(8).await?;
        send(client, b"N").await?;
    }
    if client.peek(8).await? == SSL_REQUEST {
        send(server, &client.next(8).await?).await?;
        send(client, &server.next(1).await?).await?;
    }
    Ok(())
}

pub async fn serve(session: &Session, mut client: Link, mut server: Link) -> io::Result<()> {
    let login = log_in(session, &mut client, &mut server);
    match timeout(limits::LOGIN, login).await? {
        Ok(true) => session.in_use.guard(&session.connection, client.relay(server)).await,
        Ok(false) => client.shutdown().await,
        Err(Failure::Io(error)) => Err(error),
        Err(Failure::Told(text)) => {
            let fields = format!("SFATAL\0VFATAL\0C28000\0M{text}\0\0");
            send(&mut client, &message(b'E', &[fields.as_bytes()])).await?;
            client.shutdown().await?;
            Err(refused())
        }
    }
}

enum Failure {
    Io(io::Error),
    /// For the client to show.
    Told(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Returns whether the session goes on.
async fn log_in(session: &Session, client: &mut Link, server: &mut Link) -> Result<bool, Failure> {
    let startup = counted(client).await?;
    send(server, &startup).await?;
    let mut fields = startup.get(8..).unwrap_or_default().split(|byte| *byte == 0);
    let mut pairs = std::iter::from_fn(|| fields.next().zip(fields.next()));
    let user = pairs.find(|(name, _)| *name == b"user").unwrap_or_default().1;
    let mut scram = None::<ScramSha256>;
    let mut asked = false;
    // A request to cancel a query gets no answer.
    while !server.pending.is_empty() || server.fill().await? {
        let tag = server.next(1).await?[0];
        let whole = counted(server).await?;
        let body = &whole[4..];
        let (code, data) = match body.split_first_chunk().filter(|_| tag == b'R') {
            Some((code, data)) => (Some(u32::from_be_bytes(*code)), data),
            None => (None, body),
        };
        match (code, &mut scram) {
            (Some(code @ (CLEARTEXT | MD5 | SASL)), None) if !asked => {
                asked = true;
                let password = password(session, client).await?;
                let (answer, started) = answer(code, data, user, &password)?;
                send(server, &answer).await?;
                scram = started;
            }
            (Some(SASL_CONTINUE), Some(scram)) => {
                scram.update(data)?;
                send(server, &message(b'p', &[scram.message()])).await?;
            }
            (Some(SASL_FINAL), Some(started)) => {
                started.finish(data)?;
                scram = None;
            }
            // A server that breaks off SCRAM has not shown that it knows the password.
            (Some(code), started) if started.is_some() || (asked && code != OK) => {
                return Err(Failure::Told("Bulkhead could not follow the server's login".into()));
            }
            // Success, or a method without a password that the client must see to itself.
            (Some(_), _) => {
                send(client, &message(tag, &[body])).await?;
                return Ok(true);
            }
            (None, _) => {
                let scrubbed = session.bound.needles()?.replace(body, Length::Free);
                send(client, &message(tag, &[scrubbed.as_deref().unwrap_or(body)])).await?;
            }
        }
    }
    Ok(false)
}

/// The secret's value if the client gives its handle, and otherwise what the client gives.
async fn password(session: &Session, client: &mut Link) -> Result<Zeroizing<Vec<u8>>, Failure> {
    send(client, &message(b'R', &[&CLEARTEXT.to_be_bytes()])).await?;
    let (tag, reply) = (client.next(1).await?, counted(client).await?);
    let given = reply[4..].strip_suffix(b"\0").filter(|_| tag[0] == b'p');
    let given = given.ok_or(io::Error::from(io::ErrorKind::InvalidData))?;
    let value = session.log_in(given, "postgresql login").await.map_err(Failure::Told)?;
    Ok(Zeroizing::new(value.as_ref().map_or(given, |value| value.expose().as_bytes()).to_vec()))
}

/// Our first message for the method that the server chose.
fn answer(
    code: u32,
    data: &[u8],
    user: &[u8],
    password: &[u8],
) -> Result<(Zeroizing<Vec<u8>>, Option<ScramSha256>), Failure> {
    let offers_scram = || data.split(|byte| *byte == 0).any(|it| it == SCRAM_SHA_256.as_bytes());
    let reply = |parts: &[&[u8]]| Zeroizing::new(message(b'p', parts));
    match (code, data.try_into()) {
        (CLEARTEXT, _) => Ok((reply(&[password, b"\0"]), None)),
        (MD5, Ok(salt)) => Ok((reply(&[md5_hash(user, password, salt).as_bytes(), b"\0"]), None)),
        (SASL, _) if offers_scram() => {
            let scram = ScramSha256::new(password, ChannelBinding::unsupported());
            let length = (scram.message().len() as u32).to_be_bytes();
            Ok((reply(&[SCRAM_SHA_256.as_bytes(), b"\0", &length, scram.message()]), Some(scram)))
        }
        _ => Err(Failure::Told("Bulkhead knows only SCRAM, MD5 and password logins".into())),
    }
}

/// Reads a length, which counts itself, and what it covers.
async fn counted(link: &mut Link) -> io::Result<BytesMut> {
    let length = link.peek(4).await?.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    if !(4..=limits::HEAD_BYTES).contains(&length) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    link.next(length).await
}

fn message(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let length = 4 + parts.iter().map(|part| part.len() as u32).sum::<u32>();
    [&[&[tag][..], &length.to_be_bytes()], parts].concat().concat()
}
