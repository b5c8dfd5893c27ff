//! Version 1 of our own HTTP API. Its OpenAPI document is made from the same handlers.

mod code;
mod commands;
mod files;
mod fleet;
mod lines;
mod network;
mod sandboxes;
mod snapshots;
mod tools;
mod usage;

use axum::Router;
use axum::http::header;
use axum::middleware::from_extractor_with_state;
use axum::routing::get;
use bytes::Bytes;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;

use crate::error::Error;
use crate::http::Shared;
use crate::manager::{Caller, Grouping};

pub type Routes = OpenApiRouter<Shared>;

/// Sandboxes for AI agents. Streams are lines of JSON, and bytes in JSON are in base64.
#[derive(OpenApi)]
#[openapi(
    info(title = "Bulkhead", version = "1", license(name = "Apache-2.0")),
    components(schemas(Failure, Grouping, sandboxes::State, usage::Format))
)]
struct Document;

/// The body of every error.
#[derive(Serialize, ToSchema)]
pub struct Failure {
    error: Problem,
}

#[derive(Serialize, ToSchema)]
struct Problem {
    /// Such as `forbidden`, `no_sandbox`, `not_found`, `paused`, `quota` or `rate_limited`.
    code: &'static str,
    message: String,
}

impl Problem {
    fn of(error: &Error) -> Self {
        Self { code: error.kind.status_and_code().1, message: error.message.clone() }
    }
}

impl Failure {
    pub fn of(error: &Error) -> Self {
        Self { error: Problem::of(error) }
    }
}

/// Raw bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
struct Binary(#[expect(dead_code, reason = "it only has a schema")] Vec<u8>);

pub fn routes(manager: &Shared) -> Router<Shared> {
    let (router, document) = Routes::with_openapi(Document::openapi())
        .merge(sandboxes::routes())
        .merge(commands::routes())
        .merge(files::routes())
        .merge(code::routes())
        .merge(snapshots::routes())
        .merge(network::routes())
        .merge(tools::routes())
        .merge(crate::dashboard::routes())
        .merge(usage::routes())
        .merge(fleet::routes())
        .split_for_parts();
    let document = Bytes::from(complete(json!(document)).to_string());
    let show = async move || ([(header::CONTENT_TYPE, "application/json")], document);
    // No route here can forget to ask for a token.
    let authenticate = from_extractor_with_state::<Caller, _>(manager.clone());
    router.route("/v1/openapi.json", get(show)).route_layer(authenticate)
}

/// Adds what all operations share: the token, the errors, and the sandbox's id.
fn complete(mut document: Value) -> Value {
    document["components"]["securitySchemes"] =
        json!({"token": {"type": "http", "scheme": "bearer"}});
    document["security"] = json!([{"token": []}]);
    let failure = json!({"application/json": {"schema": {"$ref": "#/components/schemas/Failure"}}});
    let id = json!({"name": "id", "in": "path", "required": true, "schema": {"type": "string"}});
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for operation in item.as_object_mut().into_iter().flat_map(|it| it.values_mut()) {
            operation["responses"]["default"] = json!({
                "description": "An error. With 429 and 503, `Retry-After` says when to try again.",
                "content": failure,
            });
            let own = operation["parameters"].as_array().into_iter().flatten();
            let own = own.filter(|it| it["name"] != "id" || it["in"] != "path").cloned();
            let all = path.contains("{id}").then(|| id.clone()).into_iter().chain(own);
            operation["parameters"] = all.collect();
        }
    }
    document
}
