//! The API server, as one fleet uses it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use futures_util::TryStreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::{Error, Result};

/// For one call.
const PATIENCE: Duration = Duration::from_secs(5);
/// The server ends each watch after this long, which shows up a connection that has died quietly.
const WATCH_SECONDS: u32 = 20;
const PAGE: u32 = 500;

/// One fleet's place in a cluster.
#[derive(Clone)]
pub struct Cluster {
    /// Its default namespace is the fleet's.
    pub client: Client,
    /// The fleet's name.
    pub name: String,
}

impl Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.client.default_namespace(), self.name)
    }
}

impl Cluster {
    /// The cluster that `KUBECONFIG` names, or else this pod's own. Nothing is dialled yet.
    pub async fn connect(fleet: &str) -> Result<Self> {
        let mut config = Config::infer().await.map_err(|cause| {
            Error(format!("there is no cluster; run in a pod, or set KUBECONFIG ({cause})"))
        })?;
        // A proxy in the environment is for the sandboxes' traffic. Callers retry by themselves.
        (config.proxy_url, config.default_retry) = (None, false);
        config.connect_timeout = Some(PATIENCE);
        let client = Client::try_from(config);
        let client = client.map_err(|cause| Error::of("use the cluster's settings", &cause))?;
        Ok(Self { client, name: fleet.into() })
    }

    /// The Leases of its namespace.
    pub fn leases(&self) -> Api<Lease> {
        Api::default_namespaced(self.client.clone())
    }

    /// What marks an object as this fleet's, and as being of `kind`.
    pub fn labels(&self, kind: &str) -> BTreeMap<String, String> {
        [("bulkhead/fleet".into(), self.name.clone()), ("bulkhead/kind".into(), kind.into())].into()
    }

    /// Selects the objects with those labels.
    pub fn selector(&self, kind: &str) -> ListParams {
        ListParams::default().labels(&format!("bulkhead/fleet={},bulkhead/kind={kind}", self.name))
    }

    /// Waits a few seconds for `call`. It is `None` if another writer came first.
    pub async fn call<T>(
        step: &str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<Option<T>> {
        match timeout(PATIENCE, call).await {
            Ok(Ok(answer)) => Ok(Some(answer)),
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => Ok(None),
            Ok(Err(kube::Error::Api(status))) => {
                Err(Error(format!("cannot {step}: {}", status.message)))
            }
            Ok(Err(cause)) => Err(Error::of(&format!("reach the API server to {step}"), &cause)),
            Err(_) => Err(Error(format!("cannot {step}: the API server gave no answer"))),
        }
    }
}

/// News of the objects that are followed.
#[derive(Debug)]
pub enum Change<T> {
    /// These are all that there are.
    All(Vec<T>),
    /// This one is new, or has changed.
    Put(T),
    /// This one was deleted.
    Gone(T),
}

/// Lists and then watches the objects that `chosen` selects, and starts again after any failure.
pub async fn follow<T>(api: Api<T>, chosen: ListParams, mut tell: impl FnMut(Change<T>))
where
    T: Resource + Clone + Debug + DeserializeOwned,
{
    loop {
        if let Some(mut version) = list(&api, &chosen, &mut tell).await {
            let longest = Duration::from_secs(WATCH_SECONDS.into()) + PATIENCE;
            while let Ok(Some(())) =
                timeout(longest, watch(&api, &chosen, &mut version, &mut tell)).await
            {}
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// Returns the version to watch from.
async fn list<T: Clone + Debug + DeserializeOwned>(
    api: &Api<T>,
    chosen: &ListParams,
    tell: &mut impl FnMut(Change<T>),
) -> Option<String> {
    let (mut all, mut asked) = (Vec::new(), chosen.clone().limit(PAGE));
    loop {
        let page = timeout(PATIENCE, api.list(&asked)).await.ok()?.ok()?;
        all.extend(page.items);
        asked.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
        if asked.continue_token.is_none() {
            tell(Change::All(all));
            return page.metadata.resource_version;
        }
    }
}

/// `None` if the next watch cannot go on from `version`.
async fn watch<T: Resource + Clone + Debug + DeserializeOwned>(
    api: &Api<T>,
    chosen: &ListParams,
    version: &mut String,
    tell: &mut impl FnMut(Change<T>),
) -> Option<()> {
    let mut asked = WatchParams::default().timeout(WATCH_SECONDS);
    asked.label_selector.clone_from(&chosen.label_selector);
    asked.field_selector.clone_from(&chosen.field_selector);
    let started = tokio::time::Instant::now();
    let mut events = std::pin::pin!(api.watch(&asked, version).await.ok()?);
    while let Some(event) = events.try_next().await.ok()? {
        let (object, change): (_, fn(T) -> Change<T>) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, Change::Put),
            WatchEvent::Deleted(object) => (object, Change::Gone),
            WatchEvent::Bookmark(mark) => {
                *version = mark.metadata.resource_version;
                continue;
            }
            WatchEvent::Error(_) => return None,
        };
        *version = object.meta().resource_version.clone()?;
        tell(change(object));
    }
    // One that ends at once would be asked for again without a pause.
    (started.elapsed() > Duration::from_secs(1)).then_some(())
}
