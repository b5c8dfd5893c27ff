//! Which browser a sandbox runs, and as whom.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The one folder that a browser's downloads go to.
pub const DOWNLOADS: &str = "/downloads";

/// A sandbox's browser settings. They grant nothing by themselves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Browser {
    /// The kind of browser.
    pub engine: Engine,
    /// Its program, if not the one on the `PATH`.
    pub program: Option<PathBuf>,
    /// The name that its identity comes from, if not the sandbox's.
    pub identity: Option<String>,
    /// The size of [`DOWNLOADS`]. `None` is that of the temporary folders.
    pub download_bytes: Option<u64>,
    /// Whether the sandbox is furnished for a browser. No policy sets it.
    pub furnished: bool,
}

impl Default for Browser {
    fn default() -> Self {
        let (engine, program, identity) = Default::default();
        Self { engine, program, identity, download_bytes: Some(256 << 20), furnished: false }
    }
}

/// A kind of browser.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Engine {
    /// Chromium or Chrome, over the DevTools protocol.
    #[default]
    Chromium,
    /// Firefox, over WebDriver BiDi.
    Firefox,
    /// Camoufox, a build of Firefox that takes its fingerprint from a configuration.
    Camoufox,
}

impl Engine {
    /// The name that `--engine` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Chromium => "chromium",
            Self::Firefox => "firefox",
            Self::Camoufox => "camoufox",
        }
    }
}
