//! A user at a terminal, with an interactive shell.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::{Host, PATIENCE, run_words};

pub const PROMPT: &str = "ready> ";

pub struct Screen {
    master: File,
    shell: Child,
    unread: String,
}

impl Screen {
    pub fn new(host: &Host) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        let slave = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut shell = host.command("env");
        shell.args(["--default-signal", "setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]);
        shell
            .env("PS1", PROMPT)
            .env("TERM", "vt100")
            .env("RUN", format!("bulkhead {}", run_words()));
        let shell = shell.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();
        let mut screen = Self { master: master.into(), shell, unread: String::new() };
        screen.resize(24, 80);
        screen.expect(PROMPT);
        screen
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    /// Types `keys`, and returns what is shown before `text`.
    #[track_caller]
    pub fn after(&mut self, keys: &str, text: &str) -> String {
        self.master.write_all(keys.as_bytes()).unwrap();
        self.expect(text)
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some((before, rest)) = self.unread.clone().split_once(text) {
                self.unread = rest.into();
                return before.into();
            }
            let mut bytes = [0; 4096];
            let mut readable = [PollFd::new(&self.master, PollFlags::IN)];
            let ready = poll(&mut readable, Some(&PATIENCE.try_into().unwrap())).unwrap() > 0;
            let count = if ready { self.master.read(&mut bytes).unwrap_or(0) } else { 0 };
            assert!(count > 0, "no {text:?} in {:?}", self.unread);
            self.unread += &String::from_utf8_lossy(&bytes[..count]);
        }
    }

    /// What a line at the shell prints.
    #[track_caller]
    pub fn enter(&mut self, line: &str) -> String {
        self.after(&format!("{line}\n"), "\r\n");
        self.expect(PROMPT)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = self.shell.kill();
        _ = self.shell.wait();
    }
}
