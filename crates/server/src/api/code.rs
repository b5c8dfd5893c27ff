//! Code, and the contexts that keep its variables.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;
use bulkhead_plan::code::{Language, Verdict};
use bulkhead_tools::code::Output;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::lines::{self, Line};
use crate::error::{Kind, Result, quoted};
use crate::http::{Json, Path};
use crate::manager::{Access, CodeEvent, ContextInfo, NewCell};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(run_code))
        .routes(routes!(create_context, list_contexts))
        .routes(routes!(remove_context))
        .routes(routes!(interrupt_context))
        .routes(routes!(restart_context))
}

fn language(name: Option<&str>) -> Result<Language> {
    let name = name.unwrap_or("python");
    let unknown = || format!("{} is not python, javascript or bash", quoted(name));
    Language::named(name).ok_or_else(|| Kind::BadRequest.because(unknown()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Cell {
    #[schema(example = "6 * 7")]
    code: String,
    /// `python`, `javascript` or `bash`. The default is Python, and a context has its own.
    language: Option<String>,
    /// Without one, the language's default context.
    context: Option<String>,
    /// The code is then interrupted.
    timeout_ms: Option<u64>,
}

/// Runs code, and streams its output. A client that leaves interrupts it.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/code", request_body = Cell,
    responses((status = 200, body = Line, content_type = "application/x-ndjson")))]
async fn run_code(access: Access, Json(cell): Json<Cell>) -> Result<Response> {
    let (language, timeout) =
        (language(cell.language.as_deref())?, cell.timeout_ms.map(Duration::from_millis));
    let cell = NewCell { code: cell.code, context: cell.context, language, timeout };
    Ok(lines::respond(None, access.run_code(cell).await?, |event| match event {
        CodeEvent::Output(Output::Stdout(bytes)) => Line::stdout(&bytes),
        CodeEvent::Output(Output::Stderr(bytes)) => Line::stderr(&bytes),
        CodeEvent::Output(Output::Display(data)) => Line::Display { data },
        CodeEvent::Output(_) => Line::Ping,
        CodeEvent::Done(Verdict { exit, value, error, notes, fatal, .. }, usage) => {
            Line::Result { code: exit.code, reason: exit.reason, value, error, fatal, notes, usage }
        }
        CodeEvent::Lost(error) => Line::lost(&error),
    }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewContext {
    language: Option<String>,
    /// Its working directory.
    folder: Option<String>,
}

/// Makes a context with no variables.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/contexts", request_body = NewContext,
    responses((status = 201, body = ContextInfo)))]
async fn create_context(
    access: Access,
    Json(new): Json<NewContext>,
) -> Result<(StatusCode, Json<ContextInfo>)> {
    let made = access.new_context(language(new.language.as_deref())?, new.folder).await?;
    Ok((StatusCode::CREATED, Json(made)))
}

#[derive(Serialize, ToSchema)]
struct Contexts {
    contexts: Vec<ContextInfo>,
}

/// Its contexts.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/contexts", responses((status = 200, body = Contexts)))]
async fn list_contexts(access: Access) -> Result<Json<Contexts>> {
    Ok(Json(Contexts { contexts: access.contexts().await? }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Named {
    context: String,
}

/// Ends a context.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/contexts/{context}", params(Named),
    responses((status = 204)))]
async fn remove_context(access: Access, Path(named): Path<Named>) -> Result<StatusCode> {
    access.remove_context(&named.context).await.map(|()| StatusCode::NO_CONTENT)
}

/// Interrupts its running code. The variables stay.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/contexts/{context}/interrupt", params(Named),
    responses((status = 204)))]
async fn interrupt_context(access: Access, Path(named): Path<Named>) -> Result<StatusCode> {
    access.interrupt(&named.context).await.map(|()| StatusCode::NO_CONTENT)
}

/// Drops its variables.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/contexts/{context}/restart", params(Named),
    responses((status = 204)))]
async fn restart_context(access: Access, Path(named): Path<Named>) -> Result<StatusCode> {
    access.restart_context(&named.context).await.map(|()| StatusCode::NO_CONTENT)
}
