//! Opens a browser's protocol to programs on the host, at a loopback address with a secret.
//!
//! The door only carries messages. It takes no path of the host's and no address from either side,
//! so its holder can do what the browser can, and no more.

pub(crate) mod detached;
mod entry;
mod files;
#[doc(hidden)]
pub mod fuzzing;
mod route;

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{io, thread};

use bulkhead_plan::browser::{DOWNLOADS, Engine};
use bulkhead_plan::sync::lock;
pub use detached::start;
pub use files::Files;
use serde_json::json;
use tungstenite::protocol::Role;

use self::route::Router;
use crate::error::{Result, Step};
use crate::link::Link;
use crate::socket::{self, random_hex};

/// Connections that may be waiting to show the secret. A further one closes the oldest.
const MAX_STRANGERS: usize = 64;
/// How long a client may leave the browser's messages unread.
const PATIENCE: Duration = Duration::from_secs(30);
const SWEEP: Duration = Duration::from_millis(250);

/// A browser that is ready for clients.
pub struct Door {
    link: Link,
    files: Files,
    listener: TcpListener,
    address: entry::Address,
}

impl Door {
    /// Waits until the browser answers, and listens on a free port.
    pub fn open(mut link: Link, files: Files) -> Result<Self> {
        if link.engine == Engine::Chromium {
            let downloads = json!({"behavior": "allow", "downloadPath": DOWNLOADS});
            link.call(None, "Browser.setDownloadBehavior", downloads)?;
            // Scripts expect a first tab.
            link.call(None, "Target.createTarget", json!({"url": "about:blank"}))?;
        } else {
            link.call(None, "session.status", json!({}))?;
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).step("listen on loopback")?;
        let port = listener.local_addr().step("listen on loopback")?.port();
        let secret = random_hex::<32>().step("make up a secret")?;
        Ok(Self { link, files, listener, address: entry::Address { port, secret } })
    }

    /// What a client connects to.
    pub fn url(&self) -> String {
        self.address.url()
    }

    /// Serves clients until the browser has ended.
    pub fn serve(self) -> Result<()> {
        let Self { mut link, files, listener, address } = self;
        let to = link.to.take().ok_or(io::ErrorKind::BrokenPipe).step("reach the browser")?;
        let router = Arc::new(Router::new(link.engine == Engine::Chromium, to, files));
        let (accepting, door) = (router.clone(), listener.try_clone().step("listen on loopback")?);
        thread::spawn(move || accept(&door, &Arc::new(address), &accepting));
        let (sweeping, (_serving, ended)) = (router.clone(), mpsc::channel::<()>());
        thread::spawn(move || {
            while sweeping.files.deliver()
                && ended.recv_timeout(SWEEP) == Err(mpsc::RecvTimeoutError::Timeout)
            {}
        });

        link.from.get_mut().deadline = None;
        while let Ok(message) = socket::receive(&mut link.from) {
            router.pass_out(message);
        }
        _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
        router.files.deliver();
        router.close();
        Ok(())
    }
}

fn accept(listener: &TcpListener, address: &Arc<entry::Address>, router: &Arc<Router>) {
    let strangers = Arc::new(Mutex::new(Vec::<Arc<TcpStream>>::new()));
    loop {
        let stream = match listener.accept() {
            Ok((stream, _)) => Arc::new(stream),
            // It was shut down.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => {
                thread::sleep(SWEEP);
                continue;
            }
        };
        let mut waiting = lock(&strangers);
        if waiting.len() == MAX_STRANGERS {
            _ = waiting.remove(0).shutdown(std::net::Shutdown::Both);
        }
        waiting.push(stream.clone());
        let (address, router, strangers) = (address.clone(), router.clone(), strangers.clone());
        _ = thread::Builder::new().spawn(move || {
            let welcome = entry::check(&stream, &address);
            lock(&strangers).retain(|other| !Arc::ptr_eq(other, &stream));
            welcome.map(|welcome| attend(&stream, &welcome, &router))
        });
    }
}

fn attend(stream: &TcpStream, welcome: &str, router: &Router) -> io::Result<()> {
    stream.set_write_timeout(Some(PATIENCE))?;
    let [mut from, to] = socket::split(stream.try_clone()?, Role::Server)?;
    let client = match router.admit(to) {
        Ok(client) => client,
        Err(why) => return entry::answer(stream, "409 Conflict", why),
    };
    if io::Write::write_all(&mut &*stream, welcome.as_bytes()).is_ok() {
        while let Some(message) = from.receive() {
            router.pass_in(&client, &message);
        }
    }
    router.dismiss(&client);
    Ok(())
}
