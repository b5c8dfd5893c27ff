//! Ways into the private parsers, for `fuzz/`. None of this is API.

use std::fs::File;
use std::io;
use std::net::TcpStream;

use tungstenite::protocol::Role;

use super::route::Router;
use super::{Files, entry};
use crate::socket;

/// Whether the request on `stream` gets through a door with this secret.
pub fn welcomes(stream: &TcpStream, secret: &str) -> bool {
    entry::check(stream, &entry::Address { port: 1, secret: secret.into() }).is_some()
}

/// Routes messages that come from a client and from Chromium in turn. The client's session is `own`.
pub fn route(files: Files, client: TcpStream, browser: File, messages: &[&str]) -> io::Result<()> {
    let (router, [_, to]) =
        (Router::new(true, browser, files), socket::split(client, Role::Server)?);
    let client = router.enrol("own".into(), to);
    for pair in messages.chunks(2) {
        router.pass_in(&client, pair[0]);
        pair[1..].iter().for_each(|answer| router.pass_out((*answer).into()));
    }
    Ok(())
}

/// A browser's message, with its half characters replaced.
pub fn mended(json: &str) -> String {
    crate::link::without_surrogates(json)
}
