//! Opens a server's state, and takes up the sandboxes that an earlier server has left.

use std::fs::{self, File, Permissions};
use std::io;
use std::num::NonZero;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use bulkhead_runtime::Home;
use bulkhead_runtime::kept::Kept;
use ring::hmac;
use serde_json::json;
use tokio::sync::Semaphore;

use super::{Manager, Sandbox};
use crate::Settings;
use crate::db::{self, Db};
use crate::error::{Error, Kind, Result};
use crate::fleet::Fleet;
use crate::log::Log;
use crate::tokens::{self, Terms};

/// Holds a folder for each server that ends with its caller.
const EPHEMERAL: &str = "server/ephemeral";
/// Sandboxes that may wait for their start.
pub const MAX_WAITING: usize = 256;

/// The lock that makes a folder one server's.
#[derive(Debug)]
pub struct Stake {
    folder: String,
    _lock: File,
}

impl Stake {
    fn take(home: &Home, folder: String) -> Result<Option<Self>> {
        let open = |path: PathBuf| File::create(path.join("lock"));
        let lock = home.create(&folder).and_then(open);
        let lock = lock.map_err(|cause| Error::of_host("write to BULKHEAD_HOME", cause))?;
        Ok(lock.try_lock().ok().map(|()| Self { folder, _lock: lock }))
    }

    /// A new folder for a server that ends with its caller. Those of killed ones are cleared.
    fn ephemeral(settings: &Settings, home: &Home) -> Result<Option<Self>> {
        // No other server sees the new folder before it is locked.
        let turn =
            home.create(EPHEMERAL).and_then(File::open).and_then(|it| it.lock().map(|()| it));
        let turn = turn.map_err(|cause| Error::of_host("write to BULKHEAD_HOME", cause))?;
        let names = fs::read_dir(home.path().join(EPHEMERAL)).into_iter().flatten().flatten();
        let folders = names.map(|it| format!("{EPHEMERAL}/{}", it.file_name().to_string_lossy()));
        let left: Vec<_> = folders.filter_map(|it| Self::take(home, it).ok()?).collect();
        let own = Self::take(home, format!("{EPHEMERAL}/{}", db::new_id()?));
        drop(turn);
        left.iter().for_each(|stake| _ = stake.clear(settings, home));
        own
    }

    /// Removes the folder, with every sandbox and snapshot that its database names.
    fn clear(&self, settings: &Settings, home: &Home) -> Result<()> {
        let db = Db::open(home, &self.folder, false)?;
        let names = |query| -> rusqlite::Result<Vec<String>> {
            db.lock().prepare(query)?.query_map([], |row| row.get(0))?.collect()
        };
        for id in names("SELECT id FROM sandboxes")? {
            _ = Kept::at(&id, &settings.options)?.remove(true);
        }
        for name in names("SELECT stored FROM snapshots")? {
            _ = home.store().remove_snapshot(&name);
        }
        let removed = fs::remove_dir_all(home.path().join(&self.folder));
        removed.map_err(|cause| Error::of_host("remove the server's state", cause))
    }
}

/// A pod's volume has the bit, and every folder beneath, also a sandbox's, would inherit it.
fn drop_set_group_id(folder: PathBuf) -> io::Result<()> {
    let mode = folder.metadata()?.permissions().mode();
    fs::set_permissions(folder, Permissions::from_mode(mode & !0o2000))
}

impl Manager {
    pub fn open(settings: Settings, fleet: Option<Arc<Fleet>>) -> Result<Arc<Self>> {
        let homeless = || Kind::Refused.because("there is no home folder; set BULKHEAD_HOME");
        let home = settings.options.home.clone().or_else(Home::find).ok_or_else(homeless)?;
        _ = home.create("").and_then(drop_set_group_id);
        let stake = match settings.ephemeral {
            true => Stake::ephemeral(&settings, &home)?,
            false => Stake::take(&home, db::FOLDER.into())?,
        };
        let stake = stake.ok_or_else(|| {
            Kind::Refused.because("another server has this BULKHEAD_HOME; stop it, or set another")
        })?;
        let db = Db::open(&home, &stake.folder, false)?;
        let query = "SELECT value FROM keys WHERE name = 'access'";
        let key: Vec<u8> = db.lock().query_row(query, [], |row| row.get(0))?;
        // A start spends much of its time waiting for the kernel.
        let turns = thread::available_parallelism().map_or(1, NonZero::get) * 4;
        let manager = Arc::new(Self {
            log: if settings.ephemeral { Log::default() } else { Log::to_stderr() },
            key: hmac::Key::new(hmac::HMAC_SHA256, &key),
            starts: (Semaphore::new(turns), Semaphore::new(turns + MAX_WAITING)),
            stopping: Default::default(),
            table: Default::default(),
            watches: Default::default(),
            callers: Default::default(),
            handover: Default::default(),
            turns: Default::default(),
            readiness: Default::default(),
            fleet,
            settings,
            home,
            db,
            stake,
        });
        manager.take_up().map(|()| manager)
    }

    fn take_up(self: &Arc<Self>) -> Result<()> {
        let rows: Vec<(i64, String, String, String)> = {
            let db = self.db.lock();
            let mut query = db.prepare("SELECT number, id, tenant, record FROM sandboxes")?;
            query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?
        };
        for (number, id, tenant, record) in rows {
            let kept = Kept::at(&id, &self.settings.options)?;
            if !kept.exists() {
                self.db.lock().execute("DELETE FROM sandboxes WHERE id = ?1", [&id])?;
                continue;
            }
            let read = || Result::<_>::Ok((kept.info()?.plan, serde_json::from_str(&record)?));
            // One that cannot be read is left as it is, and keeps no other from being served.
            match read() {
                Ok((plan, record)) => {
                    let sandbox = Sandbox::new(self, number, tenant, kept, plan, record);
                    self.table().count_in(&sandbox.tenant, sandbox.memory());
                    self.table().insert(sandbox);
                }
                Err(error) => {
                    self.log.write("unreadable", json!({"sandbox": id, "error": error.message}));
                }
            }
        }
        self.load_cpu_totals()
    }

    /// The key of the one program that an ephemeral server serves.
    pub fn own_token(&self) -> Result<String> {
        let terms = Terms { tenant: "local".into(), operator: true, ..Terms::default() };
        tokens::create(&self.db, "local", &terms)
    }

    /// Call last. Usage is brought up to date, and an ephemeral server leaves nothing behind.
    pub fn close(&self) {
        self.all().iter().for_each(|sandbox| sandbox.meter_if_busy());
        if self.settings.ephemeral {
            _ = self.stake.clear(&self.settings, &self.home);
        }
        self.log.write("stopped", json!({}));
        self.log.flush();
    }
}
