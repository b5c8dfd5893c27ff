//! A sandbox's host rules, and the addresses of its ports.

use axum::Extension;
use bulkhead_plan::Tool;
use bulkhead_plan::host::HostRule;
use bulkhead_runtime::rules::{self, Change};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use crate::error::{Kind, Result};
use crate::http::{Json, Origin, Path, ports};
use crate::manager::{Access, Pass};

const MAX_RULES: usize = 1024;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_rules, change_rules)).routes(routes!(get_port))
}

/// Reads rules and presets as `--allow` does.
pub fn host_rules(texts: &[String]) -> Result<Vec<HostRule>> {
    if texts.len() > MAX_RULES {
        return Kind::TooLarge.fail(format!("a list may have {MAX_RULES} rules"));
    }
    let rules: Result<Vec<_>, _> = texts.iter().map(|it| bulkhead_policy::host_rules(it)).collect();
    rules.map(|it| it.concat()).map_err(|problem| Kind::BadRequest.because(problem))
}

#[derive(Serialize, ToSchema)]
struct Rules {
    allow: Vec<String>,
    deny: Vec<String>,
}

fn shown(rules: rules::Rules) -> Json<Rules> {
    let texts = |rules: Vec<HostRule>| rules.iter().map(ToString::to_string).collect();
    Json(Rules { allow: texts(rules.allow), deny: texts(rules.deny) })
}

/// The hosts that it may dial now.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/rules", responses((status = 200, body = Rules)))]
async fn get_rules(access: Access) -> Result<Json<Rules>> {
    access.rules().await.map(shown)
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Changes {
    allow: Vec<String>,
    deny: Vec<String>,
    remove_allow: Vec<String>,
    remove_deny: Vec<String>,
}

/// Changes its rules at once, within the token's ceiling. An operator may go beyond it.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/rules", request_body = Changes,
    responses((status = 200, body = Rules)))]
async fn change_rules(access: Access, Json(asked): Json<Changes>) -> Result<Json<Rules>> {
    let read = |texts: &[String], change: fn(HostRule) -> Change| {
        host_rules(texts).map(|rules| rules.into_iter().map(change).collect::<Vec<_>>())
    };
    // What narrows comes first, so that a failure halfway never leaves more open than asked.
    let changes = [
        read(&asked.deny, Change::Deny)?,
        read(&asked.remove_allow, Change::RemoveAllow)?,
        read(&asked.allow, Change::Allow)?,
        read(&asked.remove_deny, Change::RemoveDeny)?,
    ];
    access.change_rules(changes.concat()).await.map(shown)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Number {
    #[param(minimum = 1, maximum = 65535)]
    port: u16,
}

#[derive(Serialize, ToSchema)]
struct Port {
    /// For a browser. It carries the token, which a cookie then takes over.
    url: String,
    /// For the `Host` header of a request to this server.
    host: String,
    /// For the `X-Bulkhead-Token` header. It opens this sandbox's ports and nothing else.
    token: String,
}

/// Where an HTTP server inside can be reached.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/ports/{port}", params(Number),
    responses((status = 200, body = Port)))]
async fn get_port(
    access: Access,
    Extension(origin): Extension<Origin>,
    Path(Number { port }): Path<Number>,
) -> Result<Json<Port>> {
    if port == 0 {
        return Kind::BadRequest.fail("a port is from 1 to 65535");
    }
    access.permit(Tool::Bash).await?;
    let (host, token) =
        (format!("{port}-{}.{}", access.id(), origin.domain), access.pass(Pass::Ports)?);
    Ok(Json(Port {
        url: format!("{}://{host}/?{}={token}", origin.scheme, ports::PASS),
        host,
        token,
    }))
}
