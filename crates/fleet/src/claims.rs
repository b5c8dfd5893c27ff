//! Which pod has each sandbox that has been stored.
//!
//! A claim is a Lease that is never renewed. It changes only from the version that its writer has
//! read, so of two pods that want a sandbox, one gets it.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams, Preconditions};
use serde::{Deserialize, Serialize};

use crate::{Change, Cluster, Error, Result, follow};

const KIND: &str = "sandbox";
/// Its name has the format's version. Fields are only ever added.
const CLAIM: &str = "bulkhead/claim.v1";

/// Who may take a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    /// Nobody: it may be running, and the stored copy may be old.
    #[default]
    Running,
    /// Any pod, once the holder is dead.
    Paused,
    /// Any pod.
    Released,
}

/// One sandbox's claim, as it was read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Claim {
    /// The pod.
    pub holder: String,
    /// Names the holder's own copy. A pod's name is not enough, since it may have a new volume.
    pub grip: String,
    /// Who may take it.
    pub standing: Standing,
    /// The generation of the stored copy.
    pub copy: u64,
    /// How often it has been adopted.
    pub moves: u32,
    /// Rises with each write. The API server would skip one that changed nothing, and an older
    /// write that is still on its way could then succeed.
    turn: u64,
    /// The Lease's uid and version. Without the uid, a write would bring a deleted Lease back.
    #[serde(skip)]
    read_as: Option<(String, String)>,
}

impl Claim {
    /// A new one, of a sandbox that may be running.
    pub fn new(holder: &str, grip: &str) -> Self {
        Self { holder: holder.into(), grip: grip.into(), ..Self::default() }
    }

    /// A generation that is higher than any which an earlier version of it has named.
    pub fn next_copy(&self) -> u64 {
        self.turn + 1
    }

    fn of(lease: &Lease) -> Result<Self> {
        let claim = lease.annotations().get(CLAIM).and_then(|it| serde_json::from_str(it).ok());
        let name = lease.name_any();
        let unknown = || Error(format!("the Lease {name} is damaged or of a newer Bulkhead"));
        Ok(Self {
            read_as: lease.uid().zip(lease.resource_version()),
            ..claim.ok_or_else(unknown)?
        })
    }

    fn uid(&self) -> Option<&String> {
        self.read_as.as_ref().map(|it| &it.0)
    }
}

/// A fleet's claims.
#[derive(Debug)]
pub struct Claims {
    cluster: Cluster,
    /// By the sandbox's id. It tells where to look, and never decides who may run one.
    known: Mutex<HashMap<String, Claim>>,
}

impl Claims {
    /// It knows of none until it [follows](Self::follow) them.
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, known: Mutex::default() }
    }

    /// Each claim as it was last heard of. Hold this briefly.
    pub fn known(&self) -> MutexGuard<'_, HashMap<String, Claim>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn name(&self, id: &str) -> String {
        format!("{}-{id}", self.cluster.name)
    }

    fn id(&self, lease: &Lease) -> String {
        lease.name_any().get(self.cluster.name.len() + 1..).unwrap_or_default().into()
    }

    fn hear(&self, lease: &Lease) -> Result<Claim> {
        let (claim, mut known) = (Claim::of(lease)?, self.known());
        let last = known.entry(self.id(lease)).or_default();
        if last.uid() != claim.uid() || last.turn < claim.turn {
            *last = claim.clone();
        }
        Ok(claim)
    }

    /// Keeps up with them, for ever. `listed` is called each time that it has had them all.
    pub async fn follow(&self, mut listed: impl FnMut()) {
        follow(self.cluster.leases(), self.cluster.selector(KIND), |change| match change {
            Change::All(all) => {
                let each = |it| Some((self.id(it), Claim::of(it).ok()?));
                let all = all.iter().filter_map(each).collect();
                *self.known() = all;
                listed();
            }
            Change::Put(lease) => _ = self.hear(&lease),
            Change::Gone(lease) => _ = self.known().remove(&self.id(&lease)),
        })
        .await;
    }

    /// The claim as it is now.
    pub async fn read(&self, id: &str) -> Result<Option<Claim>> {
        let (api, name) = (self.cluster.leases(), self.name(id));
        let lease = Cluster::call("read the sandbox's claim", api.get_opt(&name)).await?.flatten();
        if lease.is_none() {
            self.known().remove(id);
        }
        lease.map(|it| self.hear(&it)).transpose()
    }

    /// Writes one that is new, or that was read and changed. `None` if another writer came first.
    /// After an error, it may have been written or not.
    pub async fn write(&self, id: &str, mut claim: Claim) -> Result<Option<Claim>> {
        let (api, name, plain) = (self.cluster.leases(), self.name(id), PostParams::default());
        claim.turn += 1;
        let mut lease = Lease::default();
        (lease.metadata.uid, lease.metadata.resource_version) = claim.read_as.clone().unzip();
        lease.metadata.name = Some(name.clone());
        lease.labels_mut().extend(self.cluster.labels(KIND));
        lease.annotations_mut().insert(CLAIM.into(), serde_json::json!(claim).to_string());
        lease.spec = Some(LeaseSpec { holder_identity: Some(claim.holder), ..Default::default() });
        let step = "write the sandbox's claim";
        let written = match claim.read_as {
            Some(_) => Cluster::call(step, api.replace(&name, &plain, &lease)).await?,
            None => Cluster::call(step, api.create(&plain, &lease)).await?,
        };
        written.map(|it| self.hear(&it)).transpose()
    }

    /// Deletes it, unless it has changed since it was read.
    pub async fn delete(&self, id: &str, claim: Claim) -> Result<()> {
        let (api, name) = (self.cluster.leases(), self.name(id));
        let (uid, resource_version) = claim.read_as.unzip();
        let as_read =
            DeleteParams::default().preconditions(Preconditions { uid, resource_version });
        if Cluster::call("delete the sandbox's claim", api.delete_opt(&name, &as_read))
            .await?
            .is_some()
        {
            self.known().remove(id);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(annotation: &str) -> Result<Claim> {
        let text = r#"{"holder": "p", "grip": "g", "standing": "paused", "copy": 2, "moves": 1, "turn": 3}"#;
        let lease = serde_json::json!({"metadata": {"annotations": {annotation: text}}});
        Claim::of(&serde_json::from_value(lease).unwrap())
    }

    #[test]
    fn version_1_is_read_and_no_other() {
        let first = claim("bulkhead/claim.v1").unwrap();
        assert_eq!((first.standing, first.copy, first.next_copy()), (Standing::Paused, 2, 4));
        assert!(claim("bulkhead/claim.v2").unwrap_err().0.contains("newer"));
    }
}
