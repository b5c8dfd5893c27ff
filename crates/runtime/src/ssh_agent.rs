//! Relays root's ssh agent, when its socket is granted.
//!
//! An agent answers only its own user, and root's sandbox is a stranger on the host. No other
//! socket is relayed, because its server would take the sandbox for root.

use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io, thread};

use bulkhead_jail::layout::{Cover, Layout};
use bulkhead_sys::signal::with_all_blocked;
use rustix::fs::{Mode, fchmod};

use crate::error::{Result, Step};
use crate::paths;

const MAX_CONNECTIONS: usize = 32;

/// It relays until it is dropped.
#[derive(Debug)]
pub struct AgentRelay {
    listener: Arc<UnixListener>,
    path: Option<PathBuf>,
}

impl AgentRelay {
    /// Puts a socket of ours, named after `unique`, in place of the agent's.
    pub fn start(
        layout: &mut Layout,
        unique: impl FnOnce() -> Result<String>,
    ) -> Result<Option<Self>> {
        let Some(agent) = paths::from_variable("SSH_AUTH_SOCK").and_then(paths::real) else {
            return Ok(None);
        };
        let sources = layout.covers.iter_mut().filter_map(|cover| match &mut cover.what {
            Cover::Grant(grant) if grant.source == agent => Some(&mut grant.source),
            _ => None,
        });
        let sources: Vec<_> = sources.collect();
        if sources.is_empty() {
            return Ok(None);
        }
        let path = paths::real_or_future(&Path::new("/tmp").join(unique()? + ".agent"));
        sources.into_iter().for_each(|source| source.clone_from(&path));
        Self::listen(path, agent).map(Some).step("relay the ssh agent")
    }

    fn listen(path: PathBuf, agent: PathBuf) -> io::Result<Self> {
        use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
        let flags = SocketFlags::CLOEXEC;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // The file gets this mode, so no other user can connect while it has a name.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(&path)?)?;
        let relay = Self { listener: Arc::new(socket.into()), path: Some(path) };
        rustix::net::listen(&relay.listener, MAX_CONNECTIONS as i32)?;

        let listener = relay.listener.clone();
        let spawn = || thread::Builder::new().spawn(move || serve(&listener, &agent));
        with_all_blocked(spawn).map(|_| relay)
    }

    /// Call once the socket is mounted inside. A kill then leaves no file behind.
    pub fn unlink(&mut self) {
        _ = self.path.take().map(fs::remove_file);
    }
}

impl Drop for AgentRelay {
    fn drop(&mut self) {
        self.unlink();
        _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

fn serve(listener: &UnixListener, agent: &Path) {
    let places = Arc::new(());
    for client in listener.incoming().map_while(Result::ok) {
        // Each direction holds a place.
        if Arc::strong_count(&places) > 2 * MAX_CONNECTIONS {
            continue;
        }
        let Ok(server) = UnixStream::connect(agent) else { continue };
        let (client, server) = (Arc::new(client), Arc::new(server));
        for (from, to) in [(client.clone(), server.clone()), (server, client)] {
            let place = places.clone();
            _ = thread::Builder::new().spawn(move || {
                _ = io::copy(&mut &*from, &mut &*to);
                _ = to.shutdown(Shutdown::Write);
                drop(place);
            });
        }
    }
}
