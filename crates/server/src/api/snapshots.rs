//! A tenant's snapshots.

use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::sandboxes::Sandbox;
use crate::error::Result;
use crate::fleet::Unanswered;
use crate::http::{Json, Path, Shared};
use crate::manager::{Access, Caller, Listing, Snapshot};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(take_snapshot))
        .routes(routes!(restore_snapshot))
        .routes(routes!(list_snapshots))
        .routes(routes!(remove_snapshot))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    /// Without one it gets a random name.
    name: Option<String>,
}

#[derive(Deserialize, ToSchema, IntoParams)]
#[into_params(parameter_in = Path)]
struct SnapshotName {
    name: String,
}

/// Records its files, and in a microVM its memory too. It goes on running.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/snapshots", request_body = NewSnapshot,
    responses((status = 201, body = Snapshot)))]
async fn take_snapshot(
    access: Access,
    Json(new): Json<NewSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    access.snapshot(new.name, false).await.map(|taken| (StatusCode::CREATED, Json(taken)))
}

/// Kills its processes, and replaces its files by those of a snapshot.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/restore", request_body = SnapshotName,
    responses((status = 200, body = Sandbox)))]
async fn restore_snapshot(
    access: Access,
    Json(named): Json<SnapshotName>,
) -> Result<Json<Sandbox>> {
    access.restore(&named.name).await.map(|()| Json(Sandbox::of(&access)))
}

/// The tenant's snapshots, oldest first.
#[utoipa::path(get, path = "/v1/snapshots", responses((status = 200, body = Listing)))]
async fn list_snapshots(
    State(manager): State<Shared>,
    caller: Caller,
) -> Result<(Unanswered, Json<Listing>)> {
    manager.snapshots(&caller).await.map(|it| (it.unanswered.clone(), Json(it)))
}

/// Removes a snapshot. Sandboxes that were made from it keep their files.
#[utoipa::path(delete, path = "/v1/snapshots/{name}", params(SnapshotName), responses((status = 204)))]
async fn remove_snapshot(
    State(manager): State<Shared>,
    caller: Caller,
    Path(named): Path<SnapshotName>,
) -> Result<StatusCode> {
    manager.remove_snapshot(&caller, &named.name).await.map(|()| StatusCode::NO_CONTENT)
}
