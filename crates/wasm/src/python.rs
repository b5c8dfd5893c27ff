//! The host's side of `guests/python.wit`.

use wasmtime::component::{Component, InstancePre, TypedFunc};
use wasmtime::{Store, StoreContextMut};

use crate::error::{Doing, Result};
use crate::guest::hear;
use crate::host::Host;
use crate::program::preview2;

pub type Run = TypedFunc<(String,), (String,)>;

pub fn link(component: &Component) -> Result<InstancePre<Host>> {
    let mut linker = preview2(component)?;
    let mut add = || {
        let mut root = linker.root();
        root.func_wrap("say", |store: StoreContextMut<'_, Host>, (message,): (String,)| {
            hear(&store.data().line, &message)
        })?;
        root.func_wrap("interrupted", |store: StoreContextMut<'_, Host>, (): ()| {
            Ok((store.data().line.take_interrupt(),))
        })?;
        linker.instantiate_pre(component)
    };
    add().doing("it is not the Python guest")
}

pub async fn instantiate(
    store: &mut Store<Host>,
    linked: &InstancePre<Host>,
) -> wasmtime::Result<Run> {
    linked.instantiate_async(&mut *store).await?.get_typed_func(store, "run")
}

pub async fn run(store: &mut Store<Host>, run: &Run, cell: &str) -> wasmtime::Result<String> {
    Ok(run.call_async(store, (cell.into(),)).await?.0)
}
