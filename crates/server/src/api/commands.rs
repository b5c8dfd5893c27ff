//! Commands and terminals.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::Receiver;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::lines::{self, Line};
use super::{Binary, Routes};
use crate::error::{Kind, Result};
use crate::http::{Json, Path, Query, body_chunks};
use crate::manager::{Access, Event, Exited, NewProcess, Process, Size};

/// Runs its first argument in Bash, or in the `sh` of an image that has none.
const SHELL: &str = r#"command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1""#;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(start_command, list_commands))
        .routes(routes!(follow_command))
        .routes(routes!(write_input))
        .routes(routes!(signal_command))
        .routes(routes!(resize_terminal))
}

/// It needs `argv` or `command`.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct NewCommand {
    /// A program and its arguments.
    #[schema(example = json!(["echo", "hello"]))]
    argv: Option<Vec<String>>,
    /// A line for the shell.
    command: Option<String>,
    env: BTreeMap<String, String>,
    folder: Option<String>,
    /// It is then killed, with all that it has started.
    timeout_ms: Option<u64>,
    /// Whether it takes input. On a terminal it always does.
    stdin: bool,
    pty: Option<Size>,
    /// Any text, to find it by.
    tag: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Pid {
    pid: u32,
}

/// Starts a command, and streams its output. A client that leaves does not end it.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands", request_body = NewCommand,
    responses((status = 200, body = Line, content_type = "application/x-ndjson")))]
async fn start_command(access: Access, Json(new): Json<NewCommand>) -> Result<Response> {
    let argv = match (new.argv, new.command) {
        (Some(argv), None) => argv,
        (None, Some(line)) => vec!["sh".into(), "-c".into(), SHELL.into(), "sh".into(), line],
        _ => return Kind::BadRequest.fail("give one of `argv` and `command`"),
    };
    let NewCommand { env, folder, timeout_ms, stdin, pty: terminal, tag, .. } = new;
    let timeout = timeout_ms.map(Duration::from_millis);
    let (process, events) =
        access.start(NewProcess { argv, env, folder, timeout, stdin, terminal, tag }).await?;
    Ok(stream(&process, events))
}

fn stream(process: &Process, events: Receiver<Event>) -> Response {
    lines::respond(Some(Line::Start { pid: process.pid }), events, |event| match event {
        Event::Stdout(bytes) => Line::stdout(&bytes),
        Event::Stderr(bytes) => Line::stderr(&bytes),
        Event::Exit(Exited { exit, notes, usage }) => {
            Line::Exit { code: exit.code, reason: exit.reason, notes, usage }
        }
        Event::Lost(error) => Line::lost(&error),
    })
}

#[derive(Serialize, ToSchema)]
struct Commands {
    commands: Vec<Command>,
}

#[derive(Serialize, ToSchema)]
struct Command {
    pid: u32,
    /// For one that was started with `argv`.
    argv: Option<Vec<String>>,
    command: Option<String>,
    tag: Option<String>,
    pty: bool,
    running: bool,
    /// Its status, if it has ended.
    code: Option<u8>,
}

/// Its running commands, and the last 16 that have ended.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands", responses((status = 200, body = Commands)))]
async fn list_commands(access: Access) -> Result<Json<Commands>> {
    let describe = |process: &std::sync::Arc<Process>| {
        let NewProcess { argv, tag, terminal, .. } = &process.started_with;
        let command = argv.get(4).filter(|_| argv[2] == SHELL).cloned();
        Command {
            pid: process.pid,
            argv: command.is_none().then(|| argv.clone()),
            command,
            tag: tag.clone(),
            pty: terminal.is_some(),
            running: process.is_running(),
            code: process.exit().map(|exit| exit.code),
        }
    };
    Ok(Json(Commands { commands: access.processes().await?.iter().map(describe).collect() }))
}

/// Streams a command again, from the last 256 KiB that no client was sent.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands/{pid}", params(Pid),
    responses((status = 200, body = Line, content_type = "application/x-ndjson")))]
async fn follow_command(access: Access, Path(Pid { pid }): Path<Pid>) -> Result<Response> {
    let process = access.process(pid).await?;
    Ok(stream(&process, process.listen()?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Ending {
    /// Whether its input ends after these bytes.
    close: Option<bool>,
}

/// Writes to a command's input, and waits until it has taken all.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{pid}/input", params(Pid, Ending),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 204)))]
async fn write_input(
    access: Access,
    Path(Pid { pid }): Path<Pid>,
    Query(Ending { close }): Query<Ending>,
    body: Body,
) -> Result<StatusCode> {
    let process = access.process(pid).await?;
    let mut chunks = std::pin::pin!(body_chunks(body, &access.caller));
    while let Some(chunk) = chunks.try_next().await? {
        process.write(&chunk).await?;
    }
    if close == Some(true) {
        process.close_input().await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Signal {
    /// It goes to the process group. 9 kills all that the command has started.
    #[schema(minimum = 1, maximum = 31)]
    signal: i32,
}

/// Signals a command.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{pid}/signal", params(Pid),
    request_body = Signal, responses((status = 204)))]
async fn signal_command(
    access: Access,
    Path(Pid { pid }): Path<Pid>,
    Json(Signal { signal }): Json<Signal>,
) -> Result<StatusCode> {
    access.process(pid).await?.signal(signal).map(|()| StatusCode::NO_CONTENT)
}

/// Resizes a command's terminal.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{pid}/resize", params(Pid),
    request_body = Size, responses((status = 204)))]
async fn resize_terminal(
    access: Access,
    Path(Pid { pid }): Path<Pid>,
    Json(size): Json<Size>,
) -> Result<StatusCode> {
    access.process(pid).await?.resize(size).map(|()| StatusCode::NO_CONTENT)
}
