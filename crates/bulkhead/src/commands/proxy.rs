//! `bulkhead proxy`.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use bulkhead_gateway::{ForwardProxy, Sink};
use bulkhead_plan::event::Event;
use bulkhead_sys::signal::Signals;
use clap::Args;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;

use super::Action;
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::{load, output};

/// Enforce the allowlist as an HTTP proxy, for containers on a closed network
#[derive(Args)]
pub struct Proxy {
    /// Where to listen. Whoever can connect there may use the proxy
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:3128")]
    listen: SocketAddr,
    #[command(flatten)]
    flags: PlanFlags,
}

/// Writes each event as a line of JSON. What cannot be written is not allowed.
struct Log;

impl Sink for Log {
    fn record(&self, event: Event) -> io::Result<()> {
        let line: String =
            output::json_text(&serde_json::to_value(event)?).lines().map(str::trim).collect();
        io::stdout().write_all((line + "\n").as_bytes())
    }
}

impl Action for Proxy {
    fn run(self) -> Result<ExitCode, Error> {
        let proxy = ForwardProxy::new(&load::plan(&self.flags)?.network).map_err(|what| {
            Error::new(format!(
                "a proxy cannot enforce {what}; use `bulkhead run`, or leave them out"
            ))
        })?;
        let listener = TcpListener::bind(self.listen).map_err(|cause| {
            Error::new(format!(
                "cannot listen on {}: {cause}; choose another --listen",
                self.listen
            ))
        })?;

        // As a container's first process, it would otherwise ignore these.
        let signals = Signals::of([Signal::TERM, Signal::INT]);
        signals.block();
        let (arrivals, (stop, stopped)) = (signals.listen()?, UnixStream::pair()?);
        let asked = Arc::new(AtomicBool::new(false));
        let tell = asked.clone();
        thread::spawn(move || {
            while poll(&mut [PollFd::new(&arrivals, PollFlags::IN)], None).is_err() {}
            tell.store(true, Ordering::SeqCst);
            drop(stop);
        });
        output::say(format_args!("listening on {}", listener.local_addr()?));
        proxy.serve(listener, Arc::new(Log), stopped.into())?;
        if !asked.load(Ordering::SeqCst) {
            return Err(Error::new("the proxy stopped by itself; its last event says why"));
        }
        Ok(ExitCode::SUCCESS)
    }
}
