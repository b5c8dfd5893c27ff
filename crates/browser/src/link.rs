//! Starts the worker in a sandbox, and exchanges messages with its browser.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_plan::browser::Engine;
use bulkhead_plan::text::write_safely;
use bulkhead_plan::{Plan, Report};
use bulkhead_runtime::kept::{Handle, Kept, Streams};
use bulkhead_runtime::{Command, Home, Sandbox, own};
use bulkhead_sys::signal::with_all_blocked;
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::{Value, json};

use crate::error::{Error, Result, Step, shown};
use crate::worker::{Orders, ROLE};
use crate::{Identity, prepare, socket};

/// How long a browser may take over one command. An emulated machine gets ten times that.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long the worker gets to remove the profile, or to say why it has ended.
const FAREWELL: Duration = Duration::from_secs(5);
/// How often a wait looks whether it was cancelled.
const GLANCE: Duration = Duration::from_millis(100);
/// What is kept of the messages that come during a call.
const MAX_EVENTS: usize = 1000;
const MAX_EVENT_BYTES: usize = 32 << 10;
const MAX_COMPLAINT: u64 = 4096;

/// Answers a message that nobody asked for, with a command that is sent unawaited.
pub(crate) type Reflex = Box<dyn FnMut(&Value) -> Option<Value> + Send>;

/// The way to one running browser. Dropping it ends the browser, and removes its profile.
pub struct Link {
    pub(crate) engine: Engine,
    pub(crate) to: Option<File>,
    pub(crate) from: BufReader<Timed>,
    pub(crate) reflex: Option<Reflex>,
    errors: Timed,
    patience: Duration,
    calls: u64,
    events: VecDeque<Value>,
    handle: Option<Handle>,
}

/// A pipe whose reads fail at a deadline, or once they are no longer wanted.
pub(crate) struct Timed {
    pipe: File,
    pub deadline: Option<Instant>,
    pub cancelled: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Timed {
    fn new(pipe: impl Into<OwnedFd>) -> Self {
        Self { pipe: pipe.into().into(), deadline: None, cancelled: None }
    }

    /// Whether there is something to read by `deadline`.
    fn ready(&self, deadline: Instant) -> io::Result<bool> {
        loop {
            if self.cancelled.as_ref().is_some_and(|cancelled| cancelled()) {
                return Err(ErrorKind::ConnectionAborted.into());
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Ok(false);
            };
            let step = left.min(GLANCE).try_into().ok();
            if poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], step.as_ref()) == Ok(1) {
                return Ok(true);
            }
        }
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.deadline.map_or(Ok(true), |deadline| self.ready(deadline))? {
            true => self.pipe.read(buffer),
            false => Err(ErrorKind::TimedOut.into()),
        }
    }
}

/// Starts a sandbox for one browser, and ends it when `task` has. The plan must have been
/// [prepared](crate::prepare). Signals for this process end the browser. Also returns the sandbox's
/// report, and the path of its audit log.
pub fn with_browser<T: Send>(
    plan: &Plan,
    task: impl FnOnce(Link) -> Result<T> + Send,
) -> Result<(Result<T>, Report, Option<PathBuf>)> {
    let mut sandbox = Sandbox::start(plan)?;
    let command = worker(plan, sandbox.name(), None)?;
    let pipe = || io::pipe().step("make a pipe");
    let ((input, to), (from, output), (errors, complaints)) = (pipe()?, pipe()?, pipe()?);
    let link = Link::new(plan, to.into(), from.into(), errors.into(), None);
    let command = command.stdin(input).stdout(output).stderr(complaints).stand_in().last();
    let outcome = thread::scope(|scope| {
        let task = with_all_blocked(|| scope.spawn(|| task(link)));
        let ran = sandbox.run(command);
        let outcome = task.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        ran.map(|_| outcome)
    })?;
    let log = sandbox.audit_log().map(PathBuf::from);
    Ok((outcome, sandbox.finish()?, log))
}

