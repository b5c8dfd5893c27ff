//! `bulkhead mcp`.

mod tether;

use std::io::{IsTerminal, stdin};
use std::process::ExitCode;

use bulkhead_runtime::Options;
use bulkhead_runtime::kept::Kept;
use bulkhead_tools::toolbox::{self, Toolbox};
use clap::Args;

use self::tether::Tether;
use super::{Action, image};
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::{load, output};

/// Serve a sandbox's tools to an MCP client, over standard input and output
#[derive(Args)]
pub struct Mcp {
    #[command(flatten)]
    flags: PlanFlags,
    /// Makes this the process that clears up after another.
    #[arg(long, hide = true)]
    outlive: Option<String>,
}

impl Action for Mcp {
    fn run(self) -> Result<ExitCode, Error> {
        if let Some(id) = &self.outlive {
            return tether::outlive(id).map(|()| ExitCode::SUCCESS);
        }
        let (mut plan, options) = (load::plan(&self.flags)?, Options::default());
        let _image = image::settle(&mut plan)?;
        toolbox::prepare(&mut plan, &options.launcher)?;
        let _tether = Tether::tie(&mut plan)?;
        let (kept, notes) = Kept::create(&plan, None, &options)?;
        notes.iter().for_each(output::say);
        if stdin().is_terminal() {
            output::say("this is for an MCP client to start; Ctrl-D ends it");
        }
        bulkhead_server::mcp::serve_stdio(Toolbox::new(kept)?).map_err(|cause| {
            Error::new(format!("cannot serve MCP: {}", output::shown(cause.to_string())))
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
