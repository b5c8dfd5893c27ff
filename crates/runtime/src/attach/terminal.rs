//! Joins the caller's terminal to one inside the sandbox.
//!
//! While the job has the keyboard, the outer terminal is raw and the inner one does the line
//! editing. A job in the background, or one whose output goes to a pager, must leave the keyboard
//! alone. It runs in the inner terminal's background, where the kernel stops it if it needs more.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionbio, read};
use rustix::process::getpgrp;
use rustix::termios::{
    LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp,
    tcgetwinsize, tcsetattr, tcsetwinsize,
};

use super::Wait;
use super::output::{CHUNK, failed, write};
use super::streams::Outer;

/// More than a terminal's buffers hold, so a process that was left behind cannot keep us.
const LAST_OUTPUT: usize = 256 << 10;

pub struct Terminal<'a> {
    keyboard: Outer<'a>,
    screen: Outer<'a>,
    /// `None` after a hang-up.
    master: Option<OwnedFd>,
    /// Held so that the master reports no error before the command has started, or after.
    _slave: OwnedFd,
    /// Whether the job gets the keyboard whenever we are in the foreground.
    wants_keyboard: bool,
    /// Whether a line that nobody else reads shows that the job should have it.
    listening: bool,
    /// Whether another program of our pipeline writes to the screen too.
    shared: bool,
    /// The outer terminal's modes, while the job has the keyboard.
    saved: Option<Termios>,
    /// Whether the job had the keyboard already when it last claimed it.
    claimed_twice: bool,
    /// Whether the last keys held the one that suspends.
    suspend_typed: bool,
    typed: Vec<u8>,
    shown: Vec<u8>,
    /// Once the command has ended, how much more output is taken.
    left: Option<usize>,
}