fn worker(plan: &Plan, name: &str, home: Option<&Home>) -> Result<Command> {
    let settings = &plan.browser;
    if !settings.furnished {
        let advice = "make it with --profile browser, or with --tool browser";
        return Err(Error::Refused(format!("{name} is not furnished for a browser; {advice}")));
    }
    if plan.image.is_none() && settings.program.is_none() {
        return Err(prepare::missing(settings.engine));
    }
    let identity = Identity::of(settings.identity.as_deref().unwrap_or(name), home)?;
    let orders = Orders { engine: settings.engine, program: settings.program.clone(), identity };
    let orders = serde_json::to_string(&orders).step("describe the browser")?;
    Ok(Command::new([own::BINARY, ROLE, &orders]))
}

impl Link {
    /// Starts a browser in a long-lived sandbox whose plan was [prepared](crate::prepare).
    pub fn launch(kept: &Kept) -> Result<Self> {
        let plan = kept.info()?.plan;
        let command = worker(&plan, kept.name(), Some(kept.home()))?;
        let process = kept.launch(&command, Streams::Pipes { stdin: true }, None)?;
        let ends = process.stdin.zip(process.stderr).ok_or(ErrorKind::BrokenPipe);
        let (to, errors) = ends.step("reach the browser")?;
        Ok(Self::new(&plan, to, process.stdout, errors, Some(process.handle)))
    }

    fn new(
        plan: &Plan,
        to: OwnedFd,
        from: OwnedFd,
        errors: OwnedFd,
        handle: Option<Handle>,
    ) -> Self {
        Self {
            engine: plan.browser.engine,
            to: Some(to.into()),
            from: BufReader::with_capacity(64 << 10, Timed::new(from)),
            reflex: None,
            errors: Timed::new(errors),
            patience: PATIENCE * if plan.is_emulated() { 10 } else { 1 },
            calls: 0,
            events: VecDeque::new(),
            handle,
        }
    }

    /// From now on, a wait fails as soon as `cancelled` says so.
    pub fn cancel_when(&mut self, cancelled: impl Fn() -> bool + Send + Sync + 'static) {
        self.from.get_mut().cancelled = Some(Arc::new(cancelled));
    }

    /// Sends a command, and waits for its result. Only Chromium has sessions.
    pub(crate) fn call(
        &mut self,
        session: Option<&str>,
        method: &str,
        params: Value,
    ) -> Result<Value> {
        let answer = self.try_call(session, method, params)?;
        answer.ok_or_else(|| self.lost(&ErrorKind::TimedOut.into()))
    }

    /// The same for a command that waits for a server. `None` says that it took too long.
    pub(crate) fn try_call(
        &mut self,
        session: Option<&str>,
        method: &str,
        params: Value,
    ) -> Result<Option<Value>> {
        let id = self.send(command(session, method, params))?;
        let deadline = Instant::now() + self.patience;
        while let Some((mut message, bytes)) = self.receive(deadline)? {
            if message["id"] == id {
                // Chromium nests the message in the error.
                let said = message["error"]["message"].as_str().or(message["message"].as_str());
                return match message.get("error") {
                    Some(_) => Err(Error::Page(shown(said.unwrap_or("the browser refused")))),
                    None => {
                        Ok(Some(message.get_mut("result").map(Value::take).unwrap_or_default()))
                    }
                };
            }
            if self.events.len() == MAX_EVENTS {
                self.events.pop_front();
            }
            self.events.extend((bytes <= MAX_EVENT_BYTES).then_some(message));
        }
        Ok(None)
    }

    /// The next message that answered no call, unless none comes by `deadline`.
    pub(crate) fn event(&mut self, deadline: Instant) -> Result<Option<Value>> {
        match self.events.pop_front() {
            Some(event) => Ok(Some(event)),
            None => Ok(self.receive(deadline)?.map(|(event, _)| event)),
        }
    }

    /// Whether such a message waits for [`Link::event`].
    pub(crate) fn has_heard(&self, wanted: impl Fn(&Value) -> bool) -> bool {
        self.events.iter().any(wanted)
    }

