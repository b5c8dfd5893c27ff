//! What pods ask of each other, and their answers.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::response::Response;
use axum::routing::{delete, get, post};
use bulkhead_fleet::bucket::{Download, wait};
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::mpsc;

use super::snapshots::Told;
use super::{Handover, store};
use crate::error::{Error, Kind, Result};
use crate::http::{Json, Path, Shared};
use crate::manager::{Listing, Parcel, Snapshot, blocking};

const MAX_ANSWER_BYTES: usize = 1 << 20;
const CHUNK: usize = 64 << 10;

pub fn routes() -> Router<Shared> {
    Router::new()
        .route("/peer/adopt/{id}", post(adopt))
        .route("/peer/parcels", get(wants_parcels).post(take_parcel))
        .route("/peer/snapshots/{tenant}", get(list_snapshots))
        .route("/peer/snapshots/{tenant}/{name}", delete(remove_snapshot))
        .route("/peer/snapshot-files/{stored}", get(send_snapshot))
}

async fn adopt(
    State(manager): State<Shared>,
    Path(id): Path<String>,
) -> Result<Json<Option<String>>> {
    Handover::of(&manager)?.adopt(&id).await.map(Json)
}

async fn wants_parcels(State(manager): State<Shared>) -> Result<Json<()>> {
    manager.fleet()?.check_ready().map(Json)
}

async fn take_parcel(
    State(manager): State<Shared>,
    Json(parcel): Json<Parcel>,
) -> Result<Json<bool>> {
    let wanted = !Handover::of(&manager)?.fleet.is_draining();
    blocking(move || manager.take_parcel(&parcel, wanted)).await.map(Json)
}

async fn list_snapshots(
    State(manager): State<Shared>,
    Path(tenant): Path<String>,
) -> Result<Json<Vec<Told>>> {
    Ok(Json(manager.own_snapshots(&tenant)?.into_iter().map(Told::of).collect()))
}

async fn remove_snapshot(
    State(manager): State<Shared>,
    Path((tenant, name)): Path<(String, String)>,
) -> Result<Json<()>> {
    manager.remove_own_snapshot(&tenant, &name).await.map(Json)
}

/// The end of a body, for a thread that may block.
struct Pipe(mpsc::Sender<io::Result<Bytes>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

async fn send_snapshot(State(manager): State<Shared>, Path(stored): Path<String>) -> Result<Body> {
    if !manager.has_snapshot(&stored) {
        return Kind::NotFound.fail("the snapshot is being taken, or has been removed");
    }
    let (sender, mut chunks) = mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        let out = BufWriter::with_capacity(CHUNK, Pipe(sender.clone()));
        if let Err(cause) = manager.home.store().export(&stored, out) {
            _ = sender.blocking_send(Err(io::Error::other(cause)));
        }
    });
    Ok(Body::from_stream(stream::poll_fn(move |context| chunks.poll_recv(context))))
}

impl Handover {
    /// A pod's answer, which may take long. Its refusal stays one.
    async fn call_pod(
        &self,
        pod: &str,
        method: Method,
        path: &str,
        body: Body,
    ) -> Result<Response> {
        let request = Request::builder().method(method).uri(path).body(body);
        let request = request.map_err(|cause| Error::of_host("ask a pod", cause))?;
        let response = self.fleet.ask(pod, request).await?;
        let kind = match response.status() {
            StatusCode::OK => return Ok(response),
            StatusCode::UNPROCESSABLE_ENTITY => Kind::Refused,
            _ => Kind::Unavailable,
        };
        let failure: Value = read(response).await?;
        kind.fail(format!("{pod}: {}", failure["error"]["message"].as_str().unwrap_or("it failed")))
    }

    pub(super) async fn ask_to_adopt(&self, pod: &str, id: &str) -> Result<Option<String>> {
        let path = format!("/peer/adopt/{id}");
        read(self.call_pod(pod, Method::POST, &path, Body::empty()).await?).await
    }

    /// Says whether the parcel was taken.
    pub(super) async fn deliver(&self, parcel: &Parcel) -> Result<bool> {
        let body = serde_json::to_vec(parcel)?.into();
        read(self.call_pod(&parcel.pod, Method::POST, "/peer/parcels", body).await?).await
    }

    /// Fails unless `pod` answers, and would take a parcel.
    pub(super) async fn greet(&self, pod: &str) -> Result<()> {
        let gone = || Kind::Unavailable.because(format!("the pod {pod} has left"));
        self.fleet.fetch(&self.fleet.members.get(pod).ok_or_else(gone)?, "/peer/parcels").await
    }

    /// What each pod has of a tenant's.
    pub(super) async fn ask_for_snapshots(&self, tenant: &str) -> Result<Listing> {
        let here = |it| Snapshot { pod: Some(self.fleet.pod.clone()), ..it };
        let mut snapshots: Vec<_> =
            self.manager.own_snapshots(tenant)?.into_iter().map(here).collect();
        let mut silent: Vec<_> = self.fleet.members.all().into_iter().map(|it| it.name).collect();
        silent.retain(|it| *it != self.fleet.pod);
        let path = format!("/peer/snapshots/{tenant}");
        for (pod, answer) in self.fleet.fetch_all::<Vec<Told>>(&path).await {
            if let Ok(told) = answer {
                snapshots.extend(told.into_iter().map(|it| it.heard(Some(&pod.name))));
                silent.retain(|it| *it != pod.name);
            }
        }
        Ok(Listing { snapshots, unanswered: crate::fleet::Unanswered(silent) })
    }

    /// Has each pod but `except` remove its snapshot of that name.
    pub(super) async fn ask_to_remove(
        &self,
        tenant: &str,
        name: &str,
        except: Option<&String>,
    ) -> Result<()> {
        let mut named = self.ask_for_snapshots(tenant).await?.snapshots;
        named.retain(|it| it.name == name && it.pod.as_ref() != except);
        let path = format!("/peer/snapshots/{tenant}/{name}");
        let remove = async |pod: String| match pod == self.fleet.pod {
            true => self.manager.remove_own_snapshot(tenant, name).await,
            false => self.call_pod(&pod, Method::DELETE, &path, Body::empty()).await.map(drop),
        };
        join_all(named.into_iter().filter_map(|it| it.pod).map(remove)).await.into_iter().collect()
    }

    /// Copies a pod's snapshot to this one. This blocks.
    pub(super) fn download_snapshot(&self, pod: &str, stored: &str) -> Result<()> {
        let failed = |cause| Error::of_host(&format!("fetch the snapshot from {pod}"), cause);
        let (this, from) = (Arc::clone(Self::of(&self.manager)?), pod.to_owned());
        let path = format!("/peer/snapshot-files/{stored}");
        let call = async move { this.call_pod(&from, Method::GET, &path, Body::empty()).await };
        let body = wait(&self.runtime, call).map_err(failed)??.into_body();
        let archive =
            Download::of(body.into_data_stream().map_err(io::Error::other), &self.runtime);
        store::import(archive, &self.manager.home, stored).map_err(failed)
    }
}

async fn read<T: DeserializeOwned>(response: Response) -> Result<T> {
    let body = to_bytes(response.into_body(), MAX_ANSWER_BYTES).await.ok();
    let answer = body.and_then(|it| serde_json::from_slice(&it).ok());
    answer.ok_or_else(|| Kind::Unavailable.because("a pod's answer cannot be read"))
}
