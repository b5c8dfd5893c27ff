//! The sandbox behind an HTTP client: one that it names, or its session's own.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_tools::toolbox::{self, Answer, Spec};
use rmcp::model::ProtocolVersion;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::Tools;
use crate::error::{Error, Kind, Result};
use crate::manager::{Access, Caller, Manager, NewSandbox};

/// A session's sandbox expires this long after its last renewal, so a killed server leaves none.
const LEASE: Duration = Duration::from_secs(300);
const RENEWAL: Duration = Duration::from_secs(60);

impl Tools for Access {
    fn list(&self) -> Vec<Spec> {
        self.tools()
    }

    async fn call(&self, name: &'static str, input: Value) -> Result<Answer> {
        self.call_tool(name, input).await
    }
}

/// Its sandbox is made at its first call, and removed when it is dropped.
pub struct Session {
    manager: Arc<Manager>,
    caller: Caller,
    sandbox: Mutex<Option<Access>>,
    ended: CancellationToken,
}

impl Session {
    pub fn new(manager: &Arc<Manager>, caller: &Caller) -> Self {
        let (sandbox, ended) = Default::default();
        Self { manager: manager.clone(), caller: caller.clone(), sandbox, ended }
    }

    async fn sandbox(&self) -> Result<Access> {
        let mut slot = self.sandbox.lock().await;
        if slot.take_if(|access| access.gone.is_cancelled()).is_some() {
            return Kind::NoSandbox
                .fail("the sandbox was removed, with its files; the next call gets a new one");
        }
        if let Some(access) = &*slot {
            return Ok(access.clone());
        }
        let (manager, caller, ended) =
            (self.manager.clone(), self.caller.clone(), self.ended.clone());
        // As a task, it also looks after a sandbox whose first call is cancelled.
        let made = tokio::spawn(async move {
            let metadata = [("made_by".into(), "mcp".into())].into();
            let new = NewSandbox { timeout: Some(LEASE), metadata, ..NewSandbox::default() };
            let access = manager.create(&caller, new).await?;
            tokio::spawn(keep(access.clone(), ended));
            Ok::<_, Error>(access)
        });
        let access = made.await.map_err(|cause| Error::of_host("make a sandbox", cause))??;
        Ok(slot.insert(access).clone())
    }
}

async fn keep(access: Access, ended: CancellationToken) {
    while tokio::time::timeout(RENEWAL, ended.cancelled()).await.is_err() {
        if access.gone.is_cancelled() {
            return;
        }
        _ = access.run(|sandbox| sandbox.set_timeout(LEASE)).await;
    }
    _ = access.remove().await;
}

impl Drop for Session {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}

impl Tools for Session {
    /// Later versions have no sessions.
    const NEWEST: ProtocolVersion = ProtocolVersion::LATEST_WITH_INITIALIZE;

    fn list(&self) -> Vec<Spec> {
        toolbox::list(self.caller.ceiling())
    }

    async fn call(&self, name: &'static str, input: Value) -> Result<Answer> {
        self.sandbox().await?.call_tool(name, input).await
    }
}
