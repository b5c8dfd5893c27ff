//! The host's side of QuickJS: its imports, and the event loop. The rest is `guests/quickjs.js`.

mod api;
mod files;
mod snapshot;

use std::time::Duration;

use wasmtime::{AsContextMut, Caller, InstancePre, Linker, Module, Store, bail};

use self::api::{Handle, Js};
pub use self::snapshot::preinitialise_javascript;
use crate::Folder;
use crate::error::{Doing, Result};
use crate::guest::hear;
use crate::host::Host;
use crate::program::preview1;

#[derive(Default)]
pub(crate) struct State {
    pub folders: Vec<Folder>,
    exports: Option<(wasmtime::Instance, wasmtime::Memory)>,
    /// The driver's object.
    driver: Handle,
    /// Stays set until the driver is back in charge, so that no handler outlasts an interrupt.
    interrupted: bool,
}

pub(crate) fn link(module: &Module) -> Result<InstancePre<Host>> {
    let mut linker = preview1(module)?;
    let linked = add_imports(&mut linker).and_then(|()| linker.instantiate_pre(module));
    linked.doing("it is not the JavaScript guest")
}

fn add_imports(linker: &mut Linker<Host>) -> wasmtime::Result<()> {
    type From<'a> = Caller<'a, Host>;
    linker.func_wrap("env", "host_get_timezone_offset", |_: u32, _: u32| 0)?;
    linker.func_wrap("env", "host_interrupt", |mut from: From<'_>| {
        u32::from(interrupted(from.data_mut()))
    })?;
    linker.func_wrap_async(
        "env",
        "host_call",
        |mut from: From<'_>, call: (u32, u32, u32, u32, u32)| {
            Box::new(async move { serve(&mut Js(from.as_context_mut()), call.3, call.4).await })
        },
    )?;
    linker.func_wrap_async(
        "env",
        "host_promise_rejection",
        |mut from: From<'_>, (promise, reason, handled): (u32, u32, u32)| {
            Box::new(async move {
                let js = &mut Js(from.as_context_mut());
                let method = if handled == 0 { "rejected" } else { "handled" };
                match js.invoke(method, &[promise, reason]).await? {
                    Some(nothing) => js.free(nothing).await,
                    None => js.forget_exception().await,
                }
            })
        },
    )?;
    linker.func_wrap_async(
        "env",
        "host_module_normalize",
        |mut from: From<'_>, (base, name): (u32, u32)| {
            Box::new(async move {
                let js = &mut Js(from.as_context_mut());
                let (base, name) = (js.c_string(base)?, js.c_string(name)?);
                match js.ask("resolve", &[&base, &name]).await? {
                    Some(path) => js.put(path.as_bytes()).await,
                    None => Ok(0),
                }
            })
        },
    )?;
    linker.func_wrap_async(
        "env",
        "host_module_load",
        |mut from: From<'_>, (name, length_at): (u32, u32)| {
            Box::new(async move {
                let js = &mut Js(from.as_context_mut());
                let name = js.c_string(name)?;
                let Some(source) = js.ask("load", &[&name]).await? else { return Ok(0) };
                js.write(length_at, &(source.len() as u32).to_le_bytes())?;
                js.put(source.as_bytes()).await
            })
        },
    )?;
    Ok(())
}

fn interrupted(host: &mut Host) -> bool {
    host.javascript.interrupted |= host.line.take_interrupt();
    host.javascript.interrupted
}

/// The driver's one host function: `host(operation, text, more)`.
async fn serve(js: &mut Js<'_>, count: u32, list: u32) -> wasmtime::Result<Handle> {
    if count != 3 {
        bail!("the host function takes three arguments");
    }
    let [operation, text, more] = [0, 4, 8].map(|offset| js.word(list.saturating_add(offset)));
    let (operation, text, more) = (js.text(operation?).await?, js.text(text?).await?, more?);
    let line = js.0.data().line.clone();
    match &*operation {
        "stdout" | "stderr" => line.write(operation == "stderr", text.as_bytes())?,
        "say" => hear(&line, &text)?,
        "random" => {
            let mut seed = [0; 16];
            rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
            return js.buffer(&seed).await;
        }
        "halt" => js.0.data_mut().javascript.interrupted = true,
        "decode" => {
            let bytes = js.bytes(more).await?;
            return js.string(&String::from_utf8_lossy(&bytes)).await;
        }
        "script" | "parse" => {
            let name = js.text(more).await?;
            let only = if operation == "parse" { api::COMPILE_ONLY } else { 0 };
            return js.eval(&text, &name, api::ASYNC | only).await;
        }
        _ => return files::serve(js, &operation, &text, more).await,
    }
    js.call("qjs_get_undefined", &[]).await
}

pub(crate) async fn instantiate(
    store: &mut Store<Host>,
    linked: &InstancePre<Host>,
) -> wasmtime::Result<()> {
    let instance = linked.instantiate_async(&mut *store).await?;
    let js = &mut Js::attach(store.as_context_mut(), instance)?;
    let global = js.call("qjs_get_global", &[]).await?;
    js.0.data_mut().javascript.driver = js.property(global, snapshot::DRIVER).await?;
    Ok(())
}

/// Runs jobs and timers until the driver gives its verdict.
pub(crate) async fn run(store: &mut Store<Host>, cell: &str) -> wasmtime::Result<String> {
    let line = store.data().line.clone();
    let js = &mut Js(store.as_context_mut());
    let mut answer = js.ask("begin", &[cell]).await?;
    loop {
        let mut sound = answer.is_some();
        while sound
            && !interrupted(js.0.data_mut())
            && js.call("qjs_is_job_pending", &[]).await? != 0
        {
            sound = js.call("qjs_execute_pending_job", &[]).await? as i32 >= 0;
        }
        let stopped = interrupted(js.0.data_mut());
        if stopped || !sound {
            js.0.data_mut().javascript.interrupted = false;
            return abandon(js, stopped).await;
        }
        answer = js.ask("step", &[]).await?;
        match answer.as_deref().map(|said| (said, said.parse())) {
            None | Some((_, Ok(0))) => {}
            Some((_, Ok(millis))) => {
                _ = tokio::time::timeout(Duration::from_millis(millis), line.bell.notified()).await;
            }
            Some((verdict, Err(_))) => return Ok(verdict.into()),
        }
    }
}

/// The verdict after an error that the driver could not catch.
async fn abandon(js: &mut Js<'_>, interrupted: bool) -> wasmtime::Result<String> {
    let error = js.call("qjs_get_exception", &[]).await?;
    match js.invoke(if interrupted { "interrupted" } else { "failed" }, &[error]).await? {
        Some(verdict) => js.text(verdict).await,
        None => bail!("the JavaScript driver failed"),
    }
}
