//! Interpreters in a sandbox, which keep their variables from call to call.
//!
//! Each is a held command, so it outlasts the server unless a cell was running at that moment.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use bulkhead_plan::Tool;
use bulkhead_plan::code::{Language, Verdict};
use bulkhead_runtime::kept::{Handle, Process, Streams};
use bulkhead_tools::code::{About, Cell, Context, Interrupter, Output, interpreter_command};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use utoipa::ToSchema;

use super::{Access, Connection, Sandbox, Usage, lock};
use crate::db;
use crate::error::{Error, Kind, Result, quoted};

const MAX_CONTEXTS: usize = 32;
/// Cells of one context that run or wait.
const MAX_CELLS: usize = 16;
const MAX_OUTPUT: u64 = 64 << 20;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ContextInfo {
    /// A language's name is the id of its default context.
    pub id: String,
    #[schema(value_type = String)]
    pub language: Language,
    pub folder: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContextRecord {
    info: ContextInfo,
    /// Whether a cell is running, whose replies another server could not tell from the next one's.
    pub busy: bool,
}

#[derive(Clone, Debug)]
pub struct NewCell {
    pub code: String,
    /// Its context. Without one, the default context of `language`.
    pub context: Option<String>,
    pub language: Language,
    pub timeout: Option<Duration>,
}

#[derive(Debug)]
pub enum CodeEvent {
    Output(Output),
    Done(Verdict, Usage),
    Lost(Error),
}

#[derive(Debug, Default)]
pub struct Contexts(Mutex<BTreeMap<String, Arc<Slot>>>);

#[derive(Default)]
struct Slot {
    context: Arc<tokio::sync::Mutex<Option<Context>>>,
    controls: Mutex<Option<(Interrupter, Arc<Handle>)>>,
    cells: AtomicUsize,
    /// All that it has been given.
    given: AtomicUsize,
}

impl std::fmt::Debug for Slot {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Slot")
    }
}

impl Slot {
    fn end(&self) {
        if let Some((interrupter, handle)) = lock(&self.controls).take() {
            handle.kill();
            interrupter.hang_up();
        }
    }

    fn interrupt(&self) {
        lock(&self.controls).iter().for_each(|(interrupter, _)| interrupter.interrupt());
    }
}

impl Contexts {
    pub fn have_cells(&self) -> bool {
        lock(&self.0).values().any(|it| it.cells.load(Relaxed) > 0)
    }

    pub fn clear(&self) {
        std::mem::take(&mut *lock(&self.0)).values().for_each(|slot| slot.end());
    }

    fn slot(&self, id: &str) -> Arc<Slot> {
        lock(&self.0).entry(id.into()).or_default().clone()
    }
}

impl Access {
    pub async fn contexts(&self) -> Result<Vec<ContextInfo>> {
        self.permit(Tool::RunCode).await?;
        Ok(self.read(|record| record.contexts.iter().map(|it| it.info.clone()).collect()))
    }

    /// Its interpreter starts with its first cell.
    pub async fn new_context(
        &self,
        language: Language,
        folder: Option<String>,
    ) -> Result<ContextInfo> {
        self.permit(Tool::RunCode).await?;
        if folder.as_ref().is_some_and(|it| it.len() > 4096) {
            return Kind::BadRequest.fail("a folder's path may have 4096 bytes");
        }
        self.add_context(ContextInfo { id: db::new_id()?, language, folder })
    }

    fn add_context(&self, info: ContextInfo) -> Result<ContextInfo> {
        self.write(|record| {
            if record.contexts.iter().all(|it| it.info.id != info.id) {
                if record.contexts.len() >= MAX_CONTEXTS {
                    return Kind::Quota.fail(format!("a sandbox may have {MAX_CONTEXTS} contexts"));
                }
                record.contexts.push(ContextRecord { info: info.clone(), busy: false });
            }
            Ok(info)
        })?
    }

