//! A sandbox's files. Every path is one inside it, and a relative one starts where commands do.

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{Binary, Routes};
use crate::error::Result;
use crate::http::{Json, Query, body_chunks};
use crate::manager::{Access, Entry};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(read_file, write_file, remove_file))
        .routes(routes!(list_files))
        .routes(routes!(stat_file))
        .routes(routes!(make_folder))
        .routes(routes!(move_file))
}

#[derive(Deserialize, IntoParams, ToSchema)]
#[into_params(parameter_in = Query)]
struct At {
    #[param(example = "notes.txt")]
    path: String,
}

/// Reads a file.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", params(At),
    responses((status = 200, body = Binary, content_type = "application/octet-stream")))]
async fn read_file(access: Access, Query(at): Query<At>) -> Result<impl IntoResponse> {
    let (size, contents) = access.download(&at.path).await?;
    let kind = [(header::CONTENT_TYPE, "application/octet-stream")];
    Ok((kind, [(header::CONTENT_LENGTH, size)], Body::from_stream(contents)))
}

/// Writes a file, and makes its folders.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", params(At),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 200, body = Entry)))]
async fn write_file(access: Access, Query(at): Query<At>, body: Body) -> Result<Json<Entry>> {
    access.upload(&at.path, body_chunks(body, &access.caller)).await.map(Json)
}

/// Removes a file, or a folder with all that is in it.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", params(At), responses((status = 204)))]
async fn remove_file(access: Access, Query(at): Query<At>) -> Result<StatusCode> {
    access.remove_path(&at.path).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Depth {
    /// How many levels to list. The default is 1.
    depth: Option<u32>,
}

#[derive(Serialize, ToSchema)]
struct Entries {
    entries: Vec<Entry>,
}

/// Lists a folder, up to 100,000 entries.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/list", params(At, Depth),
    responses((status = 200, body = Entries)))]
async fn list_files(
    access: Access,
    Query(at): Query<At>,
    Query(Depth { depth }): Query<Depth>,
) -> Result<Json<Entries>> {
    Ok(Json(Entries { entries: access.list(&at.path, depth.unwrap_or(1)).await? }))
}

/// Describes a file, a folder or a link.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/stat", params(At),
    responses((status = 200, body = Entry)))]
async fn stat_file(access: Access, Query(at): Query<At>) -> Result<Json<Entry>> {
    access.stat(&at.path).await.map(Json)
}

/// Makes a folder and its parents, unless it exists.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/mkdir", request_body = At,
    responses((status = 200, body = Entry)))]
async fn make_folder(access: Access, Json(at): Json<At>) -> Result<Json<Entry>> {
    access.make_folder(&at.path).await.map(|(entry, _)| Json(entry))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Move {
    from: String,
    to: String,
}

/// Moves a file or a folder.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/move", request_body = Move,
    responses((status = 200, body = Entry)))]
async fn move_file(access: Access, Json(Move { from, to }): Json<Move>) -> Result<Json<Entry>> {
    access.rename(&from, &to).await.map(Json)
}
