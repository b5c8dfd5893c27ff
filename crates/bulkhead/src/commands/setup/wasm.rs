//! `bulkhead setup wasm`.

use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_plan::code::Language;
use bulkhead_runtime::Options;
use bulkhead_tools::wasm::{Packages, add_packages, download_packages, set_up};
use clap::Args;

use crate::commands::Action;
use crate::error::Error;
use crate::output;

const LANGUAGES: [Language; 2] = [Language::Javascript, Language::Python];

/// Get, build and compile CPython and QuickJS for `bulkhead code`
#[derive(Args)]
pub struct Wasm {
    /// Only this language: python or javascript
    #[arg(long, value_name = "LANGUAGE", value_parser = language)]
    lang: Option<Language>,
    /// Add a pure-Python package, named as for pip
    #[arg(long, value_name = "REQUIREMENT")]
    package: Vec<String>,
    /// Compile again, as is needed on another CPU
    #[arg(long)]
    recompile: bool,
    /// Take the pinned packages from this folder, and reach no registry
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// Only save the pinned packages in this folder, for --from
    #[arg(long, value_name = "DIR", exclusive = true)]
    download: Option<PathBuf>,
}

fn language(name: &str) -> Result<Language, &'static str> {
    Language::named(name)
        .filter(|it| LANGUAGES.contains(it))
        .ok_or("the wasm tier has python and javascript")
}

impl Action for Wasm {
    fn run(self) -> Result<ExitCode, Error> {
        let (options, progress) = (Options::default(), |step: &str| output::say(step));
        if let Some(folder) = &self.download {
            return Ok(download_packages(folder, &progress).map(|()| ExitCode::SUCCESS)?);
        }
        let packages = self.from.map_or(Packages::Registries, Packages::Folder);
        for language in LANGUAGES.into_iter().filter(|it| self.lang.is_none_or(|only| only == *it))
        {
            set_up(language, &packages, self.recompile, &options, &progress)?;
        }
        if !self.package.is_empty() {
            progress("adding packages with pip");
            add_packages(&self.package, &options)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
