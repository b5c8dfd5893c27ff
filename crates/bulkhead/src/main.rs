//! The `bulkhead` command.

#![cfg_attr(not(test), no_main)]

mod commands;
mod error;
mod flags;
mod kept;
mod load;
mod out_file;
mod output;
mod reaper;
mod show;
mod summary;
mod table;
mod trust;

use std::process::ExitCode;

use commands::Entry;

const COMMANDS: &[Entry] = &[
    Entry::quick::<commands::run::Run>("run"),
    Entry::of::<commands::image::Images>("image"),
    Entry::quick::<commands::create::Create>("create"),
    Entry::quick::<commands::exec::Exec>("exec"),
    Entry::of::<commands::ls::Ls>("ls"),
    Entry::of::<commands::logs::Logs>("logs"),
    Entry::of::<commands::stats::Stats>("stats"),
    Entry::of::<commands::pause::Pause>("pause"),
    Entry::of::<commands::resume::Resume>("resume"),
    Entry::of::<commands::stop::Stop>("stop"),
    Entry::of::<commands::rm::Rm>("rm"),
    Entry::of::<commands::cp::Cp>("cp"),
    Entry::of::<commands::diff::Diff>("diff"),
    Entry::of::<commands::apply::Apply>("apply"),
    Entry::of::<commands::discard::Discard>("discard"),
    Entry::of::<commands::snapshot::Snapshot>("snapshot"),
    Entry::quick::<commands::restore::Restore>("restore"),
    Entry::quick::<commands::fork::Fork>("fork"),
    Entry::of::<commands::snapshots::Snapshots>("snapshots"),
    Entry::of::<commands::volume::Volume>("volume"),
    Entry::quick::<commands::code::Code>("code"),
    Entry::of::<commands::context::Context>("context"),
    Entry::quick::<commands::wasm::Wasm>("wasm"),
    Entry::of::<commands::browser::Browser>("browser"),
    Entry::of::<commands::serve::Serve>("serve"),
    Entry::of::<commands::token::Keys>("token"),
    Entry::of::<commands::mcp::Mcp>("mcp"),
    Entry::of::<commands::init::Init>("init"),
    Entry::of::<commands::trust::Trust>("trust"),
    Entry::of::<commands::doctor::Doctor>("doctor"),
    Entry::of::<commands::setup::Setup>("setup"),
    Entry::of::<commands::policy::Policy>("policy"),
    Entry::of::<commands::secret::Secret>("secret"),
    Entry::of::<commands::login::Login>("login"),
    Entry::of::<commands::why::Why>("why"),
    Entry::of::<commands::learn::Learn>("learn"),
    Entry::of::<commands::rules::Rules>("rules"),
    Entry::of::<commands::audit::Audit>("audit"),
    Entry::of::<commands::check::Check>("check"),
    Entry::of::<commands::harden::Harden>("harden"),
    Entry::of::<commands::export::Export>("export"),
    Entry::of::<commands::probe::Probe>("probe"),
    Entry::of::<commands::proxy::Proxy>("proxy"),
    Entry::of::<commands::completions::Completions>("completions"),
    Entry::of::<commands::man::Man>("man"),
];

bulkhead_sys::entry!(start);

fn start() -> ExitCode {
    bulkhead_runtime::own::this_is_bulkhead();
    bulkhead_runtime::launch_if_asked();
    if let Some(status) = bulkhead_tools::serve_if_asked() {
        return status;
    }
    commands::dispatch(COMMANDS, std::env::args_os().collect()).unwrap_or_else(|error| {
        output::say(error);
        ExitCode::from(bulkhead_plan::report::Exit::SETUP_FAILED.code)
    })
}
