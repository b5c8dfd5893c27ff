//! The code interpreter: `/execute`, which streams lines of JSON, and `/contexts`.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bulkhead_plan::code::{Bundle, Language, PLAIN_TEXT, Verdict};
use bulkhead_plan::report::Reason;
use bulkhead_tools::code::Output;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep_until};

use super::input;
use crate::db::now_ms;
use crate::error::{Kind, Result, quoted};
use crate::http::{Json, Path, Shared};
use crate::manager::{Access, CodeEvent, ContextInfo, HOME, Manager, NewCell, Pass};

/// Jupyter gathers output for this long, so programs expect a short cell's in one piece.
const GATHER: Duration = Duration::from_millis(200);
const MAX_GATHERED: usize = 1 << 20;
/// E2B's names for the forms of a result.
const FORMS: [(&str, &str); 12] = [
    (PLAIN_TEXT, "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("text/latex", "latex"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("e2b/data", "data"),
    ("e2b/chart", "chart"),
];

#[derive(Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

fn language(name: Option<&str>) -> Result<Language> {
    let name = name.map(str::trim).filter(|it| !it.is_empty()).unwrap_or("python");
    let known = "this server runs python, javascript and bash";
    Language::named(name)
        .ok_or_else(|| Kind::BadRequest.because(format!("cannot run {}: {known}", quoted(name))))
}

pub async fn execute(State(manager): State<Shared>, parts: Parts, body: Body) -> Result<Response> {
    let access = input::inside(&manager, &parts)?;
    let Execute { code, context_id: context, language: name, env_vars } = input::json(body).await?;
    let language = match (&context, &name) {
        (Some(_), Some(_)) => Kind::BadRequest.fail("give a context or a language, not both")?,
        (Some(id), None) => access.context(id).await?.language,
        (None, name) => language(name.as_deref())?,
    };
    let new = NewCell { code, context, language, timeout: None };
    let running = access.run_adjusted(new, |cell| {
        cell.env = env_vars.unwrap_or_default();
        cell.prelude = (language == Language::Python).then(|| include_str!("notebook.py").into());
    });
    let (number, events) = running.await?;

    let state = Some((access, events, Teller::new(language)));
    let rest = stream::unfold(state, |state| async move {
        let (access, mut events, mut teller) = state?;
        let due = teller.due;
        let messages = tokio::select! {
            biased;
            error = super::cut_off(&access) => Err(error),
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                Ok(teller.flush(false))
            }
            event = events.recv() => teller.tell(event?),
        };
        // When the answer breaks off, the SDKs ask whether the sandbox still runs.
        Some(match messages {
            Ok(messages) => (Ok(messages), Some((access, events, teller))),
            Err(error) => (Err(io::Error::other(error)), None),
        })
    });
    let first = vec![json!({"type": "number_of_executions", "execution_count": number})];
    let lines = stream::iter([Ok(first)])
        .chain(rest)
        .map(|messages| messages.map(|all| all.iter().map(line).collect::<String>()));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

/// Python's clients also split lines at these characters.
fn line(message: &Value) -> String {
    let escape = |text: String, it: char| text.replace(it, &format!("\\u{:04x}", it as u32));
    ['\u{85}', '\u{2028}', '\u{2029}'].into_iter().fold(format!("{message}\n"), escape)
}

/// Turns one cell's events into E2B's messages.
struct Teller {
    language: Language,
    /// Standard output and error that have not been told, and when they must be.
    waiting: [Vec<u8>; 2],
    due: Option<Instant>,
}

impl Teller {
    fn new(language: Language) -> Self {
        Self { language, waiting: Default::default(), due: None }
    }

    fn tell(&mut self, event: CodeEvent) -> Result<Vec<Value>> {
        let end = || Some(json!({"type": "end_of_execution"}));
        let next = match event {
            CodeEvent::Output(Output::Stdout(bytes)) => return Ok(self.gather(0, &bytes)),
            CodeEvent::Output(Output::Stderr(bytes)) => return Ok(self.gather(1, &bytes)),
            CodeEvent::Output(Output::Display(forms)) => vec![Some(result(forms, false))],
            CodeEvent::Output(_) => Vec::new(),
            CodeEvent::Done(mut verdict, _) => {
                let value = verdict.value.take().map(|forms| result(forms, true));
                vec![value, self.failure(verdict), end()]
            }
            CodeEvent::Lost(error) if error.kind == Kind::NoSandbox => return Err(error),
            CodeEvent::Lost(error) => {
                vec![Some(failure("SandboxError", &error.message, "")), end()]
            }
        };
        Ok(self.flush(true).into_iter().chain(next.into_iter().flatten()).collect())
    }

    fn gather(&mut self, which: usize, bytes: &[u8]) -> Vec<Value> {
        self.waiting[which].extend(bytes);
        self.due.get_or_insert_with(|| Instant::now() + GATHER);
        if self.waiting[which].len() < MAX_GATHERED { Vec::new() } else { self.flush(false) }
    }

    /// Unless it is to tell `all`, what may be the start of a character goes on waiting.
    fn flush(&mut self, all: bool) -> Vec<Value> {
        self.due = None;
        let nanos = now_ms().saturating_mul(1_000_000);
        let streams = ["stdout", "stderr"].into_iter().zip(&mut self.waiting);
        let messages = streams.filter_map(|(kind, waiting)| {
            let tail =
                waiting.utf8_chunks().last().filter(|_| !all).map_or(0, |it| it.invalid().len());
            let bytes = Vec::from_iter(waiting.drain(..waiting.len() - tail));
            let text = String::from_utf8_lossy(&bytes);
            (!text.is_empty()).then(|| json!({"type": kind, "text": text, "timestamp": nanos}))
        });
        messages.collect()
    }

    fn failure(&self, verdict: Verdict) -> Option<Value> {
        let Verdict { exit, error, notes, fatal, .. } = verdict;
        let notes = notes.join("\n");
        if let Some(error) = error {
            return Some(failure(&error.name, &error.message, &(error.traceback + &notes)));
        }
        let (name, value) = match exit.reason {
            Reason::Exited if exit.code == 0 => return None,
            Reason::Exited if self.language == Language::Bash => ("", exit.code.to_string()),
            Reason::Exited => ("SystemExit", exit.code.to_string()),
            _ if fatal => {
                ("ContextRestarting", format!("the interpreter ended with {}", exit.code))
            }
            _ => ("ExecutionAborted", format!("the code ended with {}", exit.code)),
        };
        Some(failure(name, &value, &notes))
    }
}

fn failure(name: &str, value: &str, traceback: &str) -> Value {
    json!({"type": "error", "name": name, "value": value, "traceback": traceback})
}

fn result(forms: Bundle, is_main: bool) -> Value {
    let (mut message, mut extra) =
        (json!({"type": "result", "is_main_result": is_main}), Map::new());
    for (kind, text) in forms {
        let is_json = kind.ends_with("json") || kind.starts_with("e2b/");
        let parsed = is_json.then(|| serde_json::from_str(&text).ok()).flatten();
        // E2B gives a string without its quotes.
        let bare = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
        let bare = bare('\'').or_else(|| bare('"')).filter(|_| kind == PLAIN_TEXT);
        let value = parsed.unwrap_or_else(|| bare.unwrap_or(&text).into());
        match FORMS.iter().find(|(known, _)| *known == kind) {
            Some((_, name)) => message[name] = value,
            None => _ = extra.insert(kind, value),
        }
    }
    message["extra"] = extra.into();
    message
}

/// For these calls, the present SDKs send only the token of the sandbox's ports.
fn keeper_of_contexts(manager: &Manager, parts: &Parts) -> Result<Access> {
    match parts.headers.contains_key(input::ACCESS_TOKEN) {
        true => input::inside(manager, parts),
        false => input::by_pass(manager, parts, Pass::Traffic, input::TRAFFIC_TOKEN),
    }
}

fn described(context: &ContextInfo) -> Value {
    let cwd = context.folder.as_deref().unwrap_or(HOME);
    json!({"id": context.id, "language": context.language.name(), "cwd": cwd})
}

pub async fn contexts(State(manager): State<Shared>, parts: Parts) -> Result<Json<Vec<Value>>> {
    let all = keeper_of_contexts(&manager, &parts)?.contexts().await?;
    Ok(Json(all.iter().map(described).collect()))
}

pub async fn new_context(
    State(manager): State<Shared>,
    parts: Parts,
    body: Body,
) -> Result<Json<Value>> {
    let access = keeper_of_contexts(&manager, &parts)?;
    let NewContext { language: name, cwd } = input::json(body).await?;
    let made = access.new_context(language(name.as_deref())?, input::folder(cwd)).await?;
    Ok(Json(described(&made)))
}

pub async fn restart(
    State(manager): State<Shared>,
    Path(id): Path<String>,
    parts: Parts,
) -> Result<StatusCode> {
    keeper_of_contexts(&manager, &parts)?.restart_context(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn remove(
    State(manager): State<Shared>,
    Path(id): Path<String>,
    parts: Parts,
) -> Result<StatusCode> {
    keeper_of_contexts(&manager, &parts)?.remove_context(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_never_cut_within_a_character() {
        let bytes = [&b"\xff"[..], "a€😀".as_bytes(), b"\xe2\x82"].concat();
        for size in 1..=bytes.len() {
            let mut teller = Teller::new(Language::Python);
            let mut told = Vec::new();
            for chunk in bytes.chunks(size) {
                assert!(teller.gather(0, chunk).is_empty());
                told.extend(teller.flush(false));
            }
            told.extend(teller.flush(true));
            let text: String = told.iter().map(|it| it["text"].as_str().unwrap()).collect();
            assert_eq!(text, "\u{fffd}a€😀\u{fffd}");
        }
    }
}
