//! The `bulkhead` command.

#![cfg_attr(not(test), no_main)]

mod commands;
mod error;
mod flags;
mod load;
mod out_file;
mod output;
mod show;
mod summary;
mod trust;

use std::process::ExitCode;

use commands::Entry;

const COMMANDS: &[Entry] = &[
    Entry::of::<commands::run::Run>("run"),
    Entry::of::<commands::image::Images>("image"),
    Entry::of::<commands::init::Init>("init"),
    Entry::of::<commands::trust::Trust>("trust"),
    Entry::of::<commands::doctor::Doctor>("doctor"),
    Entry::of::<commands::setup::Setup>("setup"),
    Entry::of::<commands::policy::Policy>("policy"),
    Entry::of::<commands::secret::Secret>("secret"),
    Entry::of::<commands::why::Why>("why"),
    Entry::of::<commands::learn::Learn>("learn"),
    Entry::of::<commands::rules::Rules>("rules"),
    Entry::of::<commands::audit::Audit>("audit"),
    Entry::of::<commands::check::Check>("check"),
    Entry::of::<commands::harden::Harden>("harden"),
    Entry::of::<commands::export::Export>("export"),
    Entry::of::<commands::probe::Probe>("probe"),
    Entry::of::<commands::proxy::Proxy>("proxy"),
];

bulkhead_sys::entry!(start);

fn start() -> ExitCode {
    bulkhead_runtime::launch_if_asked();
    commands::dispatch(COMMANDS, std::env::args_os().collect()).unwrap_or_else(|error| {
        output::say(error);
        ExitCode::from(bulkhead_plan::report::Exit::SETUP_FAILED.code)
    })
}
