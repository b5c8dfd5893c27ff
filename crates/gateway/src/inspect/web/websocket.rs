//! Carries a WebSocket (RFC 6455), and scrubs the server's messages.

use std::io;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::inspect::Session;
use crate::limits;
use crate::link::{Link, send};
use crate::secrets::scrub::{Hold, Length, Scrubber};

const FINAL: u8 = 0x80;
const EXTENSIONS: u8 = 0x70;
const CONTROL: u8 = 0x08;
const MASKED: u8 = 0x80;
const CONTROL_BYTES: u64 = 125;

pub async fn relay(session: &Session, inside: Link, outside: Link) -> io::Result<()> {
    if !session.bound.may_echo() {
        return inside.relay(outside).await;
    }
    let (mut from_client, mut to_client) = tokio::io::split(inside);
    let (mut from_server, mut to_server) = tokio::io::split(outside);
    let up = async {
        tokio::io::copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await?;
        std::future::pending().await
    };
    let both = async {
        tokio::select! {
            biased;
            outcome = pass_frames(session, &mut from_server, &mut to_client) => outcome,
            outcome = up => outcome,
        }
    };
    session.in_use.guard(&session.connection, both).await
}

/// A large frame is passed on as several, which the protocol allows.
async fn pass_frames(
    session: &Session,
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut messages = Scrubber::new(&session.bound, Length::Free);
    let mut controls = Scrubber::new(&session.bound, Length::Kept);
    let mut first = [0];
    while from.read(&mut first).await? == 1 {
        let (first, second) = (first[0], from.read_u8().await?);
        let mut left = match second & !MASKED {
            126 => from.read_u16().await?.into(),
            127 => from.read_u64().await?,
            short => short.into(),
        };
        let is_control = first & CONTROL != 0;
        if first & EXTENSIONS != 0 || second & MASKED != 0 || (is_control && left > CONTROL_BYTES) {
            return Err(io::Error::other("a WebSocket frame that could hide a secret"));
        }
        let mut opcode = first & !FINAL;
        loop {
            let mut piece = vec![0; left.min(limits::LINK_BYTES as u64) as usize];
            left -= from.read_exact(&mut piece).await? as u64;
            let end = if left == 0 { first & FINAL } else { 0 };
            let hold = if end == FINAL || is_control { Hold::Nothing } else { Hold::Line };
            let scrubber = if is_control { &mut controls } else { &mut messages };
            send(to, &frame(end | opcode, &scrubber.push(piece.into(), hold)?)).await?;
            opcode = 0;
            if left == 0 {
                break;
            }
        }
    }
    to.shutdown().await
}

fn frame(first: u8, payload: &Bytes) -> Vec<u8> {
    let length = payload.len();
    match length {
        0..=125 => [&[first, length as u8][..], payload].concat(),
        126..=0xffff => [&[first, 126][..], &(length as u16).to_be_bytes(), payload].concat(),
        _ => [&[first, 127][..], &(length as u64).to_be_bytes(), payload].concat(),
    }
}