    pub async fn context(&self, id: &str) -> Result<ContextInfo> {
        let found = self.contexts().await?.into_iter().find(|it| it.id == id);
        found.ok_or_else(|| Kind::NotFound.because(format!("there is no context {}", quoted(id))))
    }

    /// Interrupts its running cell, as Ctrl-C would.
    pub async fn interrupt(&self, id: &str) -> Result<()> {
        self.context(id).await.map(|_| self.contexts.slot(id).interrupt())
    }

    /// Ends its interpreter. The next cell starts another, with no variables.
    pub async fn restart_context(&self, id: &str) -> Result<()> {
        let id = self.context(id).await?.id;
        self.run(move |this| {
            lock(&this.contexts.0).remove(&id).iter().for_each(|slot| slot.end());
            this.held_worker(&id)?.iter().for_each(end_worker);
            Ok(())
        })
        .await
    }

    pub async fn remove_context(&self, id: &str) -> Result<()> {
        self.restart_context(id).await?;
        self.write(|record| record.contexts.retain(|it| it.info.id != id))
    }

    /// Runs a cell after those that wait. Dropping its events interrupts it.
    pub async fn run_code(&self, new: NewCell) -> Result<mpsc::Receiver<CodeEvent>> {
        self.run_adjusted(new, |_| {}).await.map(|(_, events)| events)
    }

    /// The same with further settings. It also returns the cell's number in its context.
    pub async fn run_adjusted(
        &self,
        new: NewCell,
        adjust: impl FnOnce(&mut Cell),
    ) -> Result<(usize, mpsc::Receiver<CodeEvent>)> {
        self.permit(Tool::RunCode).await?;
        self.check_cpu_quota()?;
        let default =
            ContextInfo { id: new.language.name().into(), language: new.language, folder: None };
        let info = match &new.context {
            Some(id) => self.context(id).await?,
            None => self.context(&default.id).await.or_else(|_| self.add_context(default))?,
        };
        let slot = self.contexts.slot(&info.id);
        if slot.cells.fetch_update(Relaxed, Relaxed, |n| (n < MAX_CELLS).then_some(n + 1)).is_err()
        {
            return Kind::RateLimited.fail(format!("{MAX_CELLS} cells wait for this context"));
        }
        let mut cell = Cell::new(new.code);
        adjust(&mut cell);
        let number = slot.given.fetch_add(1, Relaxed) + 1;
        cell.timeout = new.timeout.into_iter().chain(self.plan.limits.timeout).min();
        cell.max_output = Some(MAX_OUTPUT);
        let (sender, events) = mpsc::channel(8);
        tokio::spawn(self.sandbox.clone().take_turn(slot, info, cell, sender));
        Ok((number, events))
    }
}

impl Sandbox {
    async fn take_turn(
        self: Arc<Self>,
        slot: Arc<Slot>,
        info: ContextInfo,
        cell: Cell,
        events: mpsc::Sender<CodeEvent>,
    ) {
        let mut context = slot.context.clone().lock_owned().await;
        let (done, mut finished) = tokio::sync::oneshot::channel();
        let (runtime, theirs, sender) =
            (tokio::runtime::Handle::current(), slot.clone(), events.clone());
        // A cell can run for hours, too long to take a thread from the pool.
        let work = move || {
            let _entered = runtime.enter();
            let end = self.run_cell(&theirs, &mut context, &info, cell, &sender);
            _ = done.send((end.unwrap_or_else(CodeEvent::Lost), context));
        };
        if !events.is_closed() {
            _ = thread::Builder::new().name("cell".into()).spawn(work);
        } else {
            drop(work);
        }
        let ended = tokio::select! {
            biased;
            ended = &mut finished => ended,
            // An interrupt that comes before the cell has begun is lost, so it is repeated.
            () = events.closed() => loop {
                slot.interrupt();
                if let Ok(ended) = tokio::time::timeout(Duration::from_secs(1), &mut finished).await {
                    break ended;
                }
            },
        };
        slot.cells.fetch_sub(1, Relaxed);
        let lost = |cause| CodeEvent::Lost(Error::of_host("start the cell", cause));
        _ = events.send(ended.map_or_else(lost, |(end, _turn)| end)).await;
    }

