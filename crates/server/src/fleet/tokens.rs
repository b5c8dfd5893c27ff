//! A fleet's tokens. They are one document in its Secret, which every pod follows.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bulkhead_fleet::Cluster;
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};

use crate::db::now_ms;
use crate::error::{Error, Kind, Result};
use crate::tokens::{self, Terms, Token};

/// A Secret holds 1 MiB, so older revoked tokens are forgotten. They stay refused, as unknown.
const MAX_REVOKED: usize = 100;
const MAX_BYTES: usize = 1_000_000;
/// How long the pods get to confirm a change.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Document {
    /// Rises with each change, and is at least its time. So it also rises after a restore.
    pub revision: i64,
    tokens: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    /// The revision that added it.
    id: i64,
    /// The key's SHA-256, in hex.
    hash: String,
    name: String,
    created_ms: i64,
    revoked_ms: Option<i64>,
    terms: Terms,
}

impl Entry {
    fn token(&self) -> Token {
        let Self { id, name, created_ms, revoked_ms, terms, .. } = self.clone();
        Token { id, name, created_ms, revoked_ms, terms }
    }
}

fn hash(key: &str) -> String {
    data_encoding::HEXLOWER.encode(&tokens::hash(key))
}

impl Document {
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let damaged = |cause| format!("the tokens in the fleet's Secret are damaged: {cause}");
        match bytes {
            [] => Ok(Self::default()),
            _ => serde_json::from_slice(bytes).or_else(|it| Kind::Refused.fail(damaged(it))),
        }
    }

    fn live(&mut self, name: &str) -> Option<&mut Entry> {
        self.tokens.iter_mut().find(|it| it.name == name && it.revoked_ms.is_none())
    }

    fn forget_oldest_revoked(&mut self) {
        let revoked = self.tokens.iter().filter_map(|it| Some((it.revoked_ms?, it.id)));
        let mut revoked: Vec<_> = revoked.collect();
        revoked.sort_unstable();
        revoked.truncate(revoked.len().saturating_sub(MAX_REVOKED));
        self.tokens.retain(|it| revoked.iter().all(|(_, id)| *id != it.id));
    }
}

/// The tokens that a pod goes by.
#[derive(Debug, Default)]
pub struct Roll {
    pub document: Document,
    by_hash: HashMap<String, usize>,
}

impl Roll {
    pub fn of(document: Document) -> Self {
        let by_hash = document.tokens.iter().map(|it| it.hash.clone()).zip(0..).collect();
        Self { document, by_hash }
    }

    pub fn by_key(&self, key: &str) -> Option<Token> {
        self.by_hash.get(&hash(key)).map(|at| self.document.tokens[*at].token())
    }

    pub fn by_id(&self, id: i64) -> Option<Token> {
        self.document.tokens.iter().find(|it| it.id == id).map(Entry::token)
    }
}

/// Changes the document, for a program that has no runtime of its own.
#[derive(Debug)]
pub struct Editor {
    cluster: Cluster,
    runtime: Runtime,
}

impl Editor {
    pub fn open(fleet: &str) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::of_host("start", cause))?;
        Ok(Self { cluster: runtime.block_on(Cluster::connect(fleet))?, runtime })
    }

    fn document(&self) -> Result<Document> {
        Document::read(&self.runtime.block_on(self.cluster.state::<Error>(|_| Ok(None)))?.tokens)
    }

    fn change(&self, change: impl Fn(&mut Document) -> Result<()>) -> Result<()> {
        let changed = self.cluster.state(|bytes| {
            let mut document = Document::read(bytes)?;
            document.revision = now_ms().max(document.revision + 1);
            change(&mut document)?;
            Result::<_>::Ok(Some(serde_json::to_vec(&document)?))
        });
        self.runtime.block_on(changed).map(drop)
    }

    pub fn list(&self) -> Result<Vec<Token>> {
        Ok(self.document()?.tokens.iter().map(Entry::token).collect())
    }

    pub fn create(&self, name: &str, terms: &Terms) -> Result<String> {
        let key = tokens::new_key(name, terms)?;
        self.change(|document| {
            if document.live(name).is_some() {
                return Err(tokens::taken(name));
            }
            let (id, hash, name, terms) =
                (document.revision, hash(&key), name.into(), terms.clone());
            document.tokens.push(Entry {
                id,
                hash,
                name,
                created_ms: now_ms(),
                revoked_ms: None,
                terms,
            });
            // The rest of the Secret is left for revocations.
            match serde_json::to_vec(document)?.len() {
                ..=MAX_BYTES => Ok(()),
                _ => Kind::TooLarge.fail("a fleet's tokens may take 1 MB; revoke some"),
            }
        })?;
        Ok(key)
    }

    pub fn revoke(&self, name: &str) -> Result<()> {
        self.change(|document| {
            document.live(name).ok_or_else(|| tokens::unknown(name))?.revoked_ms = Some(now_ms());
            document.forget_oldest_revoked();
            Ok(())
        })
    }

    /// Waits for each pod's Lease to show the present revision. Returns those where it does not.
    pub fn settle(&self) -> Result<Vec<String>> {
        let (revision, start) = (self.document()?.revision, Instant::now());
        loop {
            let behind = self.runtime.block_on(self.cluster.pods_behind(revision))?;
            if behind.is_empty() || start.elapsed() > PATIENCE {
                return Ok(behind);
            }
            std::thread::sleep(Duration::from_millis(20) + start.elapsed() / 4);
        }
    }
}
