//! Finds a registry's login where `docker login` puts it. No message quotes a part of one.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use data_encoding::BASE64;
use serde::Deserialize;

use crate::disk::if_present;
use crate::error::{Result, Step, excerpt, refused};
use crate::oci;
use crate::reference::{HUB, registry_name};

/// Docker files Docker Hub's login under this.
const HUB_KEY: &str = "https://index.docker.io/v1/";

type Variable<'a> = &'a (dyn Fn(&str) -> Option<OsString> + Sync);

pub(super) enum Credentials {
    Anonymous,
    /// `user:password`.
    Password(Vec<u8>),
    /// An OAuth refresh token.
    Identity(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Auth>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Auth {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

pub(super) fn find(registry: &str, variable: Variable<'_>) -> Result<Credentials> {
    let folder = |name| variable(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let folder = folder("DOCKER_CONFIG").or_else(|| Some(folder("HOME")?.join(".docker")));
    let Some(path) = folder.map(|it| it.join("config.json")) else {
        return Ok(Credentials::Anonymous);
    };
    let Some(file) = if_present(File::open(&path)).step_on("read", &path)? else {
        return Ok(Credentials::Anonymous);
    };
    let bytes = oci::read("Docker configuration", file)?;
    let mut config: Config = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes) {
        text if text.trim_ascii().is_empty() => Config::default(),
        text => serde_json::from_slice(text).map_err(|cause| {
            refused!("{} is malformed at line {}", path.display(), cause.line())
        })?,
    };
    let helper = take(&mut config.cred_helpers, registry).unwrap_or(config.creds_store);
    let stored = match helper.is_empty() {
        true => None,
        false => ask(&helper, if registry == HUB { HUB_KEY } else { registry }, variable)?,
    };
    let Auth { auth, username, password, identitytoken } =
        stored.or_else(|| take(&mut config.auths, registry)).unwrap_or_default();
    Ok(if !identitytoken.is_empty() {
        Credentials::Identity(identitytoken)
    } else if username == "<token>" {
        Credentials::Identity(password)
    } else if !auth.is_empty() {
        let broken = |_| refused!("the login for {registry} in {} is not base64", path.display());
        Credentials::Password(BASE64.decode(auth.trim().as_bytes()).map_err(broken)?)
    } else if !username.is_empty() {
        Credentials::Password(format!("{username}:{password}").into())
    } else {
        Credentials::Anonymous
    })
}

/// A key may be a URL. Docker Desktop keeps other tokens under longer paths, which sort later.
fn take<T>(entries: &mut BTreeMap<String, T>, registry: &str) -> Option<T> {
    let is_it = |key: &&String| {
        let rest = key.split_once("://").map_or(&***key, |(_, rest)| rest);
        registry_name(rest.split('/').next().unwrap_or_default()) == registry
    };
    let key = entries.keys().find(is_it)?.clone();
    entries.remove(&key)
}

fn ask(helper: &str, server: &str, variable: Variable<'_>) -> Result<Option<Auth>> {
    let name = format!("docker-credential-{}", excerpt(helper));
    let search = variable("PATH").unwrap_or_default();
    let mut places = env::split_paths(&search).map(|folder| folder.join(&name));
    let program = places.find(|path| !name.contains('/') && path.is_absolute() && path.is_file());
    let program = program.ok_or_else(|| {
        refused!("Docker's configuration names the helper {name}, which is not on your PATH")
    })?;
    let run = || {
        let mut command = Command::new(&program);
        command.arg("get").env("PATH", &search).current_dir("/");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        // A helper that does not read its input says why by its status.
        _ = child.stdin.take().map(|mut input| input.write_all(server.as_bytes()));
        child.wait_with_output()
    };
    let answer = run().step_on("run", &program)?;
    if answer.status.success() {
        let login = serde_json::from_slice(&answer.stdout);
        return login.map(Some).map_err(|_| refused!("{name} did not answer with a login"));
    }
    match String::from_utf8_lossy(&answer.stdout).contains("credentials not found") {
        true => Ok(None),
        false => Err(refused!("{name} failed ({}); run `docker login` again", answer.status)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_filed_under_any_spelling_of_its_registry() {
        let keys = [HUB_KEY, "https://index.docker.io/v1/access-token", "http://A.test:5/v2/"];
        for (registry, expected) in [(HUB, Some(0)), ("a.test:5", Some(2)), ("a.test", None)] {
            let mut entries = keys.map(String::from).into_iter().zip(0..).collect();
            assert_eq!(take(&mut entries, registry), expected, "{registry}");
        }
    }
}
