//! Init without namespaces, as the child of a [broker](crate::broker).

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use bulkhead_plan::endpoint::Endpoint;
use bulkhead_sys::landlock::{Abi, Allow, Ruleset};
use bulkhead_sys::seccomp;
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, openat2};
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, geteuid, getpid, set_child_subreaper, set_dumpable_behavior, setsid,
};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_no_new_privs,
};

use super::confine::give_up_privilege;
use super::serve::Server;
use crate::channel::Channel;
use crate::error::{Error, Result, Step};
use crate::layout::Bare;
use crate::message::{Notice, Setup};
use crate::seccomp::filter;
use crate::{apparmor, broker};

/// Gives up all that the caller has. Only root can empty the bounding set, which `no_new_privs`
/// makes moot.
pub(crate) fn shed_privilege() -> Result<()> {
    let none = CapabilitySet::empty();
    if capabilities(None).step("read capabilities")?.effective.contains(CapabilitySet::SETPCAP) {
        return give_up_privilege(none);
    }
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .and_then(|()| set_no_new_privs(true))
        .step("drop capabilities")
}

pub(crate) fn main(broker: OwnedFd) -> u8 {
    let broker = Channel::from(broker);
    let Ok((setup, Ok([supervisor, gateway]))) =
        broker.receive::<Setup>().map(|(it, fds)| (it, <[_; 2]>::try_from(fds)))
    else {
        return 1;
    };
    let supervisor = Channel::from(supervisor);
    super::report(&supervisor, build(&supervisor, broker, gateway, &setup).and_then(Server::run))
}

fn build<'a>(
    supervisor: &'a Channel,
    broker: Channel,
    gateway: OwnedFd,
    setup: &Setup,
) -> Result<Server<'a>> {
    setsid().step("start a session")?;
    set_child_subreaper(Some(getpid())).step("adopt orphans")?;
    let deadline = setup.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let oom_score = File::options().write(true).open("/proc/self/oom_score_adj").ok();
    setup.apparmor.as_deref().map(apparmor::confine_commands).transpose()?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable).step("protect init's memory")?;

    let abi = Abi::probe().ok_or(Errno::NOSYS).step("use Landlock")?;
    rules(abi, setup.layout.bare.as_ref().ok_or(Errno::INVAL).step("read the layout")?)?
        .enforce()
        .step("enforce Landlock")?;
    let program = broker::program(filter(setup.tracing, geteuid().is_root()), abi.scopes_signals());
    let calls = seccomp::install_serving(&program, &program).step("install the seccomp filter")?.ok_or_else(|| {
        Error::Init("the process tier needs seccomp notifications, and a sandbox around Bulkhead has taken them".into())
    })?;
    broker.send(&(), &[calls.as_fd()]).step("reach the broker")?;
    supervisor
        .send(&Notice::Ready(vec![Endpoint::Handover]), &[gateway.as_fd()])
        .step("hand over the gateway's socket")?;
    Server::new(supervisor, None, None, oom_score, deadline)
}

fn rules(abi: Abi, bare: &Bare) -> Result<Ruleset> {
    let ruleset = Ruleset::new(abi).step("create the Landlock ruleset")?;
    let lists: [(_, &[_], &[_]); 4] = [
        (&bare.listed, &[Allow::List], &[]),
        (&bare.readable, &[Allow::Read], &[Allow::ReadFile]),
        (&bare.writable, &[Allow::Change], &[Allow::ReadFile, Allow::Write]),
        (&bare.devices, &[], &[Allow::ReadFile, Allow::Devices]),
    ];
    for (paths, of_folder, of_file) in lists {
        for path in paths {
            let open = openat2(
                CWD,
                &path.0,
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
                ResolveFlags::NO_SYMLINKS,
            );
            let allowed = open.and_then(|file| {
                let rights = if FileType::from_raw_mode(fstat(&file)?.st_mode).is_dir() {
                    of_folder
                } else {
                    of_file
                };
                rights.iter().try_for_each(|allow| ruleset.allow(*allow, file.as_fd()))
            });
            allowed.step(format_args!("grant {}", path.0.display()))?;
        }
    }
    Ok(ruleset)
}
