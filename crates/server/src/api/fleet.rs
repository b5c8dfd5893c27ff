//! The pods of a fleet.

use axum::extract::State;
use bulkhead_fleet::{Member, Phase};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::http::{Json, Shared};
use crate::manager::Caller;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_pods))
}

#[derive(Serialize, ToSchema)]
struct Pods {
    pods: Vec<Pod>,
}

#[derive(Serialize, ToSchema)]
struct Pod {
    name: String,
    /// `ready`, `unfit`, `draining`, `stopped` or `down`.
    state: &'static str,
    /// Why it takes no new sandbox.
    reason: Option<String>,
    sandboxes: usize,
    max_sandboxes: usize,
    /// The part of its memory that is in use, from 0 to 1.
    memory_in_use: f32,
    /// It is the same on pods with the same policy and the same values for its secrets.
    policy_digest: String,
    /// It rises with each change of the tokens that the pod has heard of.
    tokens_revision: i64,
}

impl Pod {
    fn of(Member { name, notice, alive, .. }: Member) -> Self {
        let state = match notice.phase {
            Phase::Stopped => "stopped",
            _ if !alive => "down",
            Phase::Ready => "ready",
            Phase::Unfit => "unfit",
            Phase::Draining => "draining",
        };
        Self {
            name,
            state,
            reason: notice.reason.clone(),
            sandboxes: notice.load.sandboxes,
            max_sandboxes: notice.load.max_sandboxes,
            memory_in_use: notice.load.memory,
            policy_digest: notice.policy.clone(),
            tokens_revision: notice.tokens,
        }
    }
}

/// The fleet's pods as this one knows them, for an operator. A server alone has none.
#[utoipa::path(get, path = "/v1/pods", responses((status = 200, body = Pods)))]
async fn list_pods(State(manager): State<Shared>, caller: Caller) -> Result<Json<Pods>> {
    caller.require_operator()?;
    let members = manager.fleet.iter().flat_map(|it| it.members.all());
    Ok(Json(Pods { pods: members.map(Pod::of).collect() }))
}
