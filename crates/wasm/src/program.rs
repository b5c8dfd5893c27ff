//! A WASI command: a preview 1 module with `_start`, or a component that exports `wasi:cli/run`.

use bulkhead_plan::code::Verdict;
use bulkhead_plan::report::Exit;
use wasmtime::{ExternType, InstancePre, Linker, Module, Store, component};
use wasmtime_wasi::p2::bindings::CommandPre;

use crate::engine::{Code, Compiled};
use crate::error::{Doing, Error, Result};
use crate::host::{Host, Machine};
use crate::line::{Line, Sink};
use crate::{Grants, Limits};

pub(crate) const UNLINKED: &str = "it imports something that is not part of WASI";
const ENTRY: &str = "_start";

/// A program that is linked and ready. Each run gets a fresh instance.
#[derive(Clone)]
pub struct Program(Linked);

#[derive(Clone)]
enum Linked {
    Module(InstancePre<Host>),
    Component(CommandPre<Host>),
}

impl Program {
    /// Links it to WASI, and refuses it if it needs more or has no entry point.
    pub fn new(compiled: &Compiled) -> Result<Self> {
        match &compiled.0 {
            Code::Module(module) => {
                let takes_nothing =
                    |it: &wasmtime::FuncType| it.params().chain(it.results()).count() == 0;
                if !matches!(module.get_export(ENTRY), Some(ExternType::Func(it)) if takes_nothing(&it))
                {
                    return Err(Error::new(
                        "it exports no `_start` function, so it is not a command",
                    ));
                }
                let linked = preview1(module)?.instantiate_pre(module).doing(UNLINKED)?;
                Ok(Self(Linked::Module(linked)))
            }
            Code::Component(component) => {
                let mut linker = preview2(component)?;
                wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)
                    .doing(UNLINKED)?;
                let command = CommandPre::new(linker.instantiate_pre(component).doing(UNLINKED)?);
                Ok(Self(Linked::Component(command.doing("it does not export wasi:cli/run")?)))
            }
        }
    }

    /// Runs it on this thread, which must not be one of an async runtime.
    pub fn run(&self, grants: &Grants, limits: &Limits, sink: impl Sink) -> Result<Verdict> {
        let engine = match &self.0 {
            Linked::Module(linked) => linked.module().engine(),
            Linked::Component(linked) => linked.engine(),
        };
        // With that set, preview 1 would also sleep on this thread, out of the wall time's reach.
        let grants = Grants { inline_files: false, ..grants.clone() };
        let mut machine = Machine::new(engine, &grants, Line::new(sink))?;
        Ok(machine.run(limits, false, async |store| {
            Ok(Verdict::fatal(Exit::exited(self.start(store).await?)))
        }))
    }

    async fn start(&self, store: &mut Store<Host>) -> wasmtime::Result<u8> {
        match &self.0 {
            Linked::Module(linked) => {
                let instance = linked.instantiate_async(&mut *store).await?;
                let entry = instance.get_typed_func::<(), ()>(&mut *store, ENTRY)?;
                entry.call_async(store, ()).await.map(|()| 0)
            }
            Linked::Component(linked) => {
                let command = linked.instantiate_async(&mut *store).await?;
                Ok(command.wasi_cli_run().call_run(store).await?.is_err().into())
            }
        }
    }
}

pub(crate) fn preview1(module: &Module) -> Result<Linker<Host>> {
    let mut linker = Linker::new(module.engine());
    wasmtime_wasi::p1::add_to_linker_async(&mut linker, |host: &mut Host| &mut host.wasi)
        .doing(UNLINKED)?;
    Ok(linker)
}

pub(crate) fn preview2(component: &component::Component) -> Result<component::Linker<Host>> {
    let mut linker = component::Linker::new(component.engine());
    wasmtime_wasi::p2::add_to_linker_async(&mut linker).doing(UNLINKED)?;
    Ok(linker)
}
