//! An identity in Camoufox's configuration format.

use serde_json::{Value, json};

use super::{COMMON_FONTS, Identity};

/// Vendors and renderers, in the coarse form that Firefox reports.
const CARDS: [(&str, &str); 4] = [
    ("Intel", "Intel(R) HD Graphics, or similar"),
    ("Intel", "Intel(R) HD Graphics 400, or similar"),
    ("AMD", "Radeon R9 200 Series, or similar"),
    ("NVIDIA Corporation", "NVIDIA GeForce GTX 980, or similar"),
];

impl Identity {
    /// It, as the value of Camoufox's `CAMOU_CONFIG_1`.
    pub fn for_camoufox(&self) -> Value {
        let (language, region) = self.locale.split_once('-').unwrap_or_default();
        let (vendor, renderer) = CARDS[self.seed as usize % CARDS.len()];
        let fonts = COMMON_FONTS.into_iter().chain(self.fonts.iter().map(String::as_str));
        // Zero would switch a seed off.
        let seed = self.seed.max(1);
        json!({
            "locale:language": language,
            "locale:region": region,
            "locale:all": self.languages(),
            "navigator.language": self.locale,
            "timezone": self.time_zone,
            "screen.width": self.width,
            "screen.height": self.height,
            "screen.availWidth": self.width,
            "screen.availHeight": self.height,
            "navigator.hardwareConcurrency": self.cores,
            "fonts": fonts.collect::<Vec<_>>(),
            "webGl:vendor": vendor,
            "webGl:renderer": renderer,
            "fonts:spacing_seed": seed,
            "canvas:seed": seed,
            "audio:seed": seed,
        })
    }
}
