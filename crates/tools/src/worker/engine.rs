//! The worker's use of the engine.

use std::env;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_plan::Access;
use bulkhead_plan::code::{Language, Verdict};
use bulkhead_plan::report::Exit;
use bulkhead_wasm::{
    Compiled, Engine, Folder, Grants, Interrupter, Limits, Output, Program, Session, Settings,
    sources,
};

use super::outbox::Outbox;
use super::{
    COMPILED, Enclosure, GUEST, Interpreter, PACKAGES, STALE, Switch, VERDICT, VERDICT_FOLDER,
};
use crate::code::{self, Cell, Outcome};
use crate::error::{Error, Result, Step, refused, shown};
use crate::wasm::guests;
use crate::wire::{self, Reply};

/// Turns standard input into standard output, or says why not.
pub fn filter(work: impl FnOnce(&Engine, &[u8]) -> Result<Vec<u8>, bulkhead_wasm::Error>) -> u8 {
    let run = || {
        let mut input = Vec::new();
        io::stdin().read_to_end(&mut input).step("read the module")?;
        let output = work(&Engine::new(&Settings::default())?, &input)?;
        io::stdout().write_all(&output).and(io::stdout().flush()).step("write the result")
    };
    run().map_or_else(|error| writeln!(io::stderr(), "{error}").map_or(2, |()| 1), |()| 0)
}

fn load(enclosure: &Enclosure, path: &Path) -> Result<Compiled> {
    let mut settings = Settings::default();
    settings.stack = enclosure.stack;
    let engine = Engine::new(&settings)?;
    // SAFETY: the supervisor shows only what our compiler wrote, read-only, and replaces an entry
    // only by renaming. If that compiler was subverted, this process is in the jail.
    #[allow(unsafe_code, reason = "`sys` must not depend on the engine")]
    Ok(unsafe { engine.load(path) }?)
}

/// The plan's grants. The network is the jail's, where the gateway decides.
fn grants(enclosure: &Enclosure) -> Result<Grants> {
    let mut grants = Grants::default();
    let value = |name: &String| Some((name.clone(), env::var_os(name)?.to_string_lossy().into()));
    grants.env = enclosure.variables.iter().filter_map(value).collect();
    let home = env::home_dir().unwrap_or_default();
    for (path, access) in enclosure.workspace.iter().chain(&enclosure.mounts) {
        // WASI opens only folders. The one around a file holds just what the jail shows there.
        let path = home.join(path);
        let folder = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) };
        if folder.parent().is_none()
            || ["/proc", "/dev", "/.bulkhead"].iter().any(|it| folder.starts_with(it))
        {
            let path = shown(&path.to_string_lossy());
            return refused(format!(
                "the wasm tier cannot show {path}; mount it within a folder, such as /data"
            ));
        }
        let opened = grants.folders.iter_mut().find(|it| it.source == folder);
        match opened {
            Some(opened) if *access == Access::ReadWrite => opened.access = *access,
            Some(_) => {}
            None => grants.folders.push(at_own_path(folder, *access)),
        }
    }
    grants.network = true;
    let bundles = bulkhead_runtime::SYSTEM_BUNDLES.map(PathBuf::from);
    let own = env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    grants.authorities = own.or_else(|| bundles.into_iter().find(|it| it.exists()));
    Ok(grants)
}

fn at_own_path(folder: &Path, access: Access) -> Folder {
    Folder::new(folder, folder.to_string_lossy(), access)
}

pub fn run_program(enclosure: &Enclosure) -> u8 {
    let compiled = load(enclosure, COMPILED.as_ref());
    let failure = if compiled.is_ok() { Exit::SETUP_FAILED.code } else { STALE };
    let (status, reply) = match compiled.and_then(|compiled| start_program(enclosure, &compiled)) {
        Ok(verdict) => (verdict.exit.code, Reply::Done(Outcome::of(verdict).into())),
        Err(error) => (failure, Reply::Failed(error.to_string())),
    };
    _ = File::create(Path::new(VERDICT_FOLDER).join(VERDICT))
        .and_then(|file| wire::send(file, &reply));
    status
}

