//! How Firefox is started, and its protocol carried. It has no pipe, only a port inside.

use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::{fs, io, thread};

use bulkhead_plan::browser::DOWNLOADS;
use serde::Deserialize;
use tungstenite::protocol::Role;

use super::Profile;
use crate::Identity;
use crate::socket::{self, Half};

const PREFERENCES: &str = include_str!("firefox.js");
const PLAIN_LOCALE: &str = "/usr/lib/locale/C.utf8";

pub(super) fn command(
    program: &Path,
    profile: &Profile,
    identity: &Identity,
) -> io::Result<Command> {
    let texts =
        [("intl.accept_languages", &*identity.languages()), ("browser.download.dir", DOWNLOADS)];
    let texts = texts.map(|(name, value)| format!("user_pref({name:?}, {value:?});\n"));
    profile.write("data/user.js", texts.concat() + PREFERENCES)?;
    // Firefox goes by the locale's name alone, but only if libc has one of that name.
    let (locales, name) =
        (profile.path.join("locales"), format!("{}.UTF-8", identity.locale.replace('-', "_")));
    fs::create_dir(&locales)?;
    symlink(PLAIN_LOCALE, locales.join(&name))?;

    let [width, height] = [identity.width, identity.height].map(|it| it.to_string());
    let mut command = Command::new(program);
    command.args(["--headless", "--no-remote", "--remote-debugging-port", "0"]);
    command.args(["--width", &width, "--height", &height, "--profile"]);
    command.arg(profile.path.join("data")).arg("about:blank");
    command.env("MOZ_HEADLESS_WIDTH", width).env("MOZ_HEADLESS_HEIGHT", height);
    command.env("LOCPATH", locales).env("LANG", name).env("MOZ_CRASHREPORTER_DISABLE", "1");
    // A release build otherwise ignores `services.settings.server`.
    command.env("MOZ_REMOTE_SETTINGS_DEVTOOLS", "1");
    command.stdin(Stdio::null()).stdout(Stdio::null());
    Ok(command)
}

/// Where Firefox listens, if this is the line that says so.
pub fn address_in(line: &str) -> Option<SocketAddr> {
    line.strip_prefix("WebDriver BiDi listening on ws://")?.trim().parse().ok()
}

#[derive(Default, Deserialize)]
struct Head {
    id: Option<u64>,
    method: Option<String>,
}

/// One session's socket. Firefox closes it at the session's end.
struct Session {
    to: Half,
    /// The id of the command whose answer is its last message.
    last: Arc<OnceLock<u64>>,
    reader: JoinHandle<()>,
}

/// Carries messages between the standard streams and Firefox, until either fails.
pub fn relay(address: SocketAddr) -> io::Result<()> {
    let mut open: Option<Session> = None;
    loop {
        let message = socket::receive(&mut io::stdin().lock())?;
        let live = open.take().filter(|it| !it.reader.is_finished());
        let mut session = live.map_or_else(|| Session::open(address), Ok)?;
        let Head { id, method } = serde_json::from_str(&message).unwrap_or_default();
        let ends = id.filter(|_| method.as_deref() == Some("session.end"));
        ends.iter().for_each(|id| _ = session.last.set(*id));
        session.to.send(message);
        match ends {
            Some(_) => _ = session.reader.join(),
            None => open = Some(session),
        }
    }
}

impl Session {
    fn open(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        tungstenite::client(format!("ws://{address}/session"), &stream)
            .map_err(|error| io::Error::other(error.to_string()))?;
        let [mut from, to] = socket::split(stream, Role::Client)?;
        let last = Arc::new(OnceLock::new());
        let awaited = last.clone();
        let reader = thread::spawn(move || {
            while let Some(message) = from.receive() {
                let is_last = awaited.get().is_some_and(|id| {
                    serde_json::from_str(&message).is_ok_and(|it: Head| it.id == Some(*id))
                });
                if socket::send(&mut io::stdout().lock(), message).is_err() || is_last {
                    break;
                }
            }
        });
        Ok(Self { to, last, reader })
    }
}
