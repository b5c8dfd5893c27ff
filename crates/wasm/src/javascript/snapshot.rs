//! Builds the JavaScript guest: QuickJS with its runtime made and our driver loaded.

use bulkhead_plan::code::Verdict;
use bulkhead_plan::report::Exit;
use wasmtime::{AsContextMut, Instance, InstancePre, Module, Store, bail};
use wasmtime_wizer::{InstanceState, SnapshotVal, ValType, Wizer};

use super::api::Js;
use crate::error::{Doing, Error, Result};
use crate::host::{Host, Machine};
use crate::line::Line;
use crate::{Engine, Grants, Limits, Output, sources};

/// The global that holds the driver's object.
pub const DRIVER: &str = "__bulkhead";
/// The build has 1 MiB of stack in its memory. The rest is for raising the error.
const STACK_BYTES: u32 = 896 << 10;
const FAILED: &str = "cannot pre-initialise QuickJS";

/// Turns `quickjs.wasm`, from the `quickjs-wasi` package, into the JavaScript guest.
pub fn preinitialise_javascript(engine: &Engine, quickjs: &[u8]) -> Result<Vec<u8>> {
    let mut wizer = Wizer::new();
    wizer.init_func("_initialize");
    let (context, instrumented) = wizer.instrument(quickjs).doing(FAILED)?;
    let linked = super::link(&Module::new(&engine.0, instrumented).doing(FAILED)?)?;
    let line = Line::new(|_: Output<'_>| Ok(()));
    let mut guest = None;
    let mut machine = Machine::new(&engine.0, &Grants::default(), line)?;
    let verdict = machine.run(&Limits::default(), false, async |store| {
        let instance = initialise(store, &linked).await?;
        guest = Some(wizer.snapshot(&context, &mut Ready(store, instance)).await?);
        Ok(Verdict::fatal(Exit::exited(0)))
    });
    guest.ok_or_else(|| Error::new(format!("{FAILED}: {}", verdict.notes.join("; "))))
}

async fn initialise(
    store: &mut Store<Host>,
    linked: &InstancePre<Host>,
) -> wasmtime::Result<Instance> {
    let instance = linked.instantiate_async(&mut *store).await?;
    let js = &mut Js::attach(store.as_context_mut(), instance)?;
    js.call("_initialize", &[]).await?;
    js.call("qjs_init", &[]).await?;
    js.call("qjs_set_max_stack_size", &[STACK_BYTES]).await?;
    for hook in ["interrupt_handler", "promise_rejection_handler", "module_loader"] {
        js.call(&format!("qjs_set_{hook}"), &[1]).await?;
    }
    let parts = sources::JAVASCRIPT_GUEST.concat();
    let source = format!(
        "(host => {{ 'use strict'; {parts}\nObject.defineProperty(globalThis, '{DRIVER}', {{ value: driver }}); }})"
    );
    let make = js.eval(&source, "bulkhead:driver", 0).await?;
    let host = js.with("qjs_new_host_function", b"host", |at, length| [at, length, 3]).await?;
    let this = js.call("qjs_get_undefined", &[]).await?;
    if js.call("qjs_is_exception", &[make]).await? != 0
        || js.apply(make, this, &[host]).await?.is_none()
    {
        let error = js.call("qjs_get_exception", &[]).await?;
        bail!("the driver failed: {}", js.text(error).await?);
    }
    js.call("qjs_run_gc", &[]).await.map(|_| instance)
}

struct Ready<'a>(&'a mut Store<Host>, Instance);

/// Wizer asks only for exports that it added itself, and QuickJS has only 32-bit globals.
impl InstanceState for Ready<'_> {
    async fn global_get(&mut self, name: &str, _: ValType) -> SnapshotVal {
        let global = self.1.get_global(&mut *self.0, name);
        SnapshotVal::I32(global.and_then(|it| it.get(&mut *self.0).i32()).unwrap_or(0))
    }

    async fn memory_contents(&mut self, name: &str, contents: impl FnOnce(&[u8]) + Send) {
        let memory = self.1.get_memory(&mut *self.0, name);
        contents(memory.map_or(&[], |memory| memory.data(&*self.0)));
    }
}
