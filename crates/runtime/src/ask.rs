//! Asks the user about an unlisted host, on the terminal that the sandbox also draws on.
//!
//! The question is put from the relay's own loop, so none of the sandbox's output reaches the
//! screen meanwhile. A grant needs a number that only the real prompt shows: a forged prompt, a
//! key typed ahead, or a reply that the sandbox got out of the terminal grants nothing.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, Sender, channel};

use bulkhead_gateway::{Answer, Ask};
use bulkhead_plan::host::{Host, HostRule};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::termios::{
    InputModes, LocalModes, OptionalActions, OutputModes, Termios, tcgetattr, tcsetattr,
};

use crate::error::{Error, Result, Step};

/// Ends any sequence that the sandbox left open; resets margins, character sets and colours; and
/// clears all below, so that nothing of the sandbox's can hide or disguise the question.
const CLEAN_SLATE: &str = "\x18\x1b\\\x1b7\x1b[r\x1b8\x1b(B\x0f\x1b[0m\x1b[?7h\r\n\x1b[J";

struct Question {
    rule: HostRule,
    reply: Sender<Answer>,
}

/// The gateway's end.
pub struct Asker {
    questions: Sender<Question>,
    bell: UnixStream,
}

impl Ask for Asker {
    fn ask(&self, host: &Host, port: u16) -> Answer {
        let (reply, answer) = channel();
        _ = self.questions.send(Question { rule: HostRule::exactly(host, port), reply });
        _ = (&self.bell).write_all(b"?");
        answer.recv().unwrap_or(Answer::NotNow)
    }
}

/// The user's end. It is readable while a question waits.
#[derive(Debug)]
pub struct Prompter {
    terminal: File,
    /// As they were before the sandbox could have a say.
    modes: Termios,
    questions: Receiver<Question>,
    bell: UnixStream,
    /// What was allowed for the rest of the run.
    pub always: Vec<HostRule>,
}

pub fn pair() -> Result<(Asker, Prompter)> {
    let terminal = File::options().read(true).write(true).open("/dev/tty").map_err(|_| {
        Error::Refused(
            "--ask needs a terminal; without one, see `bulkhead learn` and `bulkhead rules`".into(),
        )
    })?;
    let mut modes = tcgetattr(&terminal).step("read the terminal's modes")?;
    modes.local_modes |=
        LocalModes::ICANON | LocalModes::ECHO | LocalModes::ECHOCTL | LocalModes::ISIG;
    modes.input_modes |= InputModes::ICRNL;
    modes.output_modes |= OutputModes::OPOST | OutputModes::ONLCR;
    let ((sender, questions), (ringer, bell)) =
        (channel(), UnixStream::pair().step("make a socket")?);
    Ok((
        Asker { questions: sender, bell: ringer },
        Prompter { terminal, modes, questions, bell, always: Vec::new() },
    ))
}

impl Prompter {
    /// Puts the question that waits. `typed` blocks until the terminal has a line, or returns false
    /// when something else needs the loop; the connection is then refused for this time.
    pub fn prompt(&mut self, typed: impl FnMut(BorrowedFd<'_>) -> bool) {
        let (Ok(1), Ok(question)) = ((&self.bell).read(&mut [0]), self.questions.try_recv()) else {
            return;
        };
        let Ok(before) = tcgetattr(&self.terminal) else { return };
        let answer = self.converse(&question.rule, typed).unwrap_or(Answer::NotNow);
        // What was typed for the prompt must not reach the sandbox.
        _ = tcsetattr(&self.terminal, OptionalActions::Flush, &before);
        self.always.extend((answer == Answer::Always).then_some(question.rule));
        _ = question.reply.send(answer);
    }

    fn converse(
        &self,
        rule: &HostRule,
        mut typed: impl FnMut(BorrowedFd<'_>) -> bool,
    ) -> io::Result<Answer> {
        let mut random = [0; 4];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let code = 100 + u32::from_ne_bytes(random) % 900;
        let mut terminal = &self.terminal;
        tcsetattr(terminal, OptionalActions::Flush, &self.modes)?;
        let question = format!(
            "{CLEAN_SLATE}bulkhead: the sandbox wants to connect to {rule}\n  \
             {code} allows it once, {code}a always; n never; Enter refuses it this time: "
        );
        terminal.write_all(question.as_bytes())?;

        let mut line = [0; 4096];
        let length = if typed(terminal.as_fd()) { terminal.read(&mut line)? } else { 0 };
        let line = String::from_utf8_lossy(&line[..length]).trim().to_lowercase();
        let (answer, word) = match line.strip_prefix(&code.to_string()).map(str::trim) {
            Some("") => (Answer::Once, "allowed once"),
            Some("a") => (Answer::Always, "allowed for this run"),
            _ if line == "n" => (Answer::Never, "refused for this run"),
            _ => (Answer::NotNow, "refused"),
        };
        terminal.write_all(format!("  {word}\n").as_bytes()).map(|()| answer)
    }
}

impl AsFd for Prompter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
