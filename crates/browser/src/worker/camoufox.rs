//! Hands Camoufox its configuration, once that fits the schema which it was installed with.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Identity;
use crate::error::{Error, Result, shown};

/// Camoufox is built to ignore the system's policy, so it is told of these files itself.
const AUTHORITIES: &str = "/etc/firefox/policies";

#[derive(Deserialize)]
struct Property {
    property: String,
    #[serde(rename = "type")]
    kind: String,
}

pub fn configure(browser: &mut Command, program: &Path, identity: &Identity) -> Result<()> {
    let path = program.with_file_name("properties.json");
    let schema = fs::read(&path).ok().and_then(|it| serde_json::from_slice::<Vec<_>>(&it).ok());
    let schema = schema.ok_or_else(|| {
        let advice = "name the camoufox-bin of a whole installation with --browser-path";
        Error::Refused(format!(
            "Camoufox's schema {} is missing or damaged; {advice}",
            shown(&path)
        ))
    })?;
    let Value::Object(mut config) = identity.for_camoufox() else { return Ok(()) };
    let files = fs::read_dir(AUTHORITIES).into_iter().flatten().flatten();
    let files = files.filter_map(|it| it.path().into_os_string().into_string().ok());
    config.insert("certificatePaths".into(), files.filter(|it| it.ends_with(".pem")).collect());
    fit(&mut config, &schema).map_err(|key| {
        Error::Refused(format!(
            "this Camoufox does not take `{key}` as Bulkhead writes it; use another release"
        ))
    })?;
    browser.env("CAMOU_CONFIG_1", Value::Object(config).to_string());
    Ok(())
}

/// Releases differ in their seeds, so one that is unknown is left out. Any other misfit is the error.
fn fit(config: &mut Map<String, Value>, schema: &[Property]) -> Result<(), String> {
    let kind = |key: &str| schema.iter().find(|it| it.property == key).map(|it| &*it.kind);
    config.retain(|key, _| kind(key).is_some() || !key.ends_with("seed"));
    let misfit = config.iter().find(|(key, value)| match kind(key) {
        Some("str") => !value.is_string(),
        Some("uint" | "int") => !value.is_u64(),
        Some("array") => !value.is_array(),
        _ => true,
    });
    misfit.map_or(Ok(()), |(key, _)| Err(key.clone()))
}
