//! The Secret `FLEET-state`: its format's version, the fleet's key, and the tokens.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::{ListParams, PostParams};

use crate::{Change, Cluster, Error, Key, Result, follow};

const VERSION: &str = "1";
/// Writers that may come first.
const TRIES: usize = 50;

/// What all pods share.
#[derive(Clone, Debug)]
pub struct State {
    /// It never changes.
    pub key: Key,
    /// The server's own document. It is empty at first.
    pub tokens: Vec<u8>,
}

impl State {
    /// `None` if nothing has been put into the Secret yet.
    fn of(secret: &Secret) -> Result<Option<Self>> {
        let name = secret.metadata.name.as_deref().unwrap_or_default();
        let field = |name| secret.data.as_ref()?.get(name).map(|it: &ByteString| &it.0[..]);
        let Some(version) = field("version") else { return Ok(None) };
        if version != VERSION.as_bytes() {
            return Err(Error(format!(
                "the Secret {name} is version {}, and this Bulkhead reads version {VERSION}; \
                 upgrade Bulkhead",
                version.escape_ascii()
            )));
        }
        let key = field("key").and_then(Key::from_bytes).ok_or_else(|| {
            Error(format!("the Secret {name} has no key of 32 bytes; restore it from a backup"))
        })?;
        Ok(Some(Self { key, tokens: field("tokens").unwrap_or_default().into() }))
    }
}

impl Cluster {
    fn secrets(&self) -> (Api<Secret>, String) {
        (Api::default_namespaced(self.client.clone()), format!("{}-state", self.name))
    }

    /// Reads the state, which its first reader makes. `change` may give new tokens, and is called
    /// again if another writer comes first.
    pub async fn state<E: From<Error>>(
        &self,
        mut change: impl FnMut(&[u8]) -> Result<Option<Vec<u8>>, E>,
    ) -> Result<State, E> {
        let (api, name) = self.secrets();
        for _ in 0..TRIES {
            let found = Self::call(&format!("read the Secret {name}"), api.get_opt(&name)).await?;
            let mut secret = found.flatten().ok_or_else(|| {
                let namespace = self.client.default_namespace();
                Error(format!("{namespace} has no Secret {name}; the Helm chart makes it"))
            })?;
            let known = State::of(&secret)?;
            let tokens = change(known.as_ref().map_or(&[], |it| &it.tokens))?;
            let key = match known {
                Some(state) if tokens.is_none() => return Ok(state),
                Some(state) => state.key,
                None => Key::new()?,
            };
            let state = State { key, tokens: tokens.unwrap_or_default() };
            let fields =
                [("version", VERSION.as_bytes()), ("key", &state.key.0), ("tokens", &state.tokens)];
            let fields = fields.map(|(name, value)| (name.into(), ByteString(value.into())));
            secret.data.get_or_insert_default().extend(fields);
            let (step, plain) = (format!("write the Secret {name}"), PostParams::default());
            if Self::call(&step, api.replace(&name, &plain, &secret)).await?.is_some() {
                return Ok(state);
            }
        }
        Err(Error(format!("too many others are writing the Secret {name}; try again")))?
    }

    /// Tells each new state, for ever. A Secret that has gone, or is empty again, is an error.
    pub async fn follow_state(&self, mut tell: impl FnMut(Result<State>)) {
        let (api, name) = self.secrets();
        let chosen = ListParams::default().fields(&format!("metadata.name={name}"));
        let lost = || Error(format!("the Secret {name} is gone or empty; restore it"));
        follow(api, chosen, |change| {
            let secret = match change {
                Change::All(mut all) => all.pop(),
                Change::Put(secret) => Some(secret),
                Change::Gone(_) => None,
            };
            tell(secret.and_then(|it| State::of(&it).transpose()).unwrap_or_else(|| Err(lost())));
        })
        .await;
    }
}
