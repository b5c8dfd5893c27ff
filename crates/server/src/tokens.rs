//! The keys that clients call with. Only their hashes are stored.

use std::time::Duration;

use bulkhead_plan::login::Login;
use bulkhead_plan::secret::Secret;
use bulkhead_plan::{Plan, check_name};
use bulkhead_policy::ceiling::{self, Wish};
use bulkhead_runtime::Home;
use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};
use rusqlite::{OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::db::{self, Db, now_ms};
use crate::error::{Error, Kind, Result, quoted};
use crate::fleet::tokens::Editor;

/// E2B's SDKs take only keys that start so.
const PREFIX: &str = "e2b_";
const KEY_BYTES: usize = 20;
const COLUMNS: &str = "SELECT id, name, created_ms, revoked_ms, terms FROM tokens";

/// What a token allows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Terms {
    /// Whose sandboxes it reaches. The tokens of one tenant share them.
    pub tenant: String,
    /// Whether it reaches every tenant's, and may allow hosts beyond their ceilings.
    pub operator: bool,
    /// When it stops working, in milliseconds since 1970.
    pub expires_ms: Option<i64>,
    /// What its sandboxes get at most, beneath the server's policy.
    pub ceiling: Wish,
    /// Secrets that take the place of the server's.
    pub secrets: Option<Vec<Secret>>,
    /// Logins that take the place of the server's.
    pub logins: Option<Vec<Login>>,
    /// What its tenant may have in all.
    pub quotas: Quotas,
}

/// What a token's tenant may have. Paused sandboxes count.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Quotas {
    /// Sandboxes at once.
    pub sandboxes: u32,
    /// Snapshots at once.
    pub snapshots: u32,
    /// The sum of its sandboxes' memory limits.
    pub memory_bytes: Option<u64>,
    /// CPU time ever used, after which no sandbox is made, and no call starts anything.
    pub cpu_seconds: Option<u64>,
    /// Calls a second with this token. It can save up two seconds' worth.
    pub rate: u32,
}

impl Default for Quotas {
    fn default() -> Self {
        Self { sandboxes: 2000, snapshots: 200, memory_bytes: None, cpu_seconds: None, rate: 2000 }
    }
}

impl Terms {
    /// Makes it stop working after `wait`.
    pub fn expire_in(&mut self, wait: Duration) {
        self.expires_ms = Some(db::after(wait));
    }

    /// The most that its sandboxes get under a server's policy.
    pub(crate) fn beneath(&self, policy: &Plan) -> Plan {
        let mut plan = ceiling::meet(policy, &self.ceiling);
        plan.network.secrets = self.secrets.clone().unwrap_or(plan.network.secrets);
        plan.network.logins = self.logins.clone().unwrap_or(plan.network.logins);
        plan
    }
}

/// A stored token.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Token {
    /// Its number. No other token ever has it.
    pub id: i64,
    /// Its name, which is free again once it is revoked.
    pub name: String,
    /// When it was made, in milliseconds since 1970.
    pub created_ms: i64,
    /// When it was revoked.
    pub revoked_ms: Option<i64>,
    /// What it allows.
    #[serde(flatten)]
    pub terms: Terms,
}

impl Token {
    /// `active`, `expired` or `revoked`.
    pub fn state(&self) -> &'static str {
        match self.terms.expires_ms {
            _ if self.revoked_ms.is_some() => "revoked",
            Some(end) if end <= now_ms() => "expired",
            _ => "active",
        }
    }

    fn read(row: &Row<'_>) -> Result<Self> {
        let terms = serde_json::from_str(&row.get::<_, String>(4)?)?;
        let (id, name, created_ms, revoked_ms) =
            (row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?);
        Ok(Self { id, name, created_ms, revoked_ms, terms })
    }
}

/// The tokens of the server in one home, or of a fleet. A running server sees each change.
#[derive(Debug)]
pub struct Tokens(Place);

#[derive(Debug)]
enum Place {
    Home(Db),
    Fleet(Editor),
}

impl Tokens {
    /// Opens those of the server in `home`.
    pub fn at(home: &Home) -> Result<Self> {
        Db::open(home, db::FOLDER, true).map(|db| Self(Place::Home(db)))
    }

