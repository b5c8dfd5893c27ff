//! The server's SQLite database. `bulkhead token` writes to it while a server runs.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use bulkhead_runtime::Home;
use rusqlite::{Connection, TransactionBehavior};

use crate::error::{Error, Kind, Result};

/// Its place in Bulkhead's state.
pub const FOLDER: &str = "server";
const VERSION: u32 = 1;

const SCHEMA: &str = "
CREATE TABLE keys (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE tokens (
    id INTEGER PRIMARY KEY AUTOINCREMENT, hash BLOB NOT NULL UNIQUE, name TEXT NOT NULL,
    created_ms INTEGER NOT NULL, revoked_ms INTEGER, terms TEXT NOT NULL
);
CREATE UNIQUE INDEX live_names ON tokens (name) WHERE revoked_ms IS NULL;
CREATE TABLE sandboxes (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE TABLE snapshots (
    tenant TEXT NOT NULL, name TEXT NOT NULL, stored TEXT NOT NULL, sandbox TEXT NOT NULL,
    image TEXT, created_ms INTEGER NOT NULL, PRIMARY KEY (tenant, name)
);
CREATE TABLE usage (
    number INTEGER PRIMARY KEY AUTOINCREMENT, tenant TEXT NOT NULL, sandbox TEXT NOT NULL,
    call TEXT, started_ms INTEGER NOT NULL, wall REAL NOT NULL, cpu REAL NOT NULL,
    gb REAL NOT NULL, gpu REAL NOT NULL, sent INTEGER NOT NULL, received INTEGER NOT NULL
);
CREATE UNIQUE INDEX own_usage ON usage (tenant, sandbox) WHERE call IS NULL;
CREATE INDEX call_usage ON usage (sandbox);
";

#[derive(Debug)]
pub struct Db(Mutex<Connection>);

impl Db {
    /// The database in `folder` of `home`, which is made if there is none. Unless it is `durable`,
    /// a power cut may undo the last changes.
    pub fn open(home: &Home, folder: &str, durable: bool) -> Result<Self> {
        let create = || {
            let path = home.create(folder)?.join("state.db");
            File::options().append(true).create(true).mode(0o600).open(&path).map(|_| path)
        };
        let path = create().map_err(|cause| Error::of_host("write to BULKHEAD_HOME", cause))?;
        let mut db = Connection::open(&path)?;
        db.busy_timeout(Duration::from_secs(10))?;
        db.set_prepared_statement_cache_capacity(32);
        // A server that ends with its caller keeps nothing that must outlast a power cut.
        let sync = if durable {
            "FULL"
        } else if folder == FOLDER {
            "NORMAL"
        } else {
            "OFF"
        };
        db.pragma_update(None, "synchronous", sync)?;
        prepare(&mut db, &path)?;
        Ok(Self(Mutex::new(db)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Connection> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn prepare(db: &mut Connection, path: &Path) -> Result<()> {
    // SQLite does not wait for a lock while it changes the journal's mode.
    let folder = File::open(path.with_file_name(".")).and_then(|it| it.lock().map(|()| it));
    let _turn = folder.map_err(|cause| Error::of_host("lock the server's database", cause))?;
    match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => {
            db.pragma_update(None, "journal_mode", "WAL")?;
            let change = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            change.execute_batch(SCHEMA)?;
            change.execute("INSERT INTO keys VALUES ('access', ?1)", [random::<32>()?])?;
            change.pragma_update(None, "user_version", VERSION)?;
            Ok(change.commit()?)
        }
        VERSION => Ok(()),
        version => Kind::Refused.fail(format!(
            "{} is version {version}, and this Bulkhead reads version {VERSION}; upgrade Bulkhead",
            path.display()
        )),
    }
}

/// Milliseconds since 1970.
pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

/// The time that is `wait` from now.
pub fn after(wait: Duration) -> i64 {
    now_ms().saturating_add(wait.as_millis().try_into().unwrap_or(i64::MAX))
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
    bytes.map(|it| it.expose()).map_err(|cause| Error::of_host("get random bytes", cause))
}

/// A name that nobody can guess: 24 lower-case letters and digits, so also a DNS label.
pub fn new_id() -> Result<String> {
    random::<15>().map(|bytes| data_encoding::BASE32_DNSSEC.encode(&bytes))
}

/// Whether `text` has the shape of one, in any letter case.
pub fn is_id(text: &str) -> bool {
    text.len() == 24 && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
