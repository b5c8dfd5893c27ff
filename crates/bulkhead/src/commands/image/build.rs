//! `bulkhead image build`.

use std::ffi::OsString;
use std::process::ExitCode;

use bulkhead_plan::Profile;
use bulkhead_runtime::image::{self, Amendments, Reference};
use bulkhead_runtime::{Command, Home, Stdio};
use clap::Args;

use super::{Bounds, settle};
use crate::commands::run::raise_descriptor_limit;
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::summary::summarise;
use crate::{load, output};

/// Run set-up commands as root in a sandbox, and save the result as an image
#[derive(Args)]
pub struct Build {
    /// What to call the new image
    #[arg(value_name = "NAME")]
    new_name: String,
    /// The image to start from [default: that of --image or the policy]
    #[arg(long, value_name = "REF")]
    from: Option<String>,
    /// A shell command; repeat it for more steps
    #[arg(long, value_name = "SCRIPT")]
    run: Vec<OsString>,
    /// Set a variable in the image, and in the build
    #[arg(long, value_name = "NAME=VALUE")]
    set_env: Vec<String>,
    /// Set the image's working directory, and the build's
    #[arg(long, value_name = "DIR")]
    set_workdir: Option<String>,
    #[command(flatten)]
    bounds: Bounds,
    #[command(flatten)]
    flags: PlanFlags,
    /// A last step, which needs no shell
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Build {
    pub fn run(self, home: &Home) -> Result<ExitCode, Error> {
        let name: Reference = self.new_name.parse()?;
        let (amendments, limits) = (self.amendments()?, self.bounds.limits()?);
        let mut steps: Vec<_> = self
            .run
            .into_iter()
            .map(|script| vec!["/bin/sh".into(), "-c".into(), script])
            .collect();
        steps.extend((!self.command.is_empty()).then_some(self.command));
        if steps.is_empty() && amendments.env.is_empty() && amendments.workdir.is_none() {
            return Err(Error::new("there is nothing to do; add --run SCRIPT, or `-- COMMAND`"));
        }
        let mut plan = load::plan(&self.flags)?;
        // The default profile would starve a package manager.
        if plan.profile == Profile::Agent && self.flags.value("profile").is_none() {
            plan = load::plan(&self.flags.and("profile", "dev"))?;
        }
        plan.image = self.from.or(plan.image);
        let base = settle(&mut plan)?;
        let base = base.ok_or_else(|| Error::new("name the image to start from, with --from"))?;

        let mut build = image::Build::start(&plan, home, base, &name, amendments, limits)?;
        raise_descriptor_limit();
        let mut step = 0;
        for argv in &steps {
            step += 1;
            // Our own stdout is for the image's id.
            let to_stderr = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stderr(), 3)?;
            let command = Command::new(argv).stdin(Stdio::Null).stdout(to_stderr).stand_in();
            if build.run(command)?.code != 0 {
                break;
            }
        }
        let (report, image) = build.finish()?;
        report.notes.iter().cloned().chain(summarise(&report)).for_each(output::say);
        let code = report.exit.code;
        match image {
            Some(image) => output::print(image.id())?,
            None => output::say(format!("step {step} ended with status {code}; nothing was saved")),
        }
        Ok(code.into())
    }

    fn amendments(&self) -> Result<Amendments, Error> {
        let mut amendments = Amendments::default();
        for pair in &self.set_env {
            let parts = pair.split_once('=').filter(|(name, _)| !name.is_empty());
            let (name, value) = parts.ok_or_else(|| Error::new("--set-env takes NAME=VALUE"))?;
            amendments.env.insert(name.into(), value.into());
        }
        if self.set_workdir.as_ref().is_some_and(|folder| !folder.starts_with('/')) {
            return Err(Error::new("--set-workdir takes an absolute path"));
        }
        amendments.workdir.clone_from(&self.set_workdir);
        Ok(amendments)
    }
}
