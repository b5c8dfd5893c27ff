//! What a project's folder says about its needs. Every finding is a `&'static str`, so none of
//! the project's own text can reach the policy.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::Error;
use crate::load::read_regular;

/// Names that show a build, with `*` for any text, and the presets that such a build fetches from.
const BUILDS: &[(&[&str], &[&str])] = &[
    (&["Cargo.toml"], &["@crates"]),
    (&["pyproject.toml", "requirements*.txt", "setup.py", "setup.cfg", "Pipfile"], &["@pypi"]),
    (&["environment.yml", "environment.yaml", "pixi.toml"], &["@conda"]),
    (&["package.json"], &["@npm"]),
    (&["go.mod", "go.work"], &["@go"]),
    (&["pom.xml", "build.sbt"], &["@maven"]),
    (&["*.gradle", "*.gradle.kts"], &["@maven", "@gradle"]),
    (&["Gemfile", "*.gemspec"], &["@rubygems"]),
    (&["*.sln", "*.slnx", "*.csproj", "*.fsproj"], &["@nuget"]),
    (&["Makefile", "makefile", "GNUmakefile", "CMakeLists.txt", "meson.build", "justfile"], &[]),
];

const GIT_HOSTS: &[(&str, &str)] = &[
    ("github.com", "@github"),
    ("gitlab.com", "@gitlab"),
    ("bitbucket.org", "@bitbucket"),
    ("codeberg.org", "@codeberg"),
];

/// Files that usually hold credentials. Naming them spares a tracked `.env.example`.
const SECRETS: &[&str] = &[
    ".env",
    ".env.local",
    ".env.*.local",
    ".env.development",
    ".env.staging",
    ".env.production",
    ".netrc",
    ".pypirc",
];

const SAMPLE_ENDINGS: &[&str] = &[".example", ".sample", ".template", ".dist"];

#[derive(Default)]
pub struct Project {
    pub builds: bool,
    pub registries: Vec<&'static str>,
    pub git_hosts: Vec<&'static str>,
    pub secrets: Vec<&'static str>,
}

impl Project {
    pub fn survey(folder: &Path) -> Result<Self, Error> {
        let files = files(folder).map_err(|cause| Error::io("list", folder, cause))?;
        let has = |pattern: &&str| files.iter().any(|name| matches(pattern, name));
        let mut project = Self::default();
        for (_, presets) in BUILDS.iter().filter(|(markers, _)| markers.iter().any(has)) {
            project.builds = true;
            project.registries.extend(*presets);
        }
        project.registries.dedup();

        project.secrets = SECRETS.iter().copied().filter(has).collect();
        let unlisted = |name: &String| {
            name.starts_with(".env.")
                && !SECRETS.iter().any(|pattern| matches(pattern, name))
                && !SAMPLE_ENDINGS.iter().any(|ending| name.ends_with(ending))
        };
        if files.iter().any(unlisted) {
            project.secrets.retain(|pattern| !pattern.starts_with(".env."));
            project.secrets.push(".env.*");
        }

        let config = git_config(folder).unwrap_or_default();
        let remotes = remote_hosts(&config);
        let used = |host: &str| remotes.iter().any(|remote| remote.eq_ignore_ascii_case(host));
        project.git_hosts.extend(GIT_HOSTS.iter().filter(|(host, _)| used(host)).map(|(_, p)| *p));
        Ok(project)
    }
}

/// The names in `folder` that are not folders; a virtualenv is often called `.env`.
fn files(folder: &Path) -> std::io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !entry.file_type()?.is_dir() {
            names.push(entry.file_name().to_string_lossy().into_owned());
        }
    }
    Ok(names)
}

fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == name,
    }
}

/// The enclosing checkout's configuration. It is read as text, because running git in a
/// stranger's checkout can run the stranger's commands.
fn git_config(folder: &Path) -> Option<String> {
    let text = |path: &Path| Some(String::from_utf8_lossy(&read_regular(path).ok()?).into_owned());
    let root = folder.ancestors().find(|up| up.join(".git").exists())?;
    let mut git: PathBuf = root.join(".git");
    // A linked worktree or a submodule points to the folder that has its configuration.
    if let Some(pointer) = text(&git) {
        git = root.join(pointer.strip_prefix("gitdir:")?.trim());
    }
    if let Some(common) = text(&git.join("commondir")) {
        git.push(common.trim());
    }
    text(&git.join("config"))
}

fn remote_hosts(config: &str) -> Vec<&str> {
    let mut in_remote = false;
    let mut hosts = Vec::new();
    for line in config.lines().map(str::trim) {
        if line.starts_with('[') {
            in_remote = line.starts_with("[remote ");
        } else if let Some((key, url)) = line.split_once('=')
            && in_remote
            && key.trim().eq_ignore_ascii_case("url")
        {
            let url = url.trim().trim_matches('"');
            let authority = url.split_once("://").map_or(url, |(_, rest)| rest).split('/').next();
            hosts.extend(authority.and_then(|all| all.rsplit('@').next()?.split(':').next()));
        }
    }
    hosts
}
