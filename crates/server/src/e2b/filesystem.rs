//! The `filesystem.Filesystem` service: folders, entries and watches.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bulkhead_plan::Tool;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, Fault, Messages};
use super::entries::Describer;
use super::input;
use crate::db;
use crate::error::{Kind, Result};
use crate::manager::watch::{Change, Happening, Watch};
use crate::manager::{Access, Entry, EntryKind, blocking, lock};

/// The request of any call.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Call {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

/// The ids of a sandbox and of a watch.
type Key = (String, String);

/// The watches that clients poll.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<Key, Arc<Mutex<Watcher>>>>);

struct Watcher {
    watch: Watch,
    include_entry: bool,
}

pub async fn unary(access: Access, all: &Watchers, method: &str, body: Body) -> Result<Value> {
    let call: Call = input::json(body).await?;
    let entry = match method {
        "Stat" => stat(&access, &call.path).await?,
        "ListDir" => return list(&access, &call).await,
        "MakeDir" => match access.make_folder(&call.path).await? {
            (entry, true) => stat(&access, &entry.path).await?,
            (_, false) => return Kind::Exists.fail("the folder is there already"),
        },
        "Move" => stat(&access, &access.rename(&call.path, &call.destination).await?.path).await?,
        "Remove" => match access.remove_path(&call.path).await {
            Err(error) if error.kind != Kind::NotFound => return Err(error),
            _ => return Ok(json!({})),
        },
        "CreateWatcher" => return all.add(&access, &call).await,
        "GetWatcherEvents" | "RemoveWatcher" => return all.poll(&access, method, call).await,
        _ => return Err(super::no_call(method)),
    };
    Ok(json!({"entry": entry}))
}

async fn stat(access: &Access, path: &str) -> Result<Value> {
    let look = access.on_path("look at", path, |files, path| {
        // What is beneath a file does not exist.
        Describer::new(&files.root).at(path).map_err(|cause| match cause.kind() {
            ErrorKind::NotADirectory => ErrorKind::NotFound.into(),
            _ => cause,
        })
    });
    look.await
}

async fn list(access: &Access, call: &Call) -> Result<Value> {
    let depth = call.depth.max(1);
    let list = access.on_path("list", &call.path, move |files, path| {
        let (found, describer) =
            (Entry::beneath(&files.root, path, depth)?, Describer::new(&files.root));
        let known = found.iter().filter(|it| it.kind != EntryKind::Other);
        Ok(json!({"entries": Vec::from_iter(known.map(|it| describer.describe(it)))}))
    });
    list.await
}

impl Watcher {
    async fn begin(access: &Access, call: &Call) -> Result<Self> {
        let watch = access.watch(&call.path, call.recursive).await?;
        Ok(Self { watch, include_entry: call.include_entry })
    }

    /// This blocks.
    fn describe(&self, changes: Vec<Change>) -> Vec<Value> {
        let place = self.watch.place().filter(|_| self.include_entry);
        let describer = place.as_ref().map(|(root, top)| (Describer::new(root), top));
        let each = |Change { path, what }| {
            let (kind, stays) = match what {
                Happening::Create => ("EVENT_TYPE_CREATE", true),
                Happening::Write => ("EVENT_TYPE_WRITE", true),
                Happening::Chmod => ("EVENT_TYPE_CHMOD", true),
                Happening::Remove => ("EVENT_TYPE_REMOVE", false),
                Happening::Rename => ("EVENT_TYPE_RENAME", false),
            };
            let describer = describer.as_ref().filter(|_| stays);
            let entry = describer.and_then(|(it, top)| it.at(&top.join(&path)).ok());
            let name = Some(path.to_string_lossy()).filter(|it| !it.is_empty());
            json!({"name": name.unwrap_or(".".into()), "type": kind, "entry": entry})
        };
        changes.into_iter().map(each).collect()
    }
}

impl Watchers {
    async fn add(&self, access: &Access, call: &Call) -> Result<Value> {
        let (watcher, id) = (Watcher::begin(access, call).await?, db::new_id()?);
        let mut all = lock(&self.0);
        // A client need not come back for one that has ended.
        all.retain(|_, it| !it.try_lock().is_ok_and(|it| it.watch.has_ended()));
        all.insert((access.id().into(), id.clone()), Arc::new(watcher.into()));
        Ok(json!({"watcherId": id}))
    }

    async fn poll(&self, access: &Access, method: &str, call: Call) -> Result<Value> {
        access.permit(Tool::Files).await?;
        let key = (access.id().to_owned(), call.watcher_id);
        let removes = method == "RemoveWatcher";
        let found =
            if removes { lock(&self.0).remove(&key) } else { lock(&self.0).get(&key).cloned() };
        let found =
            found.ok_or_else(|| Kind::NotFound.because("the watch has ended; watch again"))?;
        blocking(move || {
            let mut watcher = lock(&found);
            let changes = if removes { Vec::new() } else { watcher.watch.take()? };
            Ok(json!({"events": watcher.describe(changes)}))
        })
        .await
    }
}

pub async fn watch(access: Access, timeout: Option<Duration>, body: Body) -> Result<Response> {
    let watcher = Watcher::begin(&access, &Messages::only(body).await?).await?;
    let batches = stream::try_unfold(watcher, |mut watcher| async move {
        let changes = watcher.watch.next().await?;
        blocking(move || Ok(Some((watcher.describe(changes), watcher)))).await
    });
    let events = batches.flat_map(|batch| {
        stream::iter(match batch {
            Ok(events) => events.into_iter().map(|it| Ok(json!({"filesystem": it}))).collect(),
            Err(error) => vec![Err(Fault::from(error))],
        })
    });
    let all = stream::iter([Ok(json!({"start": {}}))]).chain(events);
    Ok(connect::respond(access, timeout, json!({"keepalive": {}}), all))
}
