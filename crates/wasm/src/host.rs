//! One guest's store, and a call into it within limits.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use bulkhead_plan::Access;
use bulkhead_plan::code::Verdict;
use bulkhead_plan::report::{Exit, Reason};
use bulkhead_plan::text::Printable;
use tokio::runtime::Runtime;
use tokio::time::sleep;
use wasmtime::{Store, Trap, WasmBacktrace};
use wasmtime_wasi::p1::WasiP1Ctx;
use wasmtime_wasi::{FsPerms, I32Exit, WasiCtxBuilder, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use crate::error::{Doing, Result, one_line};
use crate::limits::{GRACE, Limiter, Limits, Stop};
use crate::line::{Line, Stream};
use crate::{Grants, http, javascript};

/// The clock is looked at after this much fuel, which is a few milliseconds.
const FUEL_SLICE: u64 = 10_000_000;
/// Wasmtime counts in a signed number.
const ENDLESS_FUEL: u64 = i64::MAX as u64;
const SIGPIPE: u8 = 13;

/// All that the host keeps for one guest.
pub(crate) struct Host {
    pub wasi: WasiP1Ctx,
    http: WasiHttpCtx,
    client: http::Client,
    pub limiter: Limiter,
    pub line: Arc<Line>,
    pub javascript: javascript::State,
}

impl WasiView for Host {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        self.wasi.ctx()
    }
}

impl WasiHttpView for Host {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        let table = self.wasi.ctx().table;
        WasiHttpCtxView { hooks: &mut self.client, table, ctx: &mut self.http }
    }
}

fn wasi(grants: &Grants, line: &Arc<Line>) -> Result<WasiP1Ctx> {
    let mut wasi = WasiCtxBuilder::new();
    wasi.args(&grants.args).envs(&grants.env).allow_blocking_current_thread(grants.inline_files);
    let stream = |stderr| Stream { line: line.clone(), stderr };
    wasi.stdout(stream(false)).stderr(stream(true));
    if grants.stdin {
        wasi.inherit_stdin();
    }
    if let Some(cwd) = &grants.cwd {
        wasi.initial_cwd(cwd);
    }
    for folder in &grants.folders {
        let writable = folder.access == Access::ReadWrite;
        let rights = if writable { FsPerms::ReadWrite } else { FsPerms::ReadOnly };
        wasi.preopened_dir(&folder.source, &folder.target, rights)
            .doing(&format!("cannot open {}", Printable(&folder.source.to_string_lossy())))?;
    }
    let online = grants.network;
    wasi.allow_tcp(online).allow_udp(online).allow_ip_name_lookup(online);
    if online {
        wasi.inherit_network();
    }
    Ok(wasi.build_p1())
}

/// A store, and the runtime that its waits need.
pub(crate) struct Machine {
    pub store: Store<Host>,
    runtime: Detached,
}

/// A runtime that does not wait for a blocked file call when it is dropped.
struct Detached(Option<Runtime>);

impl Drop for Detached {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Machine {
    pub fn new(engine: &wasmtime::Engine, grants: &Grants, line: Arc<Line>) -> Result<Self> {
        let host = Host {
            wasi: wasi(grants, &line)?,
            http: WasiHttpCtx::new(),
            client: http::Client::new(grants),
            limiter: Limiter::default(),
            line,
            javascript: javascript::State::default(),
        };
        let mut store = Store::new(engine, host);
        store.limiter(|host| &mut host.limiter);
        store.fuel_async_yield_interval(Some(FUEL_SLICE)).doing("cannot meter fuel")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self { store, runtime: Detached(Some(runtime.doing("cannot start a runtime")?)) })
    }

    /// Runs `work` to its verdict. With `gentle`, the wall time and the output limit first
    /// interrupt the guest, which may then live on.
    pub fn run(
        &mut self,
        limits: &Limits,
        gentle: bool,
        work: impl AsyncFnOnce(&mut Store<Host>) -> wasmtime::Result<Verdict>,
    ) -> Verdict {
        let Self { store, runtime: Detached(Some(runtime)) } = self else {
            return Verdict::fatal(Exit::SETUP_FAILED);
        };
        let Host { limiter, line, .. } = store.data_mut();
        (limiter.limits, limiter.refused) = (limits.clone(), false);
        let line = line.clone();
        line.begin(limits.output, gentle);
        let fuel = limits.fuel.unwrap_or(u64::MAX).min(ENDLESS_FUEL);

        let ended = runtime.block_on(async {
            store.set_fuel(fuel)?;
            tokio::select! {
                biased;
                stop = pin!(overdue(&line, limits, gentle)) => Err(stop.into()),
                ended = pin!(work(store)) => ended,
            }
        });
        let mut verdict = ended.unwrap_or_else(|error| verdict_of(&error));
        // With no room for an error, QuickJS throws `null`.
        let speechless = verdict.error.as_ref().is_some_and(|error| error.message == "null");
        let starved = store.data().limiter.refused
            && (speechless || matches!(verdict.exit.reason, Reason::Trap | Reason::OutOfMemory));
        if let Some(limit) = line.passed().or(starved.then_some(Reason::OutOfMemory)) {
            verdict.blame(limit);
            verdict.notes.clear();
        }
        line.take_interrupt();
        verdict.fuel = Some(fuel - store.get_fuel().unwrap_or(0));
        verdict
    }
}

/// Ends when the guest must.
async fn overdue(line: &Line, limits: &Limits, gentle: bool) -> Stop {
    let timeout = async {
        match limits.timeout {
            Some(time) => sleep(time).await,
            None => pending().await,
        }
    };
    let flood = async {
        while line.passed().is_none() {
            line.flooded.notified().await;
        }
    };
    tokio::select! {
        () = timeout => line.pass(Reason::Timeout),
        () = flood => {}
    }
    if gentle {
        sleep(GRACE).await;
    }
    Stop(line.passed().unwrap_or(Reason::Timeout))
}

fn verdict_of(error: &wasmtime::Error) -> Verdict {
    if let Some(I32Exit(status)) = error.downcast_ref() {
        return Verdict::fatal(Exit::exited(*status as u8));
    }
    let exit = match (error.downcast_ref::<Stop>(), error.downcast_ref::<Trap>()) {
        (Some(Stop(Reason::Signal)), _) => Exit::signal(SIGPIPE),
        (Some(Stop(reason)), _) => Exit::because(*reason),
        (_, Some(Trap::OutOfFuel)) => Exit::because(Reason::OutOfFuel),
        (_, Some(Trap::StackOverflow)) => Exit::because(Reason::StackOverflow),
        _ => Exit::because(Reason::Trap),
    };
    let mut verdict = Verdict::fatal(exit);
    if exit.reason == Reason::Trap {
        let frames = error.downcast_ref::<WasmBacktrace>().map_or(&[][..], WasmBacktrace::frames);
        let place = frames.iter().find_map(|frame| frame.func_name());
        let place = place.map(|name| format!(" in {name}")).unwrap_or_default();
        let cause = wasmtime::format_err!("{}{place}", error.root_cause());
        verdict.notes.push(one_line(&cause));
    }
    verdict
}
