//! The parts that run in the sandbox, with no more rights than any command there.

mod display;
mod keyboard;
mod picture;
mod quiet;
mod session;

use std::io::{self, Write};
use std::process::ExitCode;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::display::Display;
use super::protocol::{Reply, Request};
use crate::wire;

/// The first arguments that turn the binary into each.
pub const DRIVER: &str = "--desktop-driver";
pub const SESSION: &str = "--desktop";

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

pub fn session() -> ExitCode {
    let problem = session::keep(&std::env::args().nth(2).unwrap_or_default());
    _ = writeln!(
        io::stderr(),
        "bulkhead: the desktop has ended: {}",
        problem.unwrap_or_else(|it| it.to_string())
    );
    ExitCode::FAILURE
}

/// Answers requests until there are no more.
pub fn driver() -> ExitCode {
    let (mut input, mut output) = (io::stdin().lock(), io::stdout().lock());
    let (mut display, mut patience) = (None, None);
    while poll(&mut [PollFd::new(&input, PollFlags::IN)], patience.as_ref()) != Ok(0)
        && let Ok(request) = wire::receive(&mut input)
    {
        let mut pixels = Vec::new();
        let outcome = match (request, &mut display) {
            (Request::Check, _) => session::check().map(|()| [0, 0]),
            (Request::EndAfter(seconds), _) => {
                patience = Some(Timespec { tv_sec: seconds.into(), tv_nsec: 0 });
                Ok([0, 0])
            }
            (Request::Connect, slot) => Display::open().and_then(|it| slot.insert(it).pointer()),
            (Request::Input(steps), Some(display)) => display.perform(&steps),
            (Request::Capture { region, size, pointer }, Some(display)) => {
                display.capture(region, size, pointer).map(|taken| pixels = taken).map(|()| [0, 0])
            }
            (_, None) => Err("there is no display".into()),
        };
        let reply: Reply = outcome.map_err(|error| error.to_string().chars().take(200).collect());
        let sent = wire::send(&mut output, &reply).and_then(|()| output.write_all(&pixels));
        if sent.and_then(|()| output.flush()).is_err() {
            break;
        }
    }
    ExitCode::SUCCESS
}
