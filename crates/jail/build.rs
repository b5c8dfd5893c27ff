//! Compiles the seccomp filters for the target architecture.

use std::path::PathBuf;
use std::{env, fs};

#[path = "src/seccomp/compile.rs"]
mod compile;
#[expect(dead_code, reason = "the reasons are for people")]
#[path = "src/seccomp/table.rs"]
mod table;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let arch = match env::var("CARGO_CFG_TARGET_ARCH").as_deref() {
        Ok("x86_64") => compile::Arch::X86_64,
        Ok("aarch64") => compile::Arch::Aarch64,
        other => panic!("Bulkhead has a system call table for x86-64 and arm64, not {other:?}"),
    };
    let filters = compile::VARIANTS.map(|switches| {
        let program = compile::compile(arch, switches);
        let lines: Vec<_> = program.iter().map(|fields| format!("Instruction{fields:?}")).collect();
        format!("&[{}]", lines.join(",\n"))
    });
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("filters.rs"), format!("[{}]", filters.join(",\n")))
        .expect("OUT_DIR is writable");
    let nesting = table::NESTING.split_whitespace().map(|call| arch.number_of(call).expect(call));
    fs::write(out.join("nesting.rs"), format!("{:?}", nesting.collect::<Vec<_>>()))
        .expect("OUT_DIR is writable");
}
