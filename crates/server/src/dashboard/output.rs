//! A look at a command's output that takes nothing from its listeners, and never holds it up.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::api::Routes;
use crate::error::Result;
use crate::http::{Json, Path};
use crate::manager::Access;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_tail))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Pid {
    pid: u32,
}

#[derive(Serialize, ToSchema)]
struct Tail {
    /// Both streams together. Bytes that are not UTF-8 are replaced.
    text: String,
}

/// The last 8 KiB that a command wrote, whether or not a client was sent them.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands/{pid}/tail", params(Pid),
    responses((status = 200, body = Tail)))]
async fn get_tail(access: Access, Path(Pid { pid }): Path<Pid>) -> Result<Json<Tail>> {
    Ok(Json(Tail { text: String::from_utf8_lossy(&access.process(pid).await?.tail()).into() }))
}
