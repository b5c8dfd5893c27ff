//! Changes under review. A server's sandboxes have no workspace, so these are the operator's own,
//! made on the command line.

use std::time::UNIX_EPOCH;

use axum::extract::State;
use bulkhead_plan::WorkspaceMode;
use bulkhead_runtime::kept::{self, Difference, Kept};
use bulkhead_runtime::store::review::Style;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::api::Routes;
use crate::error::{Kind, Result, quoted};
use crate::http::{Json, Path, Shared};
use crate::manager::{Caller, blocking};

const MAX_CHANGES: usize = 1000;
/// A larger file gets no patch. Nor does any, once those of one answer have reached the total.
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_TOTAL_BYTES: usize = 4 << 20;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_reviews)).routes(routes!(get_review))
}

#[derive(Serialize, ToSchema)]
struct Reviews {
    reviews: Vec<Review>,
}

#[derive(Serialize, ToSchema)]
struct Review {
    name: String,
    workspace: String,
    /// As `bulkhead ls` has it.
    #[schema(value_type = String)]
    state: kept::State,
    created_ms: u64,
}

fn under_review(kept: &Kept) -> Option<Review> {
    let info = kept.info().ok()?;
    let workspace = info.plan.workspace.filter(|it| it.mode == WorkspaceMode::Review)?;
    Some(Review {
        name: kept.name().into(),
        workspace: workspace.path.to_string_lossy().into(),
        state: info.state,
        created_ms: info.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
    })
}

/// The sandboxes of this host that were made with `--workspace-mode review`. For operators.
#[utoipa::path(get, path = "/v1/reviews", responses((status = 200, body = Reviews)))]
async fn list_reviews(State(manager): State<Shared>, caller: Caller) -> Result<Json<Reviews>> {
    caller.require_operator()?;
    blocking(move || {
        let all = Kept::all(&manager.settings.options)?;
        let own = all.iter().filter(|it| manager.find(it.name()).is_none());
        Ok(Json(Reviews { reviews: own.filter_map(under_review).collect() }))
    })
    .await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Named {
    name: String,
}

#[derive(Serialize, ToSchema)]
struct Diff {
    workspace: String,
    /// Each is as in `bulkhead diff --json`, with its `patch`, which is null if it is too large.
    #[schema(value_type = Vec<Object>)]
    changes: Vec<Value>,
    /// Changes beyond the first 1,000. Conflicts and files that the host runs come first.
    omitted: usize,
    /// Changes to git's own files, such as commits, which are only counted.
    git_files: usize,
}

/// What `bulkhead diff` shows. For operators.
#[utoipa::path(get, path = "/v1/reviews/{name}", params(Named), responses((status = 200, body = Diff)))]
async fn get_review(
    State(manager): State<Shared>,
    caller: Caller,
    Path(Named { name }): Path<Named>,
) -> Result<Json<Diff>> {
    caller.require_operator()?;
    blocking(move || {
        let kept = Kept::at(&name, &manager.settings.options).ok();
        let unknown =
            || Kind::NotFound.because(format!("nothing named {} is under review", quoted(&name)));
        diff(&kept.filter(|it| under_review(it).is_some()).ok_or_else(unknown)?).map(Json)
    })
    .await
}

fn diff(kept: &Kept) -> Result<Diff> {
    let pending = kept.pending()?;
    let (gits, changes): (Vec<_>, Vec<_>) =
        pending.changes.iter().partition(|it| pending.is_routine(it));
    let mut differences = pending.differences(&changes)?;
    differences.retain(|it| !it.is_implied);
    // A flood of changes must not push out those that need a closer look.
    differences.sort_by_key(|it| !(it.run_by_host || it.is_in_conflict()));
    let mut bytes = 0;
    let describe = |it: &Difference<'_>| {
        let (change, from) = (it.paired.change, it.paired.from.map(|(from, _)| from));
        let mut sides = [&from.unwrap_or(change).old, &change.new].into_iter().flatten();
        let fits = bytes < MAX_TOTAL_BYTES && sides.all(|side| side.len <= MAX_FILE_BYTES);
        let patch = fits.then(|| pending.review.patch(it.paired, Style::Readable)).transpose();
        let patch = patch.map_err(bulkhead_runtime::Error::from)?;
        bytes += patch.as_ref().map_or(0, Vec::len);
        let mut entry = it.to_json();
        entry["patch"] = patch.as_deref().map(String::from_utf8_lossy).into();
        Ok(entry)
    };
    Ok(Diff {
        workspace: pending.workspace.to_string_lossy().into(),
        changes: differences.iter().take(MAX_CHANGES).map(describe).collect::<Result<_>>()?,
        omitted: differences.len().saturating_sub(MAX_CHANGES),
        git_files: gits.len(),
    })
}
