//! Connections to any port of a sandbox. A command inside makes each, so they work on every tier,
//! reach nothing that the sandbox cannot, and count against its limits.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use super::Kept;
use super::process::{Process, Streams};
use crate::attach::readable;
use crate::error::{Result, Step};
use crate::{Command, own};

/// The first argument that makes the `bulkhead` binary the inner end of a connection.
pub const ROLE: &str = "--connect";
const PATIENCE: Duration = Duration::from_secs(30);

impl Kept {
    /// Connects to a port on its loopback, unless nothing listens there. The result's input and
    /// output are the connection. The plan needs [`own::show_binary`].
    pub fn connect(&self, port: u16) -> Result<Option<Process>> {
        let command = Command::new([own::BINARY, ROLE, &port.to_string()]).folder("/");
        // The plan's timeout is for commands, and would cut a connection that is in use.
        let command = command.untimed();
        let process = self.launch(&command, Streams::Pipes { stdin: true }, None)?;
        let connected = readable(&[&process.stdout], PATIENCE)?
            && rustix::io::read(&process.stdout, &mut [0]).step("connect to the sandbox")? == 1;
        Ok(connected.then_some(process))
    }
}

/// The inner end. One byte of output says that it has connected.
pub fn main() -> ExitCode {
    ExitCode::from(u8::from(relay().is_err()))
}

fn relay() -> io::Result<()> {
    let port = env::args().nth(2).and_then(|it| it.parse().ok());
    let port = port.ok_or(io::ErrorKind::InvalidInput)?;
    let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    let mut server = TcpStream::connect(&loopback.map(|ip| SocketAddr::new(ip, port))[..])?;
    server.set_nodelay(true)?;
    let copy = |fd| rustix::io::dup(fd).map(std::fs::File::from);
    let (mut input, mut output) = (copy(rustix::stdio::stdin())?, copy(rustix::stdio::stdout())?);
    output.write_all(b"+")?;
    let mut writer = server.try_clone()?;
    thread::Builder::new().spawn(move || {
        _ = pump(&mut input, &mut writer);
        _ = writer.shutdown(Shutdown::Write);
    })?;
    pump(&mut server, &mut output)
}

/// `io::copy` would splice, which holds the pipe's lock while it waits for the socket.
fn pump(from: &mut impl io::Read, to: &mut impl Write) -> io::Result<()> {
    let mut chunk = vec![0; 64 << 10];
    loop {
        match from.read(&mut chunk)? {
            0 => return Ok(()),
            count => to.write_all(&chunk[..count])?,
        }
    }
}
