//! The `process.Process` service: commands and terminals.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulkhead_plan::report::Reason;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::connect::{self, Fault, Messages};
use super::input;
use crate::error::{Kind, Result, quoted};
use crate::manager::{Access, Event, Exited, NewProcess, Process, Size};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: PtySize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PtySize {
    cols: u16,
    rows: u16,
}

impl Pty {
    fn size(self) -> Size {
        Size { columns: self.size.cols, rows: self.size.rows }
    }
}

/// Any call about a command that has started.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Call {
    process: Selector,
    input: Input,
    signal: Value,
    pty: Option<Pty>,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct Input {
    #[serde(alias = "pty")]
    stdin: Option<String>,
}

#[derive(Deserialize)]
struct Streamed {
    start: Option<Call>,
    data: Option<Call>,
}

impl Selector {
    async fn find(&self, access: &Access) -> Result<Arc<Process>> {
        let Some(tag) = &self.tag else { return access.process(self.pid.unwrap_or(0)).await };
        let mut all = access.processes().await?.into_iter();
        let missing = || Kind::NotFound.because(format!("no command has the tag {}", quoted(tag)));
        all.rfind(|it| it.started_with.tag.as_ref() == Some(tag)).ok_or_else(missing)
    }
}

impl Input {
    async fn send(self, process: &Process) -> Result<()> {
        if !process.is_running() {
            return Kind::NotFound.fail(format!("the command with pid {} has ended", process.pid));
        }
        let bytes = BASE64_STANDARD.decode(self.stdin.unwrap_or_default());
        process.write(&bytes.or_else(|_| Kind::BadRequest.fail("the input is not base64"))?).await
    }
}

pub async fn start(access: Access, timeout: Option<Duration>, body: Body) -> Result<Response> {
    let Start { process: Config { cmd, args, envs, cwd }, pty, tag, stdin } =
        Messages::only(body).await?;
    let new = NewProcess {
        argv: [cmd].into_iter().chain(args).collect(),
        env: envs,
        folder: input::folder(cwd),
        timeout,
        stdin: stdin.unwrap_or(true),
        terminal: pty.map(Pty::size),
        tag,
    };
    let (process, mut events) = access.start(new).await?;
    if process.pid != 0 {
        return Ok(follow(access, timeout, &process, events));
    }
    loop {
        match events.recv().await {
            Some(Event::Stdout(_) | Event::Stderr(_)) => {}
            Some(Event::Exit(Exited { notes, .. })) => {
                let folder = quoted(process.started_with.folder.as_deref().unwrap_or("~"));
                return Kind::BadRequest.fail(format!("in {folder}: {}", notes.join("; ")));
            }
            Some(Event::Lost(error)) => return Err(error),
            None => return Kind::Unavailable.fail("the command did not start"),
        }
    }
}

pub async fn reconnect(access: Access, timeout: Option<Duration>, body: Body) -> Result<Response> {
    let process = Messages::only::<Call>(body).await?.process.find(&access).await?;
    Ok(follow(access, timeout, &process, process.listen()?))
}

fn follow(
    access: Access,
    timeout: Option<Duration>,
    process: &Process,
    mut events: mpsc::Receiver<Event>,
) -> Response {
    let stdout = if process.started_with.terminal.is_some() { "pty" } else { "stdout" };
    let data = |name: &str, bytes| json!({"data": {name: BASE64_STANDARD.encode(bytes)}});
    let rest = stream::poll_fn(move |cx| events.poll_recv(cx)).map(move |event| match event {
        Event::Stdout(bytes) => Ok(data(stdout, bytes)),
        Event::Stderr(bytes) => Ok(data("stderr", bytes)),
        Event::Exit(exited) if exited.exit.reason == Reason::Timeout => Err(Fault::late()),
        Event::Exit(exited) => Ok(json!({"end": end(&exited)})),
        Event::Lost(error) => Err(error.into()),
    });
    let all = stream::iter([Ok(json!({"start": {"pid": process.pid}}))]).chain(rest);
    let all = all.map(|event| event.map(|event| json!({"event": event})));
    connect::respond(access, timeout, json!({"event": {"keepalive": {}}}), all)
}

/// E2B words an end as Go does. What Bulkhead knows of a failure follows.
fn end(Exited { exit, notes, .. }: &Exited) -> Value {
    let exited = exit.reason == Reason::Exited || exit.code < 128;
    let status = match exit.code {
        code if exited => format!("exit status {code}"),
        130 => "signal: interrupt".into(),
        137 => "signal: killed".into(),
        143 => "signal: terminated".into(),
        code => format!("signal: {}", code - 128),
    };
    let error =
        (exit.code != 0).then(|| [std::slice::from_ref(&status), notes].concat().join("; "));
    let code = if exited { exit.code.into() } else { -1 };
    json!({"exitCode": code, "exited": exited, "status": status, "error": error})
}

pub async fn stream_input(access: Access, body: Body) -> Result<Value> {
    let (mut messages, mut process) = (Messages::new(body), None);
    let relay = async {
        while let Some(Streamed { start, data }) = messages.next().await? {
            if let Some(start) = start {
                process = Some(start.process.find(&access).await?);
            }
            match (data, &process) {
                (Some(data), Some(process)) => data.input.send(process).await?,
                (Some(_), None) => return Kind::BadRequest.fail("name the command first"),
                (None, _) => {}
            }
        }
        Ok(json!({}))
    };
    tokio::select! {
        error = super::cut_off(&access) => Err(error),
        done = relay => done,
    }
}

pub async fn unary(access: Access, method: &str, body: Body) -> Result<Value> {
    let call: Call = input::json(body).await?;
    let process = || call.process.find(&access);
    match method {
        "List" => return list(&access).await,
        "SendInput" => call.input.send(&*process().await?).await?,
        "CloseStdin" => process().await?.close_input().await?,
        "SendSignal" => process().await?.signal(signal(&call.signal)?)?,
        "Update" => {
            let process = process().await?;
            call.pty.map_or(Ok(()), |pty| process.resize(pty.size()))?;
        }
        _ => return Err(super::no_call(method)),
    }
    Ok(json!({}))
}

async fn list(access: &Access) -> Result<Value> {
    let all = access.processes().await?;
    let running = all.iter().filter(|it| it.is_running()).filter_map(|process| {
        let NewProcess { argv, env, folder, tag, .. } = &process.started_with;
        let (cmd, args) = argv.split_first()?;
        let config = json!({"cmd": cmd, "args": args, "envs": env, "cwd": folder});
        Some(json!({"pid": process.pid, "tag": tag, "config": config}))
    });
    Ok(json!({"processes": Vec::from_iter(running)}))
}

fn signal(name: &Value) -> Result<i32> {
    match (name.as_str(), name.as_i64()) {
        (Some("SIGNAL_SIGKILL"), _) => Ok(9),
        (Some("SIGNAL_SIGTERM"), _) => Ok(15),
        (_, Some(number @ 1..32)) => Ok(number as i32),
        _ => Kind::BadRequest.fail("the signal is not SIGNAL_SIGKILL, SIGNAL_SIGTERM or 1 to 31"),
    }
}
