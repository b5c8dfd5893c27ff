//! The engine's configuration, and compiled code.

use std::path::Path;

use wasmtime::component::Component;
use wasmtime::{Config, InstanceAllocationStrategy, Module, PoolingAllocationConfig, Precompiled};

use crate::error::{Doing, Error, Result};

/// Names what compiled code depends on: Wasmtime's version, and a count of our changes to its
/// configuration. Wasmtime itself checks the CPU's features.
pub const ENGINE: &str = "wasmtime-48.0.11-1";

/// The largest module that is compiled.
pub const MAX_MODULE_BYTES: u64 = 128 << 20;

const MAGIC: &[u8] = b"\0asm";
const BOM: &[u8] = b"\xef\xbb\xbf";
/// Room on a guest's stack for the host functions that it calls.
const HOST_STACK: usize = 1 << 20;

/// How an engine runs code. None of it changes what is compiled.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Bytes of call stack for each guest.
    pub stack: usize,
    /// Keeps memory mapped for this many guests at once, which makes each start cheaper. One more
    /// is then refused.
    pub pool: Option<u32>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { stack: 8 << 20, pool: None }
    }
}

/// Compiles and runs WebAssembly. Clones share one engine.
#[derive(Clone, Debug)]
pub struct Engine(pub(crate) wasmtime::Engine);

/// Machine code for a module or a component.
#[derive(Clone)]
pub struct Compiled(pub(crate) Code);

#[derive(Clone)]
pub(crate) enum Code {
    Module(Module),
    Component(Component),
}

impl Engine {
    /// An engine that counts fuel. That is also how it gets control back from an endless loop.
    pub fn new(settings: &Settings) -> Result<Self> {
        let mut config = Config::new();
        config.consume_fuel(true).wasm_gc(true).wasm_function_references(true);
        config.wasm_exceptions(true).native_unwind_info(false).generate_address_map(false);
        config.max_wasm_stack(settings.stack);
        config.async_stack_size(settings.stack.saturating_add(HOST_STACK));
        // An interpreter's heap is sparse, and must still be mapped rather than copied.
        config.memory_guaranteed_dense_image_size(64 << 20);
        if let Some(guests) = settings.pool {
            config.allocation_strategy(InstanceAllocationStrategy::Pooling(pool(guests)));
        }
        wasmtime::Engine::new(&config).map(Self).doing("cannot start the WebAssembly engine")
    }

    /// Compiles a module or a component, in the binary or the text format.
    pub fn compile(&self, wasm: &[u8]) -> Result<Compiled> {
        check_header(wasm, wasm.len() as u64)?;
        let wasm = wasm.strip_prefix(BOM).unwrap_or(wasm);
        let mut builder = wasmtime::CodeBuilder::new(&self.0);
        let invalid = "it is not valid WebAssembly";
        builder.wasm_binary_or_text(wasm, None).doing(invalid)?;
        let code = match builder.hint() {
            Some(wasmtime::CodeHint::Component) => builder.compile_component().map(Code::Component),
            _ => builder.compile_module().map(Code::Module),
        };
        code.map(Compiled).doing(invalid)
    }

    /// Maps what [`Compiled::to_bytes`] gave. Code for another engine or CPU is refused.
    ///
    /// # Safety
    /// The file is run as machine code. It must hold exactly those bytes, and must not change
    /// while the result lives.
    #[allow(unsafe_code, reason = "`sys` must not depend on the engine")]
    pub unsafe fn load(&self, path: &Path) -> Result<Compiled> {
        let stale = "the compiled code does not fit this engine and CPU";
        let kind = wasmtime::Engine::detect_precompiled_file(path).doing(stale)?;
        // SAFETY: the caller vouches for the file.
        let code = unsafe {
            match kind {
                Some(Precompiled::Component) => {
                    Component::deserialize_file(&self.0, path).map(Code::Component)
                }
                _ => Module::deserialize_file(&self.0, path).map(Code::Module),
            }
        };
        code.map(Compiled).doing(stale)
    }
}

impl Compiled {
    /// The form that [`Engine::load`] takes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let bytes = match &self.0 {
            Code::Module(module) => module.serialize(),
            Code::Component(component) => component.serialize(),
        };
        bytes.doing("cannot save the compiled code")
    }
}

/// Refuses a file by its first bytes and its length, if those show that it cannot be compiled.
pub fn check_header(start: &[u8], length: u64) -> Result<()> {
    if length > MAX_MODULE_BYTES {
        let limit = MAX_MODULE_BYTES >> 20;
        return Err(Error::new(format!("it is too large: a module may have {limit} MiB")));
    }
    let text = start.strip_prefix(BOM).unwrap_or(start).trim_ascii_start();
    match start.starts_with(MAGIC) || text.starts_with(b"(") || text.starts_with(b";;") {
        true => Ok(()),
        false => {
            Err(Error::new("it is not a WebAssembly module, in the binary or the text format"))
        }
    }
}

fn pool(guests: u32) -> PoolingAllocationConfig {
    let each = |count: u32| guests.saturating_mul(count);
    let mut pool = PoolingAllocationConfig::new();
    // CPython is a component of some twenty modules, and a host function may call back in.
    pool.total_component_instances(guests).total_core_instances(each(64)).total_stacks(each(8));
    pool.total_memories(each(2)).total_gc_heaps(guests).total_tables(each(8));
    pool.table_elements(100_000).max_tables_per_module(8);
    // Zeroing what a short call touches is cheaper than faulting it in again.
    pool.linear_memory_keep_resident(2 << 20).table_keep_resident(64 << 10);
    pool.pagemap_scan(wasmtime::Enabled::Auto);
    pool
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_engine_is_named_after_the_version_in_use() {
        let version = super::ENGINE.split('-').nth(1).unwrap();
        let pin = format!("\nwasmtime = {{ version = \"={version}\"");
        assert!(include_str!("../Cargo.toml").contains(&pin));
    }
}