fn start_program(enclosure: &Enclosure, compiled: &Compiled) -> Result<Verdict> {
    let mut grants = grants(enclosure)?;
    (grants.args, grants.stdin) = (env::args().skip(3).collect(), true);
    if let Some((workspace, access)) = enclosure.workspace.clone() {
        // Preview 1 has no working directory, and takes a folder named `.` for it.
        let here = env::current_dir().ok().filter(|it| it.starts_with(&workspace));
        let here = here.unwrap_or(workspace);
        grants.cwd = Some(here.to_string_lossy().into());
        grants.folders.insert(0, Folder::new(here, ".", access));
    }
    let sink = |output: Output<'_>| match output {
        Output::Stdout(bytes) => io::stdout().write_all(bytes).and(io::stdout().flush()),
        Output::Stderr(bytes) => io::stderr().write_all(bytes),
        _ => Ok(()),
    };
    Ok(Program::new(compiled)?.run(&grants, &enclosure.limits, sink)?)
}

/// CPython or QuickJS.
pub struct Guest {
    session: Session,
    limits: Limits,
    language: Language,
}

impl Guest {
    pub fn start(language: Language, enclosure: &Enclosure, outbox: Arc<Outbox>) -> Result<Self> {
        let compiled =
            load(enclosure, &Path::new(GUEST).join(guests::COMPILED)).map_err(|error| {
                Error::Refused(format!(
                    "{error}; run `bulkhead setup wasm --recompile` on the host"
                ))
            })?;
        let mut grants = grants(enclosure)?;
        let here = env::current_dir().step("find the working directory")?;
        grants.cwd = Some(here.to_string_lossy().into());
        let own = enclosure.workspace.is_none().then_some(&*here);
        grants.folders.retain(|it| it.target != "/tmp");
        grants.folders.extend(
            own.into_iter().chain(["/tmp".as_ref()]).map(|it| at_own_path(it, Access::ReadWrite)),
        );
        if language == Language::Python {
            let library = (Path::new(GUEST).join(guests::LIBRARY), sources::PYTHON_LIBRARY);
            let shown = [library, (PACKAGES.into(), sources::PYTHON_PACKAGES)]
                .into_iter()
                .filter(|it| it.0.exists());
            grants
                .folders
                .extend(shown.map(|(source, at)| Folder::new(source, at, Access::ReadOnly)));
        }
        // The supervisor ends a worker that is stuck in a file call.
        grants.inline_files = true;
        let sink = move |output: Output<'_>| {
            match output {
                Output::Stdout(bytes) => outbox.write(false, bytes),
                Output::Stderr(bytes) => outbox.write(true, bytes),
                Output::Display(forms) => {
                    outbox.send(&Reply::Output(code::Output::Display(forms.clone())))
                }
                _ => {}
            }
            Ok(())
        };
        let session = bulkhead_wasm::Guest::new(&compiled)?.session(&grants, sink)?;
        Ok(Self { session, limits: enclosure.limits.clone(), language })
    }
}

impl Interpreter for Guest {
    fn run(&mut self, cell: &Cell, name: &str) -> Result<Verdict> {
        let limits = &mut self.limits;
        (limits.timeout, limits.output, limits.fuel) = (cell.timeout, cell.max_output, cell.fuel);
        Ok(self.session.run(&cell.code, name, cell.last, limits))
    }

    fn switch(&self) -> Box<dyn Switch> {
        Box::new((self.session.interrupter(), self.language))
    }
}

impl Switch for (Interrupter, Language) {
    fn interrupt(&self, last: bool) -> bool {
        self.0.interrupt();
        !last || self.1 != Language::Python
    }

    fn withdraw(&self) {
        self.0.withdraw();
    }
}
