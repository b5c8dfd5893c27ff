//! Prometheus metrics.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use axum::extract::{FromRequestParts, State};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::observe::Watcher;
use crate::error::{Error, Result};
use crate::manager::Caller;

const TEXT: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
pub struct Metrics {
    calls: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram, fn() -> Histogram>,
}

impl Metrics {
    pub fn new() -> Self {
        let seconds = || Histogram::new(exponential_buckets(0.001, 2.0, 15));
        Self { calls: Family::default(), seconds: Family::new_with_constructor(seconds) }
    }

    pub fn count(&self, route: &str, status: u16, took: Duration) {
        let mut labels = vec![("route", route.to_owned())];
        self.seconds.get_or_create(&labels).observe(took.as_secs_f64());
        labels.push(("status", status.to_string()));
        self.calls.get_or_create(&labels).inc();
    }
}

pub async fn show(
    State(watcher): State<Arc<Watcher>>,
    mut parts: Parts,
) -> Result<impl IntoResponse> {
    let (manager, metrics) = (&watcher.manager, &watcher.metrics);
    Caller::from_request_parts(&mut parts, manager).await?.require_operator()?;
    let sandboxes = Family::<Labels, Gauge>::default();
    for sandbox in manager.all() {
        let state = if sandbox.read(|it| it.paused) { "paused" } else { "running" };
        sandboxes
            .get_or_create(&vec![("tenant", sandbox.tenant.clone()), ("state", state.into())])
            .inc();
    }
    let cpu = Family::<Labels, Counter<f64, AtomicU64>>::default();
    for (tenant, seconds) in manager.cpu_totals() {
        cpu.get_or_create(&vec![("tenant", tenant)]).inc_by(seconds);
    }

    let mut registry = Registry::with_prefix("bulkhead");
    registry.register("calls", "Calls that were answered", metrics.calls.clone());
    registry.register("call_seconds", "The time until an answer began", metrics.seconds.clone());
    registry.register("sandboxes", "Sandboxes", sandboxes);
    registry.register("cpu_seconds", "CPU time that sandboxes have used", cpu);
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|cause| Error::of_host("write the metrics", cause))?;
    Ok(([(header::CONTENT_TYPE, TEXT)], text))
}
