//! Moves rows of usage between pods. Each row counts on one pod: a sandbox's own row goes where the
//! sandbox does, and the others leave a draining pod in parcels.

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};

use super::{Manager, Sandbox};
use crate::db;
use crate::error::Result;

const COLUMNS: &str = "tenant, sandbox, call, started_ms, wall, cpu, gb, gpu, sent, received";
const PARCEL_ROWS: u32 = 5000;

/// A row of the table, as [`COLUMNS`] has it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Line(String, String, Option<String>, i64, f64, f64, f64, f64, i64, i64);

impl Line {
    fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let (tenant, sandbox, call, started, wall, cpu, gb, gpu, sent, received) =
            row.try_into()?;
        Ok(Self(tenant, sandbox, call, started, wall, cpu, gb, gpu, sent, received))
    }
}

/// Rows on their way to one pod. It is offered to no other until that pod has refused it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Parcel {
    pub id: String,
    pub pod: String,
    pub lines: Vec<Line>,
}

impl Manager {
    pub(super) fn line_of(&self, sandbox: &Sandbox) -> Result<Option<Line>> {
        let query = format!(
            "SELECT {COLUMNS} FROM usage WHERE tenant = ?1 AND sandbox = ?2 AND call IS NULL"
        );
        Ok(self
            .db
            .lock()
            .query_row(&query, [&sandbox.tenant, sandbox.id()], Line::read)
            .optional()?)
    }

    pub(super) fn drop_line(&self, tenant: &str, id: &str) -> Result<()> {
        let own = "tenant = ?1 AND sandbox = ?2 AND call IS NULL";
        let line = take(&self.db.lock(), own, [tenant, id])?;
        self.count_cpu(&line, -1.0);
        Ok(())
    }

    /// Adds rows. With a `receipt`, a statement and the id for it, only if that changes something.
    pub(super) fn add_lines(&self, receipt: Option<(&str, &str)>, lines: &[Line]) -> Result<()> {
        {
            let mut db = self.db.lock();
            let change = db.transaction()?;
            if receipt.map(|(note, id)| change.execute(note, [id])).transpose()? == Some(0) {
                return Ok(());
            }
            for Line(tenant, sandbox, call, started, wall, cpu, gb, gpu, sent, received) in lines {
                let row = params![
                    tenant,
                    sandbox,
                    call,
                    started,
                    wall,
                    cpu,
                    gb,
                    gpu,
                    sent,
                    received,
                    self.next_number()
                ];
                change.prepare_cached(super::usage::ADD)?.execute(row)?;
            }
            change.commit()?;
        }
        self.count_cpu(lines, 1.0);
        Ok(())
    }

    fn count_cpu(&self, lines: &[Line], sign: f64) {
        let mut table = self.table();
        for Line(tenant, _, _, _, _, cpu, ..) in lines.iter().filter(|it| it.2.is_none()) {
            let total = &mut table.tenants.entry(tenant.clone()).or_default().cpu_seconds;
            *total = (*total + sign * cpu).max(0.0);
        }
    }

    /// Takes rows out for `pod`, sandboxes' before calls'. Those of its present sandboxes stay.
    pub fn pack_usage(&self, pod: &str) -> Result<Option<Parcel>> {
        let chosen = "number IN (SELECT number FROM usage WHERE (call IS NULL) = ?1 \
                      AND sandbox NOT IN (SELECT id FROM sandboxes) ORDER BY number LIMIT ?2)";
        let parcel = {
            let mut db = self.db.lock();
            let change = db.transaction()?;
            let mut lines = take(&change, chosen, params![true, PARCEL_ROWS])?;
            if lines.is_empty() {
                lines = take(&change, chosen, params![false, PARCEL_ROWS])?;
            }
            if lines.is_empty() {
                return Ok(None);
            }
            let parcel = Parcel { id: db::new_id()?, pod: pod.into(), lines };
            let row = [&parcel.id, &serde_json::to_string(&parcel)?];
            change.execute("INSERT INTO parcels_out VALUES (?, ?)", row)?;
            change.commit().map(|()| parcel)?
        };
        self.count_cpu(&parcel.lines, -1.0);
        Ok(Some(parcel))
    }

    /// The parcels to which no answer has come.
    pub fn open_parcels(&self) -> Result<Vec<Parcel>> {
        let db = self.db.lock();
        let mut query = db.prepare_cached("SELECT parcel FROM parcels_out")?;
        let parcels =
            query.query_and_then([], |row| Ok(serde_json::from_str(&row.get::<_, String>(0)?)?));
        parcels?.collect()
    }

    /// Notes the answer to a parcel. One that was refused counts here again.
    pub fn close_parcel(&self, parcel: &Parcel, was_taken: bool) -> Result<()> {
        let receipt = ("DELETE FROM parcels_out WHERE id = ?1", &*parcel.id);
        self.add_lines(Some(receipt), if was_taken { &[] } else { &parcel.lines })
    }

    /// Takes in a parcel once, however often it comes. Says whether it has been taken, now or
    /// before. A refusal lasts, since a copy that was delayed may still arrive.
    pub fn take_parcel(&self, parcel: &Parcel, wanted: bool) -> Result<bool> {
        let note = format!("INSERT OR IGNORE INTO parcels_in VALUES (?1, {wanted})");
        self.add_lines(Some((&note, &parcel.id)), if wanted { &parcel.lines } else { &[] })?;
        let taken = "SELECT taken FROM parcels_in WHERE id = ?1";
        Ok(self.db.lock().query_row(taken, [&parcel.id], |row| row.get(0))?)
    }
}

fn take(db: &Connection, chosen: &str, values: impl rusqlite::Params) -> Result<Vec<Line>> {
    let mut delete =
        db.prepare_cached(&format!("DELETE FROM usage WHERE {chosen} RETURNING {COLUMNS}"))?;
    Ok(delete.query_map(values, Line::read)?.collect::<Result<_, _>>()?)
}
