//! Inspected connections. An input's parts are what the client and the server say, in turn.

use std::sync::{Arc, LazyLock};

use bulkhead_gateway::Caller;
use bulkhead_gateway::fuzzing::{Protocol, inspect};
use bulkhead_plan::Network;
use bulkhead_plan::login::Login;
use bulkhead_plan::request::{Action, RequestRule};
use bulkhead_plan::secret::{Secret, Source};
use bulkhead_vault::{Cookie, Lease, Vault};
use data_encoding::BASE64;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::task::{LocalSet, yield_now};

use crate::files::scratch;
use crate::gateway::HOST;
use crate::{find, holds, parts, replace, split};

const VALUE: &str = "made-up-secret-value";
const COOKIE: &str = "made-up-cookie-value";
/// These stand for what is random, at the same length.
const HANDLE: &str = "HANDLEHANDLEHANDLE00";
const NONCE: &str = "NONCENONCENONCENONCE0000";

/// What the client and the server have sent and heard, in that order.
#[derive(Default)]
struct Talk {
    sent: [Vec<u8>; 2],
    heard: [Vec<u8>; 2],
}

impl Talk {
    /// Whether the gateway itself has put `secret` in what the server heard.
    fn added(&self, secret: &str) -> bool {
        holds(&self.heard[1], secret) && !holds(&self.sent[0], secret)
    }

    #[track_caller]
    fn assert_unknown(&self, secret: &str, heard: &[u8]) {
        let is_known = holds(&self.sent[0], secret);
        assert!(is_known || !holds(heard, secret), "the client heard {}", heard.escape_ascii());
    }
}

static LEASE: LazyLock<Arc<Lease>> = LazyLock::new(|| {
    let mut secret = Secret::new("KEY");
    (secret.source, secret.query) = (Source::Env("KEY".into()), vec!["key".into()]);
    secret.hosts.push("a.test".parse().unwrap());
    Lease::open(&secret, None, &|_| Some(VALUE.into())).unwrap().into()
});

/// The host has a secret and a request rule.
fn talk(protocol: Protocol, input: &[u8]) -> Talk {
    let (mut network, mut caller) = (Network::default(), Caller::new(&|_| None));
    (network.secrets, caller.leases) = (vec![LEASE.secret().clone()], vec![LEASE.clone()]);
    let mut rule = RequestRule::new("a.test".parse().unwrap());
    (rule.action, rule.paths) = (Action::Deny, vec!["/admin/**".into()]);
    network.rules.push(rule);

    // A vault is slow to make, so there is a login only where cookies are spoken of.
    let folder = holds(input, "ookie").then(scratch);
    if let Some(folder) = &folder {
        let vault = caller.vault.insert(Vault::at(folder.path().join("vault")));
        vault.set_login("site", &[Cookie::new("session", COOKIE, "a.test")]).unwrap();
        let mut login = Login::new("site");
        (login.hosts, login.save) = (LEASE.secret().hosts.clone(), false);
        login.readable.push("csrf".into());
        network.logins.push(login);
    }

    let ((client, inside), (server, outside)) = (duplex(1 << 20), duplex(1 << 20));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let served = async {
        _ = inspect(protocol, &network, caller, &HOST, [inside, outside]).await;
        std::future::pending().await
    };
    LocalSet::new().block_on(&runtime, async {
        tokio::select! {
            biased;
            never = served => never,
            talk = take_turns(input, [client, server]) => talk,
        }
    })
}

async fn take_turns(input: &[u8], mut ends: [DuplexStream; 2]) -> Talk {
    let basic = |password: &str| BASE64.encode(format!("u:{password}").as_bytes());
    let input = replace(input, HANDLE, LEASE.handle());
    let input = replace(&input, basic(HANDLE), basic(LEASE.handle()));
    let mut talk = Talk::default();
    for (turn, part) in parts(&input).into_iter().enumerate() {
        let nonce = find(&talk.heard[1], ",r=").and_then(|at| talk.heard[1].get(at + 3..at + 27));
        let part = nonce.map_or(part.into(), |nonce| replace(part, NONCE, nonce));
        _ = ends[turn % 2].write_all(&part).await;
        talk.sent[turn % 2].extend(part);
        listen(&mut ends, &mut talk).await;
    }
    for side in [1, 0] {
        _ = ends[side].shutdown().await;
        listen(&mut ends, &mut talk).await;
    }
    talk
}

