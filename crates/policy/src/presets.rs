//! The hosts behind each `@name`.
//!
//! A preset holds what its usual clients need and no more. It never names a storage domain that
//! strangers share, because anyone could then receive a sandbox's uploads there.

use crate::error::quote;
use crate::words;

/// A named list of host rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Preset {
    /// The name, without its `@`.
    pub name: &'static str,
    /// The rules that it stands for.
    pub rules: &'static [&'static str],
}

const fn preset(name: &'static str, rules: &'static [&'static str]) -> Preset {
    Preset { name, rules }
}

impl Preset {
    /// Every preset.
    pub const ALL: &[Self] = &[
        // Package registries.
        preset("pypi", &["pypi.org", "files.pythonhosted.org"]),
        preset("npm", &["registry.npmjs.org", "registry.yarnpkg.com", "repo.yarnpkg.com"]),
        preset("crates", &["crates.io", "index.crates.io", "static.crates.io"]),
        preset("rustup", &["static.rust-lang.org"]),
        preset("go", &["proxy.golang.org", "sum.golang.org"]),
        preset("maven", &["repo.maven.apache.org", "repo1.maven.org"]),
        preset(
            "gradle",
            &[
                "services.gradle.org",
                "downloads.gradle.org",
                "plugins.gradle.org",
                "plugins-artifacts.gradle.org",
            ],
        ),
        preset("rubygems", &["rubygems.org", "index.rubygems.org"]),
        preset("nuget", &["api.nuget.org", "globalcdn.nuget.org"]),
        preset("conda", &["conda.anaconda.org", "repo.anaconda.com"]),
        preset("debian", &["deb.debian.org", "security.debian.org"]),
        preset(
            "ubuntu",
            &[
                "archive.ubuntu.com",
                "*.archive.ubuntu.com",
                "security.ubuntu.com",
                "ports.ubuntu.com",
            ],
        ),
        preset("alpine", &["dl-cdn.alpinelinux.org"]),
        // Git hosts.
        preset(
            "github",
            &[
                "github.com",
                "github.com:22",
                "api.github.com",
                "codeload.github.com",
                "raw.githubusercontent.com",
                "objects.githubusercontent.com",
                "release-assets.githubusercontent.com",
            ],
        ),
        preset("gitlab", &["gitlab.com", "gitlab.com:22"]),
        preset("bitbucket", &["bitbucket.org", "bitbucket.org:22", "api.bitbucket.org"]),
        preset("codeberg", &["codeberg.org", "codeberg.org:22"]),
        // Models. An API takes a key, which must never travel over port 80.
        preset(
            "huggingface",
            &[
                "huggingface.co",
                "hf.co",
                "*.xethub.hf.co",
                "*.xethub-eu.hf.co",
                "*.cdn.hf.co",
                "cdn-lfs.hf.co",
                "cdn-lfs-us-1.hf.co",
                "cdn-lfs-eu-1.hf.co",
            ],
        ),
        preset("anthropic", &["api.anthropic.com:443"]),
        preset("openai", &["api.openai.com:443"]),
        preset("gemini", &["generativelanguage.googleapis.com:443"]),
        preset("openrouter", &["openrouter.ai:443"]),
    ];

    pub(crate) fn named(name: &str) -> Result<&'static Self, String> {
        Self::ALL.iter().find(|preset| words::same(name, preset.name)).ok_or_else(|| {
            let own = Self::ALL.iter().map(|preset| (preset.name, preset.name));
            let hint = match words::nearest(name, own.clone().chain(OTHER_NAMES.iter().copied())) {
                Some(guess) => format!("did you mean `@{guess}`?"),
                None => {
                    let all: Vec<_> = own.map(|(name, _)| name).collect();
                    format!("the presets are @{}", all.join(", @"))
                }
            };
            format!("there is no preset {}; {hint}", quote(format_args!("@{name}")))
        })
    }
}

/// What people may call a preset. These only feed suggestions.
const OTHER_NAMES: &[(&str, &str)] = &[
    ("pip", "pypi"),
    ("python", "pypi"),
    ("uv", "pypi"),
    ("node", "npm"),
    ("yarn", "npm"),
    ("cargo", "crates"),
    ("rust", "crates"),
    ("golang", "go"),
    ("java", "maven"),
    ("gem", "rubygems"),
    ("dotnet", "nuget"),
    ("apt", "debian"),
    ("hf", "huggingface"),
    ("claude", "anthropic"),
];
