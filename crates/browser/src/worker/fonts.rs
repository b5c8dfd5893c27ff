//! The fonts that a browser is shown, as settings for fontconfig.

use crate::Identity;
use crate::identity::{COMMON_FONTS, OPTIONAL_FONTS};

/// A font that covers one of these stays, since the common ones cannot draw its script.
const LANGUAGES: [&str; 12] =
    ["ja", "ko", "zh-cn", "zh-tw", "hi", "bn", "ta", "te", "th", "km", "my", "am"];

/// Hides the host's own choice of fonts, and has a common font stand in for each of the identity's.
pub fn settings(identity: &Identity) -> String {
    let pattern = |name: &str, kind: &str, value: &str| {
        format!(r#"<pattern><patelt name="{name}"><{kind}>{value}</{kind}></patelt></pattern>"#)
    };
    let stand_in = |common: &str, family: &str| {
        format!(
            r#"<match><test name="family" qual="first"><string>{family}</string></test>
            <edit name="family" mode="assign" binding="strong"><string>{common}</string></edit></match>"#
        )
    };
    let own: String = (OPTIONAL_FONTS.iter())
        .flat_map(|(common, families)| families.iter().map(move |family| (common, family)))
        .filter(|(_, family)| identity.fonts.iter().any(|own| own == *family))
        .map(|(common, family)| stand_in(common, family))
        .collect();
    let every = ["true", "false"].map(|it| pattern("scalable", "bool", it)).concat();
    let kept = COMMON_FONTS.map(|it| pattern("family", "string", it)).concat()
        + &LANGUAGES.map(|it| pattern("lang", "string", it)).concat();
    format!(
        r#"<?xml version="1.0"?><fontconfig>{own}<include>/etc/fonts/fonts.conf</include>
        <selectfont><rejectfont>{every}</rejectfont><acceptfont>{kept}</acceptfont></selectfont>
        </fontconfig>"#
    )
}
