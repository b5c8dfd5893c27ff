//! The size of a desktop's screen.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const SIDE: RangeInclusive<u16> = 240..=4096;

/// A width and a height in pixels, written as `1280x800`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub struct Screen {
    /// From 240 to 4096.
    pub width: u16,
    /// Likewise.
    pub height: u16,
}

impl Default for Screen {
    fn default() -> Self {
        Self { width: 1280, height: 800 }
    }
}

impl FromStr for Screen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let side = |text: &str| text.trim().parse().ok().filter(|side| SIDE.contains(side));
        let sides = text.split_once(['x', 'X', '×']);
        sides
            .and_then(|(width, height)| Some(Self { width: side(width)?, height: side(height)? }))
            .ok_or("is not a screen size such as 1280x800, with sides from 240 to 4096")
    }
}

impl fmt::Display for Screen {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}x{}", self.width, self.height)
    }
}

impl TryFrom<String> for Screen {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Screen> for String {
    fn from(screen: Screen) -> Self {
        screen.to_string()
    }
}
