//! Interpreters: pre-initialised, so that a session is a copy-on-write view of a ready heap.

use std::collections::BTreeMap;

use bulkhead_plan::code::{DriverSays, Verdict};
use bulkhead_plan::report::Exit;
use serde_json::json;
use wasmtime::{InstancePre, Store, component};

use crate::engine::{Code, Compiled};
use crate::error::Result;
use crate::host::{Host, Machine};
use crate::line::{Interrupter, Line, Sink};
use crate::{Grants, Limits, javascript, python};

/// CPython or QuickJS, linked and ready.
#[derive(Clone)]
pub struct Guest(Linked);

#[derive(Clone)]
enum Linked {
    Python(component::InstancePre<Host>),
    Javascript(InstancePre<Host>),
}

impl Guest {
    /// Links a guest that `bulkhead setup wasm` built.
    pub fn new(compiled: &Compiled) -> Result<Self> {
        Ok(Self(match &compiled.0 {
            Code::Component(component) => Linked::Python(python::link(component)?),
            Code::Module(module) => Linked::Javascript(javascript::link(module)?),
        }))
    }

    /// A fresh interpreter. Python needs its standard library among the folders, at
    /// [`sources::PYTHON_LIBRARY`](crate::sources::PYTHON_LIBRARY).
    pub fn session(&self, grants: &Grants, sink: impl Sink) -> Result<Session> {
        let engine = match &self.0 {
            Linked::Python(linked) => linked.engine(),
            Linked::Javascript(linked) => linked.module().engine(),
        };
        let mut machine = Machine::new(engine, grants, Line::new(sink))?;
        let host = machine.store.data_mut();
        host.limiter.lenient = true;
        host.javascript.folders = grants.folders.clone();
        let env: BTreeMap<_, _> = grants.env.iter().cloned().collect();
        let setting = Some(json!({"env": env, "cwd": grants.cwd}));
        Ok(Session { guest: self.clone(), machine, setting, instance: None, ended: false })
    }
}

/// One interpreter, which keeps its variables from run to run.
pub struct Session {
    guest: Guest,
    machine: Machine,
    /// What the driver is told with the first code.
    setting: Option<serde_json::Value>,
    instance: Option<Instance>,
    ended: bool,
}

enum Instance {
    Python(python::Run),
    Javascript,
}

impl Session {
    /// The way to interrupt it.
    pub fn interrupter(&self) -> Interrupter {
        Interrupter(self.machine.store.data().line.clone())
    }

    /// Runs `code` on this thread, which must not be one of an async runtime. Tracebacks call it
    /// `name`. The `last` code runs as a script does: to the end of its timers, and in Python at
    /// full speed, with no check for interrupts.
    pub fn run(&mut self, code: &str, name: &str, last: bool, limits: &Limits) -> Verdict {
        let Self { guest, machine, setting, instance, ended } = self;
        if *ended {
            let mut verdict = Verdict::fatal(Exit::SETUP_FAILED);
            verdict.notes.push("the interpreter has ended".into());
            return verdict;
        }
        let cell = json!({"code": code, "name": name, "last": last, "setting": setting.take()});
        let mut verdict = machine.run(limits, !last, async |store| {
            let instance = match instance {
                Some(instance) => instance,
                None => instance.insert(instantiate(guest, store).await?),
            };
            let said = match instance {
                Instance::Python(run) => python::run(store, run, &cell.to_string()).await?,
                Instance::Javascript => javascript::run(store, &cell.to_string()).await?,
            };
            Ok(serde_json::from_str(&said)?)
        });
        verdict.fatal |= last;
        *ended = verdict.fatal;
        verdict
    }
}

async fn instantiate(guest: &Guest, store: &mut Store<Host>) -> wasmtime::Result<Instance> {
    match &guest.0 {
        Linked::Python(linked) => python::instantiate(store, linked).await.map(Instance::Python),
        Linked::Javascript(linked) => {
            javascript::instantiate(store, linked).await.map(|()| Instance::Javascript)
        }
    }
}

/// Passes on a driver's `display` message.
pub(crate) fn hear(line: &Line, message: &str) -> wasmtime::Result<()> {
    match serde_json::from_str(message)? {
        DriverSays::Display(bundle) => line.display(&bundle),
        DriverSays::Running | DriverSays::Done(_) => Ok(()),
    }
}
