//! What an agent's browser says about its machine.
//!
//! Each part is drawn from a table by a keyed hash of the agent's name. A change to a table or a
//! label gives every agent another identity, so a test pins them.

mod camoufox;
mod secret;

use bulkhead_runtime::Home;
use ring::hmac;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// All are English, so that sites answer every agent in one language.
const PLACES: [(&str, &str); 16] = [
    ("en-US", "America/New_York"),
    ("en-US", "America/Chicago"),
    ("en-US", "America/Denver"),
    ("en-US", "America/Los_Angeles"),
    ("en-US", "America/Phoenix"),
    ("en-US", "America/Detroit"),
    ("en-CA", "America/Toronto"),
    ("en-CA", "America/Vancouver"),
    ("en-CA", "America/Edmonton"),
    ("en-GB", "Europe/London"),
    ("en-IE", "Europe/Dublin"),
    ("en-AU", "Australia/Sydney"),
    ("en-AU", "Australia/Brisbane"),
    ("en-AU", "Australia/Perth"),
    ("en-NZ", "Pacific/Auckland"),
    ("en-ZA", "Africa/Johannesburg"),
];
const SCREENS: [(u32, u32); 8] = [
    (1280, 800),
    (1366, 768),
    (1440, 900),
    (1536, 864),
    (1600, 900),
    (1680, 1050),
    (1920, 1080),
    (1920, 1200),
];
const CORES: [u32; 6] = [2, 4, 6, 8, 12, 16];
/// Families that every agent has, where the host does.
pub(crate) const COMMON_FONTS: [&str; 10] = [
    "DejaVu Sans",
    "DejaVu Serif",
    "DejaVu Sans Mono",
    "Liberation Sans",
    "Liberation Serif",
    "Liberation Mono",
    "Noto Sans",
    "Noto Serif",
    "Noto Sans Mono",
    "Noto Color Emoji",
];
/// Families that some Linux desktops have, under the common one that draws them.
pub(crate) const OPTIONAL_FONTS: [(&str, [&str; 8]); 3] = [
    (
        "DejaVu Sans",
        ["Cantarell", "Droid Sans", "FreeSans", "Lato", "Open Sans", "Oxygen", "Roboto", "Ubuntu"],
    ),
    (
        "DejaVu Serif",
        [
            "Bitstream Charter",
            "Droid Serif",
            "EB Garamond",
            "FreeSerif",
            "Gentium",
            "Linux Libertine O",
            "PT Serif",
            "URW Bookman",
        ],
    ),
    (
        "DejaVu Sans Mono",
        [
            "Droid Sans Mono",
            "Fira Code",
            "FreeMono",
            "Hack",
            "Inconsolata",
            "JetBrains Mono",
            "Source Code Pro",
            "Ubuntu Mono",
        ],
    ),
];

/// One agent's fingerprint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Identity {
    /// Such as `en-GB`.
    pub locale: String,
    /// Such as `Europe/London`.
    pub time_zone: String,
    /// The screen's width, in pixels.
    pub width: u32,
    /// Its height.
    pub height: u32,
    /// The number of cores.
    pub cores: u32,
    /// The font families that it has besides the common ones.
    pub fonts: Vec<String>,
    /// For an engine that varies its canvas, sound and graphics card.
    pub seed: u32,
}

impl Identity {
    /// That of the agent `name`, under the secret in `home`. The secret is made on first use.
    pub fn of(name: &str, home: Option<&Home>) -> Result<Self> {
        let home = home.cloned().or_else(Home::find).ok_or_else(|| {
            Error::Refused(
                "there is no home folder for the identity's secret; set BULKHEAD_HOME".into(),
            )
        })?;
        secret::load(&home).map(|secret| Self::derive(name, &secret))
    }

    fn derive(name: &str, secret: &[u8]) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let draw = |label: &str| {
            let tag = hmac::sign(&key, format!("{label}\0{name}").as_bytes());
            tag.as_ref().iter().take(4).fold(0, |sum, byte| sum << 8 | usize::from(*byte))
        };
        let (locale, time_zone) = PLACES[draw("place") % PLACES.len()];
        let (width, height) = SCREENS[draw("screen") % SCREENS.len()];
        let fonts = OPTIONAL_FONTS.into_iter().flat_map(|(_, families)| families);
        Self {
            locale: locale.into(),
            time_zone: time_zone.into(),
            width,
            height,
            cores: CORES[draw("cores") % CORES.len()],
            fonts: fonts.filter(|family| draw(family) % 2 == 1).map(Into::into).collect(),
            seed: draw("seed") as u32,
        }
    }

    /// What it asks sites for, in order.
    pub(crate) fn languages(&self) -> String {
        format!("{},en", self.locale)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn agents_differ_and_so_do_secrets() {
        let of = |number, secret| Identity::derive(&format!("agent-{number}"), &[secret; 32]);
        let all = (0..500).flat_map(|number| [of(number, 1), of(number, 2)]);
        let seen = all.map(|it| (it.time_zone, it.width, it.height, it.cores, it.fonts));
        assert_eq!(seen.collect::<BTreeSet<_>>().len(), 1000);
    }
}
