//! Reads a sandbox's audit log.

use std::sync::Arc;

use bulkhead_audit::Reader;
use serde_json::Value;

use super::Sandbox;
use crate::error::{Error, Result};

impl Sandbox {
    /// Up to `limit` records, past the first `after`. It has a log for each keeper that it has had.
    pub async fn audit(self: &Arc<Self>, after: usize, limit: usize) -> Result<Vec<Value>> {
        let failed = |cause| Error::of_host("read the audit log", cause);
        let mut logs =
            self.run(move |this| this.manager.home.audit().list().map_err(failed)).await?;
        logs.retain(|it| it.name == self.id());
        if let Some(fleet) =
            self.manager.handover.get().filter(|_| self.read(|it| it.travel.moves > 0))
        {
            logs.extend(fleet.other_logs(self.id(), logs.clone()).await?);
            logs.sort();
        }
        self.run(move |_| {
            let read = || {
                let (mut records, mut seen) = (Vec::new(), 0);
                for log in logs {
                    let mut reader = Reader::open(&log.path)?;
                    while let Some((_, record)) = reader.record()?.filter(|_| records.len() < limit)
                    {
                        seen += 1;
                        records.extend((seen > after).then(|| without_host_paths(record)));
                    }
                }
                std::io::Result::Ok(records)
            };
            read().map_err(failed)
        })
        .await
    }
}

/// The plan at a log's start names the operator's files, and where secrets come from.
fn without_host_paths(mut record: Value) -> Value {
    record.as_object_mut().map(|fields| fields.remove("plan"));
    record
}
