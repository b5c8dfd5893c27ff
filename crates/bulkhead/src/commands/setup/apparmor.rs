//! `bulkhead setup apparmor`.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use bulkhead_runtime::apparmor::{self, Profile};
use clap::Args;

use crate::error::Error;
use crate::flags::PlanFlags;
use crate::load;
use crate::output::{print, say, shown};

const FOLDER: &str = "/etc/apparmor.d";
/// By its full path, because `PATH` may lead into a workspace.
const PARSERS: [&str; 2] = ["/usr/sbin/apparmor_parser", "/sbin/apparmor_parser"];

/// Install the AppArmor profiles, as root: those that confine commands, and the one that lets
/// Bulkhead make user namespaces on Ubuntu 24.04
#[derive(Args)]
pub struct Apparmor {
    /// In their place, one that allows writes only where these flags and this folder's policy do
    #[arg(long)]
    plan: bool,
    /// Print the profiles, and install nothing
    #[arg(long)]
    print: bool,
    /// For packagers: write the files beneath this root, for /usr/bin/bulkhead, and load nothing
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["plan", "print"])]
    package_root: Option<PathBuf>,
    #[command(flatten)]
    flags: PlanFlags,
}

impl Apparmor {
    pub fn run(self) -> Result<ExitCode, Error> {
        let file = |profiles: &[Profile]| {
            profiles.iter().fold(Profile::ABI.to_owned(), |text, it| text + "\n" + &it.text)
        };
        let mut files = Vec::new();
        if self.plan {
            let profile = apparmor::profile_of(&load::plan(&self.flags)?)?;
            files.push((profile.name.clone(), file(&[profile])));
        } else {
            files.push(("bulkhead-jail".into(), file(&[false, true].map(Profile::general))));
            if let Some(root) = &self.package_root {
                return package(root, &files[0].1);
            }
            // An older parser does not know the rule, and its kernel does not need it.
            if Path::new(FOLDER).join("abi/4.0").exists() {
                files.push((
                    "bulkhead-userns".into(),
                    Profile::for_namespaces(&env::current_exe()?),
                ));
            }
        }
        for (name, text) in files {
            if self.print { print(text.trim_end())? } else { install(&name, &text)? }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The second file is kept out of AppArmor's folder, since only some parsers know its rule.
fn package(root: &Path, jail: &str) -> Result<ExitCode, Error> {
    let namespaces = Profile::for_namespaces("/usr/bin/bulkhead".as_ref());
    for (folder, name, text) in [
        (&FOLDER[1..], "bulkhead-jail", jail),
        ("usr/share/bulkhead/apparmor", "bulkhead-userns", &namespaces),
    ] {
        let folder = root.join(folder);
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(name), text))
            .map_err(|cause| Error::io("write to", &folder, cause))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn install(name: &str, text: &str) -> Result<(), Error> {
    let parser =
        PARSERS.into_iter().find(|it| Path::new(it).exists()).filter(|_| apparmor::is_enabled());
    let parser = parser.ok_or_else(|| Error::new("this host has no AppArmor: it needs the `apparmor` package, and a kernel with it switched on"))?;
    let path = Path::new(FOLDER).join(name);
    fs::write(&path, text).map_err(|cause| {
        Error::new(format!(
            "cannot write {}: {cause}; run this as root, or add --print",
            shown(&path)
        ))
    })?;
    let status = Command::new(parser)
        .arg("--replace")
        .arg(&path)
        .status()
        .map_err(|cause| Error::io("run", parser.as_ref(), cause))?;
    if !status.success() {
        _ = fs::remove_file(&path);
        return Err(Error::new(format!("AppArmor did not take {name} ({status})")));
    }
    say(format_args!("installed and loaded {}", shown(&path)));
    Ok(())
}
