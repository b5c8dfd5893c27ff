//! `bulkhead export`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use bulkhead_check::export::{self, Sandbox, Target};
use clap::{ArgMatches, Args, Command, FromArgMatches, ValueEnum};

use super::Action;
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::load::Request;
use crate::output::{self, shown};

const DEFAULT_IMAGE: &str = "debian:stable-slim";

/// Write a sandbox's hardening in the form that another runtime takes
#[derive(Args)]
pub struct Export {
    /// The form
    #[arg(ignore_case = true)]
    form: Form,
    /// Write it, and the files that it refers to, into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// An image with bulkhead on its path, for the gateway
    #[arg(long, value_name = "REF")]
    gateway_image: Option<String>,
    /// A bundle's root, in place of this host's system folders
    #[arg(long, value_name = "DIR")]
    rootfs: Option<PathBuf>,
    #[command(flatten)]
    flags: WithImage,
    /// What the container runs
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Form {
    Seccomp,
    Apparmor,
    Compose,
    Pod,
    Oci,
}

/// The flags of a plan, of which `--image` names another runtime's image here.
struct WithImage {
    image: Option<OsString>,
    plan: PlanFlags,
}

impl Action for Export {
    fn run(self) -> Result<ExitCode, Error> {
        let request = Request::new(&self.flags.plan)?;
        if let Some(source) = &request.source
            && let Some(advice) = source.advice(source.standing()?, &request.cwd)
        {
            return Err(Error::new(advice));
        }
        let resolved = request.resolve()?;
        let rootfs = self.rootfs.map(|path| request.cwd.join(path));
        let home = env::var_os("HOME").and_then(|home| fs::canonicalize(home).ok());
        let sandbox = Sandbox {
            plan: &resolved.plan,
            passed: &resolved.passed,
            home: home.as_deref(),
            image: &self
                .flags
                .image
                .as_deref()
                .or(resolved.plan.image.as_ref().map(AsRef::as_ref))
                .map_or(DEFAULT_IMAGE.into(), |own| own.to_string_lossy()),
            gateway_image: self.gateway_image.as_deref(),
            program: &env::current_exe()?,
            rootfs: rootfs.as_deref(),
            command: &self.command,
        };
        let target = match self.form {
            Form::Seccomp => Target::Seccomp,
            Form::Apparmor => Target::Apparmor,
            Form::Compose => Target::Compose,
            Form::Pod => Target::Pod,
            Form::Oci => Target::Oci,
        };
        let export = export::export(target, &sandbox).map_err(Error::new)?;
        match &self.out {
            None => output::print(export.files[0].1.trim_end())?,
            Some(folder) => {
                write(folder, &export.files, target == Target::Oci && rootfs.is_none())?
            }
        }
        export.notes.iter().for_each(output::say);
        Ok(ExitCode::SUCCESS)
    }
}

/// A file of the user's is never replaced.
fn write(folder: &Path, files: &[(&str, String)], with_rootfs: bool) -> Result<(), Error> {
    let files = files.iter().map(|(name, text)| (folder.join(name), text));
    let due: Vec<_> = files
        .filter(|(path, text)| {
            !(path.is_file() && fs::read(path).is_ok_and(|own| own == text.as_bytes()))
        })
        .collect();
    if let Some((path, _)) = due.iter().find(|(path, _)| path.symlink_metadata().is_ok()) {
        return Err(Error::new(format!(
            "{} exists; remove it, or choose another --out",
            shown(path)
        )));
    }
    let deepest = if with_rootfs { &folder.join("rootfs") } else { folder };
    fs::create_dir_all(deepest).map_err(|cause| Error::io("create", deepest, cause))?;
    due.iter().try_for_each(|(path, text)| {
        fs::write(path, text).map_err(|cause| Error::io("write", path, cause))
    })
}

impl Args for WithImage {
    fn augment_args(command: Command) -> Command {
        let help = format!("The image of a Compose service or a pod [default: {DEFAULT_IMAGE}]");
        PlanFlags::augment_args(command).mut_arg("image", |arg| arg.hide(false).help(help))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for WithImage {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut matches = matches.clone();
        let image = matches.remove_many("image").and_then(Iterator::last);
        Ok(Self { image, plan: PlanFlags::from_arg_matches(&matches)? })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
