//! Templates and snapshots. A template's name is that of a snapshot, or of a stored image.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Page;
use crate::error::{Error, Kind, Result, quoted};
use crate::http::{Json, Path, Query, Shared};
use crate::manager::{Access, Caller, Listing, Manager, NewSandbox, Snapshot};

pub const BASE: &str = "base";
/// The SDKs' defaults. They mean the policy's own root, unless the operator has mapped them.
const DEFAULTS: [&str; 2] = [BASE, "code-interpreter-v1"];

#[derive(Deserialize)]
pub struct Named {
    name: Option<String>,
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
}

/// E2B's tag for a name that has none.
fn untagged(name: &str) -> &str {
    name.strip_suffix(":default").unwrap_or(name)
}

pub async fn resolve(manager: &Manager, caller: &Caller, template: &str) -> Result<NewSandbox> {
    let name = untagged(template);
    let of_operator =
        || match DEFAULTS.contains(&name) && !manager.settings.templates.contains_key(name) {
            true => Some(NewSandbox::default()),
            false => manager
                .stored_image(name)
                .ok()
                .map(|_| NewSandbox { image: Some(name.into()), ..Default::default() }),
        };
    // In a fleet, a plain start must not wait for the store or for other pods.
    if let Some(new) = manager.fleet.as_ref().and_then(|_| of_operator()) {
        return Ok(new);
    }
    match manager.snapshot(caller, name).await {
        Ok(snapshot) => Ok(NewSandbox { snapshot: Some(snapshot.name), ..Default::default() }),
        Err(error) if error.kind != Kind::NotFound => Err(error),
        Err(_) => of_operator().ok_or_else(|| {
            Kind::NotFound.because(format!(
                "the template {} is neither a snapshot of this tenant's nor an image of this \
                 server's; its operator adds one with `bulkhead image pull` or `bulkhead image build`",
                quoted(template)
            ))
        }),
    }
}

fn described(snapshot: &Snapshot) -> Value {
    json!({"snapshotID": snapshot.name, "names": [snapshot.name]})
}

/// A name that is taken passes to the new snapshot.
pub async fn take(access: Access, Json(named): Json<Named>) -> Result<impl IntoResponse> {
    let snapshot =
        access.snapshot(named.name.as_deref().map(untagged).map(Into::into), true).await?;
    Ok((StatusCode::CREATED, Json(described(&snapshot))))
}

pub async fn list(
    State(manager): State<Shared>,
    caller: Caller,
    Query(Named { name, sandbox }): Query<Named>,
    Query(page): Query<Page>,
) -> Result<Response> {
    let Listing { snapshots: mut all, unanswered } = manager.snapshots(&caller).await?;
    all.retain(|it| {
        name.as_deref().is_none_or(|name| it.name == untagged(name))
            && sandbox.as_ref().is_none_or(|id| it.sandbox == *id)
    });
    let newest = (1..).zip(all.iter().rev()).skip(page.next_token.unwrap_or(0).max(0) as usize);
    Ok((unanswered, page.of(&Vec::from_iter(newest), |(place, it)| (*place, described(it))))
        .into_response())
}

pub async fn remove(
    State(manager): State<Shared>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    manager.remove_snapshot(&caller, untagged(&name)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn exists(
    State(manager): State<Shared>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    resolve(&manager, &caller, &name)
        .await
        .map(|_| Json(json!({"templateID": name, "public": false})))
}

/// For building templates, and for E2B's volumes and secrets.
pub async fn lacking(_: Caller) -> Error {
    Kind::BadRequest.because(
        "this server builds no templates, and has none of E2B's volumes or secrets; its operator \
         uses `bulkhead image build`, `--volume` and `--secret`",
    )
}