/// Lets the gateway's tasks run until they wait for us. No timer is waited for.
async fn listen(ends: &mut [DuplexStream; 2], talk: &mut Talk) {
    let mut quiet = 0;
    while quiet < 4 {
        yield_now().await;
        quiet += 1;
        for (end, heard) in ends.iter_mut().zip(&mut talk.heard) {
            tokio::select! {
                biased;
                count = end.read_buf(heard) => quiet = if count.unwrap() > 0 { 0 } else { quiet },
                () = async {} => {}
            }
        }
    }
}

/// The client hears no value, however it is echoed.
fn web(protocol: Protocol, input: &[u8]) -> Talk {
    let talk = talk(protocol, input);
    talk.assert_unknown(VALUE, &talk.heard[0]);
    if talk.added(COOKIE) {
        talk.assert_unknown(COOKIE, &talk.heard[0]);
    }
    talk
}

/// With WebSocket, cookies, compressed bodies and AWS signatures. A value goes only where
/// credentials do.
pub fn http1(input: &[u8]) -> Option<()> {
    let talk = web(Protocol::Http1, input);
    assert!(!talk.heard[1].starts_with(b"GET /admin/"));
    for line in split(&talk.heard[1], b"\r\n") {
        let lower = line.to_ascii_lowercase();
        if let Some(at) = find(line, VALUE).filter(|_| talk.added(VALUE)) {
            let is_credential = ["authorization", "key", "token", "x-amz-"];
            assert!(is_credential.iter().any(|word| holds(&lower[..at], word)));
        }
        assert!(!(talk.added(COOKIE) && holds(line, COOKIE)) || lower.starts_with(b"cookie: "));
    }
    (!talk.heard[1].is_empty() && talk.heard[0].starts_with(b"HTTP/1.")).then_some(())
}

/// Headers are compressed, so only the bodies that the client hears are checked.
pub fn http2(input: &[u8]) -> Option<()> {
    holds(&web(Protocol::Http2, input).heard[0], LEASE.handle()).then_some(())
}

/// The value goes out only for a client that gave the handle, and no error shows it.
pub fn postgres(input: &[u8]) -> Option<()> {
    let talk = talk(Protocol::Postgres, input);
    assert!(!talk.added(VALUE) || holds(&talk.sent[0], LEASE.handle()));
    // A request for GSS, and then one for TLS, each get an answer of one byte.
    let answers = [48, 47].into_iter().fold(0, |count, kind| {
        let request = talk.sent[0].get(count * 8..count * 8 + 8);
        count + usize::from(request == Some(&[0, 0, 0, 8, 4, 210, 22, kind]))
    });
    let mut rest = talk.heard[0].get(answers..).unwrap_or_default();
    while let Some((&[tag, a, b, c, d], after)) = rest.split_first_chunk() {
        let length = (u32::from_be_bytes([a, b, c, d]) as usize).saturating_sub(4);
        let body;
        (body, rest) = after.split_at(length.min(after.len()));
        // With the server's first `R`, the gateway steps aside. Its own asks for the password.
        if tag == b'R' && body != [0, 0, 0, 3] {
            break;
        }
        talk.assert_unknown(VALUE, body);
    }
    holds(&talk.heard[1], b"p\0\0\0").then_some(())
}

/// The value is in no command but a login, as the server cuts them, and in no reply.
pub fn redis(input: &[u8]) -> Option<()> {
    let talk = talk(Protocol::Redis, input);
    talk.assert_unknown(VALUE, &talk.heard[0]);
    talk.added(VALUE).then_some(())?;
    let mut rest = &talk.heard[1][..];
    while holds(rest, VALUE) {
        let (before, name) = (rest, command(&mut rest).to_ascii_lowercase());
        let is_login = name == b"auth" || name == b"hello";
        assert!(is_login || !holds(&before[..before.len() - rest.len()], VALUE));
    }
    Some(())
}

/// A second reading of one command, which may be cut short. Returns its name, unless it is inline.
fn command<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let take = |rest: &mut &'a [u8], count: usize| rest.split_off(..count.min(rest.len())).unwrap();
    let line = |rest: &mut &'a [u8]| take(rest, find(rest, "\n").map_or(usize::MAX, |at| at + 1));
    let number = |line: &[u8]| str::from_utf8(line.get(1..)?).ok()?.trim().parse::<usize>().ok();
    let (first, mut name) = (line(rest), None);
    for _ in 0..number(first).filter(|_| first[0] == b'*').unwrap_or(0) {
        let Some(length) = number(line(rest)) else { break };
        name = name.or(Some(take(rest, length)));
        take(rest, 2);
    }
    name.unwrap_or_default()
}
