//! Policies, flags, and what a client or a sub-agent asks for beneath one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Component;

use bulkhead_plan::Plan;
use bulkhead_policy::ceiling::{Wish, grant, is_within, meet};
use bulkhead_policy::{Caller, Flags, PolicyFile};

use crate::{accepted, find, parts};

/// A plan's paths are absolute, and it is stored without loss.
fn resolve(file: Option<&PolicyFile>, flags: &Flags) -> Option<Plan> {
    let variable = |name: &str| match name {
        "HOME" => Some(OsString::from("/home/u")),
        "SSH_AUTH_SOCK" => Some("/run/a:b/agent".into()),
        "TOKEN" => Some("made-up-value".into()),
        _ => None,
    };
    let resolved = bulkhead_policy::resolve(file, flags, &Caller::new("/p/sub", &variable));
    assert!(resolved.as_ref().err().is_none_or(|it| !it.to_string().contains("made-up-value")));
    let plan = accepted(resolved)?.plan;
    for mount in &plan.mounts {
        assert!(mount.source.is_absolute() && mount.target.is_absolute(), "{mount:?}");
        assert!(mount.target.components().all(|part| part != Component::ParentDir), "{mount:?}");
    }
    assert!(plan.workspace.iter().all(|workspace| workspace.path.is_absolute()));
    // JSON cannot hold a path that is not UTF-8.
    if let Ok(stored) = serde_json::to_string(&plan) {
        assert_eq!(serde_json::from_str::<Plan>(&stored).unwrap(), plan);
    }
    Some(plan)
}

fn of_file(text: &[u8]) -> Option<Plan> {
    let file = accepted(PolicyFile::parse("bulkhead.toml", text))?;
    resolve(Some(&file.of_project("/p").stored_at("/p/bulkhead.toml")), &Flags::default())
}

/// A policy file.
pub fn file(input: &[u8]) -> Option<()> {
    of_file(input).map(drop)
}

/// Lines of `name=value`.
pub fn flags(input: &[u8]) -> Option<()> {
    let mut flags = Flags::default();
    // No argument can hold a NUL.
    for line in input.split(|byte| b"\n\0".contains(byte)) {
        let (name, value) = line.split_at(find(line, "=")?);
        accepted(flags.push(str::from_utf8(name).ok()?, OsStr::from_bytes(&value[1..])))?;
    }
    resolve(None, &flags).map(drop)
}

/// A policy, and a wish in JSON. No wish gets more than the policy has.
pub fn wishes(input: &[u8]) -> Option<()> {
    let [policy, wish] = parts(input)[..] else { return None };
    let wish: Wish = serde_json::from_slice(wish).ok()?;
    let ceiling = of_file(policy)?;
    let met = meet(&ceiling, &wish);
    assert!(is_within(&met, &ceiling), "{met:?}");
    grant(&ceiling, &wish).ok().map(|granted| assert_eq!(granted, met))
}
