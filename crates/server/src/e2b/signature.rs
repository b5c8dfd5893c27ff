//! Signed URLs for files. A client makes them itself, from the sandbox's access token.

use std::sync::Arc;

use axum::extract::Query;
use axum::http::request::Parts;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use ring::digest::{Context, SHA256, digest};
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::input;
use crate::db::now_ms;
use crate::error::{Kind, Result};
use crate::manager::{Access, Manager, Pass, blocking};

/// A URL that names no sandbox is tried on each, and anyone can send one. So those take turns.
static SEARCHES: Semaphore = Semaphore::const_new(1);

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Target {
    pub path: Option<String>,
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

/// Whether the `query` of a request for `/files` is signed for one of this server's sandboxes.
pub async fn is_signed_here(manager: &Arc<Manager>, method: &str, query: &str) -> bool {
    let url = format!("/?{query}").parse().unwrap_or_default();
    let Ok(Query(target)) = Query::<Target>::try_from_uri(&url) else { return false };
    let operation = if method == "POST" { "write" } else { "read" };
    let signature = target.signature.as_deref().unwrap_or_default();
    target.signer(manager, None, operation, signature).await.is_ok()
}

impl Target {
    /// The right to `read` or `write` it, by the access token or else a signature.
    pub async fn access(
        &self,
        manager: &Arc<Manager>,
        parts: &Parts,
        operation: &str,
    ) -> Result<Access> {
        let access = match &self.signature {
            Some(signature) if !parts.headers.contains_key(input::ACCESS_TOKEN) => {
                let pass = self.signer(manager, input::named(parts), operation, signature).await?;
                if self.signature_expiration.is_some_and(|end| end < now_ms() / 1000) {
                    return Kind::Unauthorized.fail("the signature has expired");
                }
                let access = manager.access_by_pass(&[Pass::Inside], &pass);
                access.inspect(|it| it.caller.answers_for(&parts.extensions))?
            }
            _ => input::inside(manager, parts)?,
        };
        input::check_user(&self.username).map(|()| access)
    }

    /// The access token that made `signature`.
    async fn signer(
        &self,
        manager: &Arc<Manager>,
        named: Option<&str>,
        operation: &str,
        signature: &str,
    ) -> Result<String> {
        let wrong = || Kind::Unauthorized.because("the signature is not right for this URL");
        let hash = signature.strip_prefix("v1_").map(|it| BASE64_STANDARD_NO_PAD.decode(it));
        // Hashes of the two are compared, so the time taken says nothing of the right one.
        let given = digest(&SHA256, &hash.and_then(Result::ok).ok_or_else(wrong)?);
        let mut start = Context::new(&SHA256);
        let path = self.path.as_deref().unwrap_or_default();
        start.update(format!("{path}:{operation}:{}:", self.username).as_bytes());
        let end = self.signature_expiration.map(|it| format!(":{it}")).unwrap_or_default();

        let (turn, sandboxes) = match named {
            Some(id) => (None, Vec::from_iter(manager.find(id))),
            None => (SEARCHES.acquire().await.ok(), manager.all()),
        };
        let manager = manager.clone();
        blocking(move || {
            let _turn = turn;
            let mut passes = sandboxes.iter().flat_map(|sandbox| {
                let holders = sandbox.read(|record| record.holders.clone());
                holders.into_iter().map(|token| manager.pass(Pass::Inside, sandbox.id(), token))
            });
            let signed = |pass: &String| {
                let mut hash = start.clone();
                [pass, &end].iter().for_each(|part| hash.update(part.as_bytes()));
                digest(&SHA256, hash.finish().as_ref()).as_ref() == given.as_ref()
            };
            passes.find(signed).ok_or_else(wrong)
        })
        .await
    }
}