    /// Returns the id that it gives the command.
    pub(crate) fn send(&mut self, mut command: Value) -> Result<u64> {
        self.calls += 1;
        command["id"] = self.calls.into();
        let sent = self.to.as_mut().map_or(Ok(()), |to| socket::send(to, command.to_string()));
        sent.map(|()| self.calls).map_err(|error| self.lost(&error))
    }

    /// A message that starts by `deadline`, and its size.
    fn receive(&mut self, deadline: Instant) -> Result<Option<(Value, usize)>> {
        let is_buffered = !self.from.buffer().is_empty() && Instant::now() < deadline;
        if !is_buffered && !self.from.get_ref().ready(deadline).map_err(|it| self.lost(&it))? {
            return Ok(None);
        }
        self.from.get_mut().deadline = Some(Instant::now() + self.patience);
        let text = socket::receive(&mut self.from).map_err(|error| self.lost(&error))?;
        let message = serde_json::from_str(&text)
            .or_else(|_| serde_json::from_str(&without_surrogates(&text)))
            .unwrap_or_default();
        if let Some(answer) = self.reflex.as_mut().and_then(|reflex| reflex(&message)) {
            self.send(answer)?;
        }
        Ok(Some((message, text.len())))
    }

    fn lost(&mut self, error: &io::Error) -> Error {
        Error::Lost(match error.kind() {
            ErrorKind::TimedOut => {
                format!("the browser has not answered for {} s", self.patience.as_secs())
            }
            ErrorKind::ConnectionAborted => "the call was cancelled".into(),
            ErrorKind::FileTooLarge => {
                format!("the browser's answer is over {} MiB", socket::MAX_MESSAGE >> 20)
            }
            _ => self.last_words(),
        })
    }

    /// What the worker and the sandbox say of the browser's end.
    fn last_words(&mut self) -> String {
        let (mut bytes, mut text) = (Vec::new(), String::new());
        self.errors.deadline = Some(Instant::now() + FAREWELL);
        _ = (&mut self.errors).take(MAX_COMPLAINT).read_to_end(&mut bytes);
        write_safely(bytes.trim_ascii(), &mut text);
        if text.is_empty() {
            text.push_str("the browser has ended");
        }
        text.extend(self.report().iter().flat_map(|it| &it.notes).flat_map(|note| ["\n", note]));
        text
    }

    fn report(&self) -> Option<Report> {
        let handle = self.handle.as_ref()?;
        handle.try_wait().ok()?.or_else(|| {
            _ = poll(&mut [PollFd::new(handle, PollFlags::IN)], FAREWELL.try_into().ok().as_ref());
            handle.try_wait().ok()?
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // Dropping the handle would kill the worker before it has removed the profile.
        self.to = None;
        self.report();
    }
}

/// A command without its id.
pub(crate) fn command(session: Option<&str>, method: &str, params: Value) -> Value {
    let mut command = json!({"method": method, "params": params});
    if let Some(session) = session {
        command["sessionId"] = session.into();
    }
    command
}

/// A page's string may hold half a character, which JSON can escape and Rust cannot hold.
pub(crate) fn without_surrogates(json: &str) -> String {
    let mend = |piece: &str| {
        let mut parts = piece.split("\\u");
        let mut mended = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let unit = part.get(..4).and_then(|hex| u16::from_str_radix(hex, 16).ok());
            match unit {
                Some(0xd800..=0xdfff) => mended.extend(["\\ufffd", &part[4..]]),
                _ => mended.extend(["\\u", part]),
            }
        }
        mended
    };
    json.split("\\\\").map(mend).collect::<Vec<_>>().join("\\\\")
}

#[cfg(test)]
mod tests {
    #[test]
    fn half_a_character_is_replaced_and_an_escaped_backslash_is_not() {
        let mended = super::without_surrogates(r#""\ud83d \\ud83d \u00e9 \\\udc00""#);
        assert_eq!(
            serde_json::from_str::<String>(&mended).unwrap(),
            "\u{fffd} \\ud83d é \\\u{fffd}"
        );
    }
}
