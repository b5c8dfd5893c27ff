//! `nested-sandbox`.

use super::{Fix, Rule, Verdict, on};
use crate::report::Status::{Pass, Unknown};
use crate::text::{among, quote};
use crate::workload::Workload;

pub(super) const RULE: Rule = Rule {
    id: "nested-sandbox",
    passes_when: "generated code has a kernel or Wasm boundary",
    judge,
    fix: Fix {
        compose: "set `runtime: runsc`, or send generated code to a sandbox with its own kernel",
        kubernetes: "set a `runtimeClassName` of gVisor or Kata, or send generated code to a \
                     sandbox with its own kernel",
        oci: "start the bundle with runsc or Kata",
        run: "pass `--runtime runsc`, or send generated code to a sandbox with its own kernel",
        policy: "send generated code to a sandbox with its own kernel",
    },
};

/// A word in a runtime's name that tells of a kernel of its own, or of Wasm.
const BOUNDARIES: &str =
    "runsc gvisor kata firecracker microvm krun wasm wasmtime wasmedge wasmer spin";

fn judge(workload: &Workload) -> Vec<Verdict> {
    on(&workload.runtime, |runtime| {
        let name = runtime.map(|name| name.to_ascii_lowercase()).unwrap_or_default();
        if name.split(|c: char| !c.is_ascii_alphabetic()).any(|word| among(BOUNDARIES, word)) {
            return (Pass, format!("{} stands between it and the host's kernel", quote(&name)));
        }
        (Unknown, "no kernel of its own shows, nor where generated code runs".into())
    })
}
