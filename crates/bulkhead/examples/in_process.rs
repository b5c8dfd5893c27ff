//! Runs a line in each guest, in this process, and prints the median time from a compiled module to
//! a dropped session. `bulkhead setup wasm` must have run.

use std::error::Error;
use std::time::Instant;

use bulkhead_plan::Access;
use bulkhead_plan::code::Language;
use bulkhead_runtime::Home;
use bulkhead_tools::wasm::guests;
use bulkhead_wasm::{Engine, Folder, Grants, Guest, Limits, Output, Settings, sources};

const ROUNDS: usize = 500;

fn main() -> Result<(), Box<dyn Error>> {
    let home = Home::find().ok_or("there is no home")?;
    for pool in [Some(4), None] {
        let mut settings = Settings::default();
        settings.pool = pool;
        let engine = Engine::new(&settings)?;
        for (language, line) in
            [(Language::Javascript, "console.log(1)"), (Language::Python, "print(1)")]
        {
            let folder = guests::folder(language, &home).ok_or("there is no such guest")?;
            // SAFETY: `setup wasm` wrote the file, in a folder that only this user can change.
            #[allow(unsafe_code)]
            let guest = Guest::new(&unsafe { engine.load(&folder.join(guests::COMPILED)) }?)?;
            let mut grants = Grants::default();
            if language == Language::Python {
                let library = folder.join(guests::LIBRARY);
                grants.folders.push(Folder::new(
                    library,
                    sources::PYTHON_LIBRARY,
                    Access::ReadOnly,
                ));
            }
            let mut times = Vec::new();
            for _ in 0..ROUNDS {
                let began = Instant::now();
                let mut session = guest.session(&grants, |_: Output<'_>| Ok(()))?;
                let verdict = session.run(line, "<code>", true, &Limits::default());
                drop(session);
                times.push(began.elapsed());
                assert_eq!(verdict.exit.code, 0, "{verdict:?}");
            }
            times.sort();
            let memory = if pool.is_some() { "pooled" } else { "not pooled" };
            println!("{}, {memory}: {:.2?}", language.name(), times[ROUNDS / 2]);
        }
    }
    Ok(())
}