    fn run_cell(
        &self,
        slot: &Slot,
        context: &mut Option<Context>,
        info: &ContextInfo,
        cell: Cell,
        events: &mpsc::Sender<CodeEvent>,
    ) -> Result<CodeEvent> {
        let set_busy = |busy| {
            self.write(|record| {
                let own = record.contexts.iter_mut().find(|it| it.info.id == info.id);
                own.is_some_and(|it| std::mem::replace(&mut it.busy, busy))
            })
        };
        let was_busy = set_busy(true)?;
        let has_ended = |(_, handle): &(_, Arc<Handle>)| !matches!(handle.try_wait(), Ok(None));
        if lock(&slot.controls).as_ref().is_none_or(has_ended) {
            *context = None;
        }
        let mut bytes = [cell.code.len() as u64, 0];
        let (outcome, usage) = self.metered("code", || {
            let run = || {
                let mut live =
                    context.take().map_or_else(|| self.open(slot, info, was_busy), Ok)?;
                let outcome = live.run(cell, |output| {
                    if let Output::Stdout(text) | Output::Stderr(text) = &output {
                        bytes[1] += text.len() as u64;
                    }
                    _ = events.blocking_send(CodeEvent::Output(output));
                });
                *context = Some(live).filter(Context::is_alive);
                Result::<_>::Ok(outcome?)
            };
            ({ run }(), bytes)
        });
        if self.gone.is_cancelled() {
            return Err(self.why_gone());
        }
        let mut verdict = outcome.map(|it| it.verdict);
        if context.is_none() {
            let worker = lock(&slot.controls).as_ref().map(|(_, handle)| handle.try_wait());
            // Only the worker's report says that it could not start, or ran out of memory.
            if let (Some(Ok(Some(report))), Ok(verdict)) = (worker, &mut verdict)
                && !report.notes.is_empty()
            {
                (verdict.exit, verdict.notes) = (report.exit, report.notes);
            }
            // The next cell would take up a worker that is still ending.
            let ending = lock(&slot.controls).as_ref().map(|(_, handle)| handle.clone());
            slot.end();
            ending.inspect(|handle| _ = handle.wait());
        }
        set_busy(false)?;
        verdict.map(|verdict| CodeEvent::Done(verdict, usage))
    }

    /// Takes up the interpreter that an earlier server left, or else starts one.
    fn open(&self, slot: &Slot, info: &ContextInfo, was_busy: bool) -> Result<Context> {
        let held = self.held_worker(&info.id)?;
        held.iter().filter(|_| was_busy).for_each(end_worker);
        let worker = match held.filter(|it| !was_busy && matches!(it.handle.try_wait(), Ok(None))) {
            Some(worker) => worker,
            None => {
                let folder = info.folder.as_deref().map(Path::new);
                let command = interpreter_command(info.language, folder);
                self.kept.launch(
                    &command,
                    Streams::Pipes { stdin: true },
                    Some(&label(&info.id)),
                )?
            }
        };
        let mut worker = Connection::new(worker)?;
        let pair = || {
            let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
            theirs.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(theirs).map(|theirs| (ours, theirs))
        };
        let (ours, mut theirs) = pair().map_err(|cause| Error::of_host("make a socket", cause))?;
        let context = Context::attach(ours, About::new(self.id(), self.plan.tier, info.language))?;
        *lock(&slot.controls) = Some((context.interrupter(), worker.handle.clone()));
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut worker, &mut theirs).await });
        Ok(context)
    }

    fn held_worker(&self, id: &str) -> Result<Option<Process>> {
        let job = self.kept.held()?.into_iter().rfind(|job| job.label == label(id));
        // It may have ended since it was listed.
        Ok(job.and_then(|job| self.kept.attach(job.id).ok()))
    }
}

fn end_worker(worker: &Process) {
    worker.handle.kill();
    _ = worker.handle.wait();
}

fn label(id: &str) -> String {
    format!("context {id}")
}
