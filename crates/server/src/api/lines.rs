//! The lines of a streamed answer.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulkhead_plan::code::{Bundle, Failure};
use bulkhead_plan::report::Reason;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::sync::mpsc::Receiver;
use utoipa::ToSchema;

use super::Problem;
use crate::error::Error;
use crate::manager::Usage;

/// Proxies close a stream that is quiet for longer.
const PING: Duration = Duration::from_secs(15);

/// One line of a stream. The last is `exit`, `result` or `error`. Skip a type that you do not know.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum Line {
    /// A command's process id inside, or 0 if it could not start.
    Start {
        pid: u32,
    },
    /// Also all that a terminal shows.
    Stdout {
        data: String,
    },
    Stderr {
        data: String,
    },
    /// A figure or a table, by media type.
    Display {
        #[schema(value_type = std::collections::BTreeMap<String, String>)]
        data: Bundle,
    },
    Ping,
    Exit {
        code: u8,
        #[schema(value_type = String)]
        reason: Reason,
        notes: Vec<String>,
        usage: Usage,
    },
    Result {
        code: u8,
        #[schema(value_type = String)]
        reason: Reason,
        /// The last expression's value, by media type.
        #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
        value: Option<Bundle>,
        /// `name`, `message` and `traceback`.
        #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
        error: Option<Failure>,
        /// Whether the context's variables were lost.
        fatal: bool,
        notes: Vec<String>,
        usage: Usage,
    },
    /// The stream ends early: the sandbox is gone, or the server is stopping.
    Error(Problem),
}

impl Line {
    pub fn stdout(bytes: &[u8]) -> Self {
        Self::Stdout { data: BASE64_STANDARD.encode(bytes) }
    }

    pub fn stderr(bytes: &[u8]) -> Self {
        Self::Stderr { data: BASE64_STANDARD.encode(bytes) }
    }

    pub fn lost(error: &Error) -> Self {
        Self::Error(Problem::of(error))
    }
}

pub(super) fn respond<T: Send + 'static>(
    first: Option<Line>,
    events: Receiver<T>,
    line: fn(T) -> Line,
) -> Response {
    let rest = stream::unfold(events, move |mut events| async move {
        match tokio::time::timeout(PING, events.recv()).await {
            Ok(event) => event.map(|event| (line(event), events)),
            Err(_) => Some((Line::Ping, events)),
        }
    });
    let text = |line| Ok::<_, Infallible>(serde_json::to_string(&line).unwrap_or_default() + "\n");
    let body = Body::from_stream(stream::iter(first).chain(rest).map(text));
    ([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response()
}