impl<'a> Terminal<'a> {
    /// `outer` has those of the three streams that are the caller's terminal.
    pub fn new(
        outer: [Option<Outer<'a>>; 3],
        shared: bool,
        master: OwnedFd,
        slave: &OwnedFd,
    ) -> io::Result<Self> {
        let [input, output, error] = outer;
        let screen = output.or(error).or(input).ok_or(Errno::NOTTY)?;
        ioctl_fionbio(&master, true)?;
        let terminal = Self {
            keyboard: input.unwrap_or(screen),
            screen,
            master: Some(master),
            _slave: slave.try_clone()?,
            wants_keyboard: input.is_some() && !shared,
            listening: input.is_some(),
            shared,
            saved: None,
            claimed_twice: false,
            suspend_typed: false,
            typed: Vec::new(),
            shown: Vec::new(),
            left: None,
        };
        // Otherwise the present modes may be those of a shell's prompt, or a pager's.
        let modes = tcgetattr(screen.fd)?;
        if edits_lines(&modes) || terminal.wants_keyboard && terminal.in_foreground() {
            let mut modes = modes;
            modes.local_modes -= LocalModes::TOSTOP;
            tcsetattr(slave, OptionalActions::Now, &modes)?;
        }
        terminal.copy_size();
        Ok(terminal)
    }

    pub fn copy_size(&self) {
        if let Some((master, size)) = self.master.as_ref().zip(tcgetwinsize(self.screen.fd).ok()) {
            _ = tcsetwinsize(master, size);
        }
    }

    /// A terminal that is not our controlling one has no foreground to lose.
    fn in_foreground(&self) -> bool {
        tcgetpgrp(self.keyboard.fd).map_or(true, |group| group == getpgrp())
    }

    /// The job needs the keyboard. Returns whether it can have it now.
    pub fn claim(&mut self) -> bool {
        // A stop may cross our answer once. A job that goes on stopping has another reason.
        let had = self.saved.is_some();
        let again = std::mem::replace(&mut self.claimed_twice, had);
        self.wants_keyboard = true;
        !(had && again) && self.follow_foreground()
    }

    /// Takes or leaves the keyboard, as our place demands. Returns whether the job has it.
    pub fn follow_foreground(&mut self) -> bool {
        self.copy_size();
        if !self.wants_keyboard || self.master.is_none() || !self.in_foreground() {
            self.saved = None;
            return false;
        }
        // After a stop that we did not see coming, the shell has put its own modes back.
        let Some(modes) = self.saved.take().or_else(|| tcgetattr(self.keyboard.fd).ok()) else {
            return false;
        };
        let mut raw = modes.clone();
        raw.make_raw();
        if self.shared {
            raw.output_modes = modes.output_modes;
        }
        self.saved = tcsetattr(self.keyboard.fd, OptionalActions::Now, &raw).ok().map(|()| modes);
        self.saved.is_some()
    }

    /// Gives the keyboard back for a stop. Returns whether the user asked for that by a key.
    pub fn release(&mut self) -> bool {
        self.read_screen();
        while !self.shown.is_empty() && write(self.screen, &mut self.shown).is_ok() {}
        self.restore();
        std::mem::take(&mut self.suspend_typed)
    }

    fn restore(&mut self) {
        if let Some(modes) = self.saved.take().filter(|_| self.in_foreground()) {
            _ = tcsetattr(self.keyboard.fd, OptionalActions::Now, &modes);
        }
    }

    pub fn hang_up(&mut self) {
        self.master = None;
        self.shown.clear();
    }

    pub fn waits(&self) -> [Wait<'_>; 2] {
        let Some(master) = self.master.as_ref().map(AsFd::as_fd) else { return [None, None] };
        let keys = match self.typed.is_empty() {
            _ if self.left.is_some() => None,
            true => (self.saved.is_some() || self.listening)
                .then_some((self.keyboard.fd, PollFlags::IN)),
            false => Some((master, PollFlags::OUT)),
        };
        let screen = match self.shown.is_empty() {
            true => (master, PollFlags::IN),
            false => (self.screen.fd, PollFlags::OUT),
        };
        [keys, Some(screen)]
    }

    /// Returns whether the job has gained the keyboard.
    pub fn advance(&mut self, keys: bool, screen: bool) -> bool {
        if screen && self.shown.is_empty() {
            self.read_screen();
        } else if screen && failed(write(self.screen, &mut self.shown)) {
            self.hang_up();
        }
        if keys && self.saved.is_none() && self.typed.is_empty() {
            // A program that polls before it reads is never stopped for the keyboard.
            self.listening = false;
            let unclaimed = tcgetattr(self.keyboard.fd).is_ok_and(|modes| edits_lines(&modes));
            return unclaimed && self.in_foreground() && self.claim();
        }
        if keys {
            self.pass_keys();
        }
        false
    }

    fn pass_keys(&mut self) {
        let Some(master) = &self.master else { return };
        if let Some(modes) = self.saved.as_ref().filter(|_| self.typed.is_empty()) {
            self.typed.reserve(4096);
            match read(self.keyboard.fd, spare_capacity(&mut self.typed)) {
                Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => {}
                _ => return self.hang_up(),
            }
            self.suspend_typed = self.typed.contains(&modes.special_codes[SpecialCodeIndex::VSUSP]);
        }
        match rustix::io::write(master, &self.typed) {
            Ok(count) => drop(self.typed.drain(..count)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => self.typed.clear(),
        }
    }

    /// Returns whether there was anything.
    fn read_screen(&mut self) -> bool {
        let Some(master) = &self.master else { return false };
        let start = self.shown.len();
        self.shown.reserve(CHUNK);
        let mut count = read(master, spare_capacity(&mut self.shown)).unwrap_or(0);
        // A read must not end between a return and its newline.
        if count > 0 && self.shown.ends_with(b"\r") {
            let mut next = [0];
            let more = read(master, &mut next).unwrap_or(0);
            self.shown.extend(&next[..more]);
            count += more;
        }
        self.left = self.left.map(|left| left.saturating_sub(count));
        // Both terminals would otherwise turn a newline into a return and a newline.
        let doubles = OutputModes::OPOST | OutputModes::ONLCR;
        if count > 0 && tcgetattr(self.screen.fd).is_ok_and(|it| it.output_modes.contains(doubles))
        {
            let fresh = self.shown.split_off(start);
            let kept =
                |(at, byte): &(usize, &u8)| **byte != b'\r' || fresh.get(at + 1) != Some(&b'\n');
            self.shown.extend(fresh.iter().enumerate().filter(kept).map(|(_, byte)| byte));
        }
        count > 0
    }

    pub fn close(&mut self) {
        self.left = Some(LAST_OUTPUT);
    }

    /// After [`Terminal::close`], whether all output is delivered.
    pub fn flush(&mut self) -> bool {
        if self.shown.is_empty() && (self.left == Some(0) || !self.read_screen()) {
            self.restore();
            self.hang_up();
        }
        self.shown.is_empty()
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.restore();
    }
}

fn edits_lines(modes: &Termios) -> bool {
    modes.local_modes.contains(LocalModes::ICANON)
}
