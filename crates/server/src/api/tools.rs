//! The tools that a model calls, as MCP has them.

use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::IntoResponse;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{Binary, Routes};
use crate::error::Result;
use crate::http::{Json, Path};
use crate::manager::Access;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_tools)).routes(routes!(call_tool)).routes(routes!(get_screen))
}

#[derive(Serialize, ToSchema)]
struct Tools {
    tools: Vec<Tool>,
}

#[derive(Serialize, ToSchema)]
struct Tool {
    name: &'static str,
    description: String,
    /// The JSON Schema of its input.
    #[schema(value_type = Object)]
    schema: Value,
}

/// The tools that are granted.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/tools", responses((status = 200, body = Tools)))]
async fn list_tools(access: Access) -> Json<Tools> {
    let tools = access.tools().into_iter();
    let tools =
        tools.map(|it| Tool { name: it.name, description: it.description, schema: it.schema });
    Json(Tools { tools: tools.collect() })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Named {
    #[param(example = "bash")]
    name: String,
}

/// The fields of a `tool_result` block.
#[derive(Serialize, ToSchema)]
struct Answer {
    /// `text` and `image` blocks.
    #[schema(value_type = Vec<Object>)]
    content: Value,
    is_error: bool,
}

/// Calls a tool with a model's input. A client that leaves cancels the call.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/tools/{name}", params(Named), request_body = Object,
    responses((status = 200, body = Answer)))]
async fn call_tool(
    access: Access,
    Path(Named { name }): Path<Named>,
    Json(input): Json<Value>,
) -> Result<Json<Answer>> {
    let answer = access.call_tool(&name, input).await?;
    Ok(Json(Answer { content: json!(answer.content), is_error: answer.is_error }))
}

/// A picture of the desktop. It starts and wakes nothing: with no desktop running, it is a 404.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/screen",
    responses((status = 200, body = Binary, content_type = "image/png")))]
async fn get_screen(access: Access) -> Result<impl IntoResponse> {
    let png = Bytes::from_owner(access.screen().await?);
    Ok(([(CONTENT_TYPE, "image/png"), (CACHE_CONTROL, "no-store")], png))
}