    /// Opens a fleet's, in the cluster that `KUBECONFIG` names or else in this pod's. Its calls
    /// block, so they are not for a thread of an async runtime.
    pub fn of_fleet(name: &str) -> Result<Self> {
        Editor::open(name).map(|editor| Self(Place::Fleet(editor)))
    }

    /// Adds one, and returns its key. The key cannot be had again.
    pub fn create(&self, name: &str, terms: &Terms) -> Result<String> {
        match &self.0 {
            Place::Home(db) => create(db, name, terms),
            Place::Fleet(editor) => editor.create(name, terms),
        }
    }

    /// Every token, oldest first.
    pub fn list(&self) -> Result<Vec<Token>> {
        match &self.0 {
            Place::Home(db) => {
                db.lock().prepare(COLUMNS)?.query_and_then([], Token::read)?.collect()
            }
            Place::Fleet(editor) => editor.list(),
        }
    }

    /// Stops one from working. Its tenant's sandboxes stay.
    pub fn revoke(&self, name: &str) -> Result<()> {
        let revoke = "UPDATE tokens SET revoked_ms = ?2 WHERE name = ?1 AND revoked_ms IS NULL";
        match &self.0 {
            Place::Home(db) if db.lock().execute(revoke, params![name, now_ms()])? > 0 => Ok(()),
            Place::Home(_) => Err(unknown(name)),
            Place::Fleet(editor) => editor.revoke(name),
        }
    }

    /// Waits up to ten seconds for a fleet's pods to confirm the changes so far. Returns those
    /// that have not.
    pub fn settle(&self) -> Result<Vec<String>> {
        match &self.0 {
            Place::Home(_) => Ok(Vec::new()),
            Place::Fleet(editor) => editor.settle(),
        }
    }
}

pub(crate) fn unknown(name: &str) -> Error {
    let advice = "`bulkhead token ls` lists them";
    Kind::NotFound.because(format!("there is no token {} to revoke; {advice}", quoted(name)))
}

pub(crate) fn taken(name: &str) -> Error {
    Kind::Exists.because(format!(
        "there is a token {name} already; choose another name, or `bulkhead token revoke {name}`"
    ))
}

/// The key for a new token, if its names are good ones.
pub(crate) fn new_key(name: &str, terms: &Terms) -> Result<String> {
    for name in [name, &terms.tenant] {
        check_name(name)
            .or_else(|rule| Kind::BadRequest.fail(format!("{} {rule}", quoted(name))))?;
    }
    Ok(format!("{PREFIX}{}", HEXLOWER.encode(&db::random::<KEY_BYTES>()?)))
}

pub(crate) fn create(db: &Db, name: &str, terms: &Terms) -> Result<String> {
    let key = new_key(name, terms)?;
    let insert = "INSERT OR IGNORE INTO tokens (hash, name, created_ms, terms) VALUES (?, ?, ?, ?)";
    let values = params![hash(&key), name, now_ms(), serde_json::to_string(terms)?];
    match db.lock().execute(insert, values)? {
        0 => Err(taken(name)),
        _ => Ok(key),
    }
}

/// Whether a header's value ends in something that is shaped like a key.
pub(crate) fn holds_key(value: &str) -> bool {
    value.trim().rsplit_once(PREFIX).is_some_and(|(_, rest)| rest.len() == 2 * KEY_BYTES)
}

/// A key is too long to guess, so its hash needs no salt and no slowness.
pub(crate) fn hash(key: &str) -> Vec<u8> {
    digest(&SHA256, key.as_bytes()).as_ref().into()
}

pub(crate) fn by_key(db: &Db, key: &str) -> Result<Option<Token>> {
    find(db, "hash", &hash(key))
}

pub(crate) fn by_id(db: &Db, id: i64) -> Result<Option<Token>> {
    find(db, "id", &id)
}

fn find(db: &Db, column: &str, value: &dyn rusqlite::ToSql) -> Result<Option<Token>> {
    let db = db.lock();
    let mut query = db.prepare_cached(&format!("{COLUMNS} WHERE {column} = ?1"))?;
    query.query_row([value], |row| Ok(Token::read(row))).optional()?.transpose()
}
