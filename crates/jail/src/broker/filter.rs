//! What the `process` tier adds to the filter, for all that a namespace would have kept apart.

use bulkhead_sys::seccomp::Instruction;
use bulkhead_sys::seccomp::numbers as n;
use rustix::io::Errno;

use super::files::Change;
use crate::seccomp::prefix::{Outcome, Prefix, Test};

/// What the broker does about a call.
#[derive(Clone, Copy)]
pub(super) enum Duty {
    Socket,
    Connect,
    Listen,
    File(Change),
    /// It checks the process that this argument names.
    Target(usize),
}

const SCHEDULING: [u32; 5] = [
    n::PRLIMIT64,
    n::SCHED_SETAFFINITY,
    n::SCHED_SETATTR,
    n::SCHED_SETPARAM,
    n::SCHED_SETSCHEDULER,
];
/// Each with the `which` that means one process. The others mean a group or a whole user.
const PRIORITIES: [(u32, u32); 2] = [(n::SETPRIORITY, 0), (n::IOPRIO_SET, 1)];

const WHOLE: u32 = u32::MAX;
const F_SETOWN: u32 = 8;
const F_SETOWN_EX: u32 = 15;
const MSG_FASTOPEN: u32 = 0x2000_0000;
const O_TRUNC: u32 = 0o1000;
/// `IP_OPTIONS`, the IPv6 routing headers and `TCP_FASTOPEN_CONNECT`, as level and name.
const ROUTING_OPTIONS: [(u32, u32); 5] = [(0, 4), (41, 5), (41, 6), (41, 57), (6, 30)];

pub(super) fn duty(number: u32) -> Option<Duty> {
    Some(match number {
        n::SOCKET => Duty::Socket,
        n::CONNECT => Duty::Connect,
        n::LISTEN => Duty::Listen,
        n::FCNTL => Duty::Target(2),
        _ if n::SIGNALS.contains(&number) || SCHEDULING.contains(&number) => Duty::Target(0),
        _ if PRIORITIES.iter().any(|(call, _)| *call == number) => Duty::Target(1),
        _ => Duty::File(Change::all().find(|(call, _)| *call == number)?.1),
    })
}

/// `filter`, after these rules. `scoped` says that Landlock keeps signals inside.
pub(crate) fn program(filter: &[Instruction], scoped: bool) -> Vec<Instruction> {
    use Outcome::{Fail, Notify};
    let mut prefix = Prefix::default();
    for call in [n::SOCKET, n::CONNECT, n::LISTEN].into_iter().chain(Change::all().map(|it| it.0)) {
        prefix.add(call, &[], Notify);
    }
    // A datagram socket sends to any address without a `connect`, and so does Fast Open.
    for kind in [2, 3] {
        prefix.add(n::SOCKETPAIR, &[Test::Is(1, 0xf, kind)], Fail(Errno::ACCESS));
    }
    for (call, flags) in [(n::SENDTO, 3), (n::SENDMSG, 2), (n::SENDMMSG, 3)] {
        prefix.add(call, &[Test::Is(flags, MSG_FASTOPEN, MSG_FASTOPEN)], Fail(Errno::OPNOTSUPP));
    }
    for (level, name) in ROUTING_OPTIONS {
        prefix.add(
            n::SETSOCKOPT,
            &[Test::Is(1, WHOLE, level), Test::Is(2, WHOLE, name)],
            Fail(Errno::NOPROTOOPT),
        );
    }

    // Landlock does not see these changes to a file that can only be read.
    n::SETTING_XATTRS.iter().for_each(|call| prefix.add(*call, &[], Fail(Errno::OPNOTSUPP)));
    prefix.add(n::IOCTL, &[Test::IsNot(1, 0xff00, u32::from(b'T') << 8)], Fail(Errno::NOTTY));
    for (call, flags) in n::OPENS {
        for access in [0, 3] {
            prefix.add(
                *call,
                &[Test::Is(*flags, O_TRUNC | 3, O_TRUNC | access)],
                Fail(Errno::ACCESS),
            );
        }
    }
    // These would be the host's objects, or have arguments that the rules here do not look at.
    n::SHARED_OR_OBSOLETE.iter().for_each(|call| prefix.add(*call, &[], Fail(Errno::NOSYS)));

    SCHEDULING.iter().for_each(|call| prefix.add(*call, &[Test::IsNot(0, WHOLE, 0)], Notify));
    for (call, process) in PRIORITIES {
        prefix.add(call, &[Test::IsNot(0, WHOLE, process)], Fail(Errno::PERM));
        prefix.add(call, &[Test::IsNot(1, WHOLE, 0)], Notify);
    }
    if !scoped {
        n::SIGNALS.iter().for_each(|call| prefix.add(*call, &[], Notify));
        prefix.add(n::FCNTL, &[Test::Is(1, WHOLE, F_SETOWN)], Notify);
        prefix.add(n::FCNTL, &[Test::Is(1, WHOLE, F_SETOWN_EX)], Fail(Errno::PERM));
        prefix.add(n::PIDFD_SEND_SIGNAL, &[], Fail(Errno::NOSYS));
    }
    prefix.before(filter)
}
