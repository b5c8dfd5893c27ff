//! Where the guests are kept.
//!
//! A guest's folder is named after all that went into it, so a new version of Bulkhead never
//! meets another's driver.

use std::path::PathBuf;

use bulkhead_plan::code::Language;
use bulkhead_plan::{Access, Mount, Plan};
use bulkhead_runtime::Home;
use bulkhead_wasm::{ENGINE, sources};

use super::download::{COMPONENTIZE_PY, QUICKJS_WASI};
use crate::error::{Result, refused};
use crate::worker;

pub(super) const FOLDER: &str = "wasm/guests";
pub(super) const PACKAGES: &str = "wasm/packages";
/// In a guest's folder: its WebAssembly.
pub const MODULE: &str = "guest.wasm";
/// In a guest's folder: its machine code, for [`bulkhead_wasm::Engine::load`].
pub const COMPILED: &str = ENGINE;
/// In the Python guest's folder: its standard library.
pub const LIBRARY: &str = "library";

/// FNV-1a, which the compiler can work out. It tells versions apart, and guards nothing.
const fn mix(mut hash: u64, text: &str) -> u64 {
    let mut rest = text.as_bytes();
    while let [byte, after @ ..] = rest {
        (hash, rest) = ((hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3), after);
    }
    hash
}

const SEED: u64 = 0xcbf2_9ce4_8422_2325;

const PYTHON: u64 = {
    let (mut hash, mut rest) = (mix(SEED, COMPONENTIZE_PY.sha256), sources::PYTHON_GUEST);
    while let [(_, source), after @ ..] = rest {
        (hash, rest) = (mix(hash, source), after);
    }
    hash
};

const JAVASCRIPT: u64 = {
    let (mut hash, mut rest) = (mix(SEED, QUICKJS_WASI.sha256), sources::JAVASCRIPT_GUEST);
    while let [source, after @ ..] = rest {
        (hash, rest) = (mix(hash, source), after);
    }
    hash
};

/// The folder of a language's guest, which may not be set up. Bash has none.
pub fn folder(language: Language, home: &Home) -> Option<PathBuf> {
    let recipe = match language {
        Language::Python => PYTHON,
        Language::Javascript => JAVASCRIPT,
        _ => return None,
    };
    Some(home.path().join(FOLDER).join(format!("{}-{recipe:016x}", language.name())))
}

/// Whether a language can run on the `wasm` tier now.
pub fn is_ready(language: Language, home: &Home) -> bool {
    folder(language, home).is_some_and(|folder| folder.join(COMPILED).is_file())
}

/// Adds a guest's files to the plan of its jail.
pub(crate) fn show(language: Language, home: &Home, plan: &mut Plan) -> Result<()> {
    let name = language.name();
    let Some(folder) = folder(language, home) else {
        return refused(format!("the wasm tier has no {name}; use --tier native"));
    };
    if !is_ready(language, home) {
        return refused(format!(
            "the wasm tier's {name} is not set up; run `bulkhead setup wasm` on the host, or use \
             --tier native"
        ));
    }
    plan.own.push(Mount::new(folder, worker::GUEST, Access::ReadOnly));
    let packages = home.path().join(PACKAGES);
    if language == Language::Python && packages.is_dir() {
        plan.own.push(Mount::new(packages, worker::PACKAGES, Access::ReadOnly));
    }
    Ok(())
}
