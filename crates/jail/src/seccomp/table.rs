//! Every system call that Bulkhead has an opinion on, with the reason.
//!
//! A call that is not named here fails with `ENOSYS`, as on an older kernel, so that libraries
//! fall back. A name that an architecture lacks is skipped there.

/// Calls that share a rule and a reason.
#[derive(Debug)]
pub struct Group {
    /// Why the rule is what it is.
    pub reason: &'static str,
    /// What happens to the calls.
    pub rule: Rule,
    /// The calls' names, separated by white space.
    pub calls: &'static str,
}

/// What happens to a call.
#[derive(Clone, Copy, Debug)]
pub enum Rule {
    /// It goes through.
    Allow,
    /// It fails with this `errno`.
    Refuse(u16),
    /// It fails with `EPERM` by way of init, so that the user can be told how to allow it.
    Explain,
    /// It goes through unless its arguments match one of these.
    Unless(&'static [Refusal]),
    /// The first rule where the switch is on, else the second.
    If(Switch, &'static Rule, &'static Rule),
}

/// Something about a sandbox that changes its filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    /// The policy allows tracing.
    Tracing,
    /// Root started it, so files that it writes belong to a privileged user on the host.
    RootCaller,
}

/// An `errno`, and the tests that must all hold for a call to get it.
#[derive(Debug)]
pub struct Refusal(pub u16, pub &'static [Test]);

/// A test on the low 32 bits of an argument, which are all that the kernel reads of these.
#[derive(Debug)]
pub enum Test {
    /// The argument is one of the values.
    In(u32, &'static [u32]),
    /// The argument, under the mask, is none of the values.
    NotIn(u32, u32, &'static [u32]),
    /// The argument has one of the bits.
    AnyBit(u32, u32),
}

use Rule::{Allow, Explain, If, Refuse, Unless};
use Switch::{RootCaller, Tracing};
use Test::{AnyBit, In, NotIn};

// These numbers are the same on x86-64 and arm64.
pub(crate) const EPERM: u16 = 1;
pub(crate) const ENOSYS: u16 = 38;
const EPROTONOSUPPORT: u16 = 93;
const WHOLE: u32 = u32::MAX;
/// Mount, cgroup, UTS, IPC, user, PID and network.
const CLONE_NEW_ANY: u32 = 0x7e02_0000;
const TIOCSTI: u32 = 0x5412;
const TIOCLINUX: u32 = 0x541c;
const TIOCSETD: u32 = 0x5423;
const AF_UNIX: u32 = 1;
const AF_INET: u32 = 2;
const AF_INET6: u32 = 10;
const AF_NETLINK: u32 = 16;
const NETLINK_ROUTE: u32 = 0;
const SOCK_TYPE: u32 = 0xf;
const SOCK_STREAM_OR_DGRAM: &[u32] = &[1, 2];
const DEFAULT_TCP_OR_UDP: &[u32] = &[0, 6, 17];
/// Plain and 32-bit Linux, each with or without `UNAME26`, and the query.
const PLAIN_PERSONAS: &[u32] = &[0, 8, 0x2_0000, 0x2_0008, WHOLE];
const ADDR_NO_RANDOMIZE: u32 = 0x4_0000;
const SET_ID: u32 = 0o6000;
const O_CREAT_OR_TMPFILE: u32 = 0o100 | 0o2000_0000;

const SOCKETS: Rule = Unless(&[
    Refusal(EPERM, &[NotIn(0, WHOLE, &[AF_UNIX, AF_INET, AF_INET6, AF_NETLINK])]),
    Refusal(EPROTONOSUPPORT, &[In(0, &[AF_NETLINK]), NotIn(2, WHOLE, &[NETLINK_ROUTE])]),
    Refusal(EPERM, &[In(0, &[AF_INET, AF_INET6]), NotIn(1, SOCK_TYPE, SOCK_STREAM_OR_DGRAM)]),
    Refusal(EPROTONOSUPPORT, &[In(0, &[AF_INET, AF_INET6]), NotIn(2, WHOLE, DEFAULT_TCP_OR_UDP)]),
]);

const NO_SET_ID: &str = "A set-id file left in the workspace would give its owner's rights to \
                         whoever runs it on the host.";

/// The allowlist.
pub const TABLE: &[Group] = &[
    Group {
        reason: "Descriptors that the process already holds.",
        rule: Allow,
        calls: "read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek
                close close_range dup dup2 dup3 fcntl flock pipe pipe2 sendfile splice tee vmsplice
                copy_file_range fsync fdatasync sync syncfs sync_file_range
                fadvise64 readahead fallocate ftruncate cachestat
                io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents",
    },
    Group {
        reason: "Files. The mounts and Landlock decide which.",
        rule: Allow,
        calls: "stat lstat fstat newfstatat fstatat statx statfs fstatfs access faccessat
                faccessat2 readlink readlinkat getdents getdents64 getcwd chdir fchdir umask
                mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink
                symlinkat truncate chown fchown lchown fchownat utime utimes utimensat futimesat
                getxattr lgetxattr fgetxattr getxattrat listxattr llistxattr flistxattr listxattrat
                setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr
                removexattrat name_to_handle_at statmount listmount
                inotify_init inotify_init1 inotify_add_watch inotify_rm_watch",
    },
    Group {
        reason: NO_SET_ID,
        rule: If(RootCaller, &Unless(&[Refusal(EPERM, &[AnyBit(1, SET_ID)])]), &Allow),
        calls: "chmod fchmod creat mknod",
    },
    Group {
        reason: NO_SET_ID,
        rule: If(RootCaller, &Unless(&[Refusal(EPERM, &[AnyBit(2, SET_ID)])]), &Allow),
        calls: "fchmodat fchmodat2 mknodat",
    },
    Group {
        reason: NO_SET_ID,
        rule: If(
            RootCaller,
            &Unless(&[Refusal(EPERM, &[AnyBit(1, O_CREAT_OR_TMPFILE), AnyBit(2, SET_ID)])]),
            &Allow,
        ),
        calls: "open",
    },
    Group {
        reason: NO_SET_ID,
        rule: If(
            RootCaller,
            &Unless(&[Refusal(EPERM, &[AnyBit(2, O_CREAT_OR_TMPFILE), AnyBit(3, SET_ID)])]),
            &Allow,
        ),
        calls: "openat",
    },
    Group {
        reason: "Its mode is in memory, where a filter cannot look for set-id bits.",
        rule: If(RootCaller, &Refuse(ENOSYS), &Allow),
        calls: "openat2",
    },
    Group {
        reason: "Terminal injection types into another program, and line disciplines load code.",
        rule: Unless(&[Refusal(EPERM, &[In(1, &[TIOCSTI, TIOCLINUX, TIOCSETD])])]),
        calls: "ioctl",
    },
    Group {
        reason: "The process's own memory.",
        rule: Allow,
        calls: "brk mmap munmap mremap mprotect madvise mincore msync mlock mlock2 mlockall munlock
                munlockall mseal membarrier memfd_create remap_file_pages map_shadow_stack
                pkey_alloc pkey_free pkey_mprotect",
    },
    Group {
        reason: "Processes and threads, which the PID namespace and the cgroup bound.",
        rule: Allow,
        calls: "fork vfork execve execveat exit exit_group wait4 waitid getpid getppid gettid
                getpgid getpgrp setpgid getsid setsid pidfd_open prctl arch_prctl rseq
                set_tid_address set_robust_list get_robust_list set_thread_area get_thread_area
                getrlimit setrlimit prlimit64 getrusage restart_syscall uretprobe",
    },
    Group {
        reason: "A new user namespace brings capabilities, and with them much more of the kernel.",
        rule: Unless(&[Refusal(EPERM, &[AnyBit(0, CLONE_NEW_ANY)])]),
        calls: "clone",
    },
    Group {
        reason: "Its flags are in memory, where a filter cannot look. libc falls back to `clone`.",
        rule: Refuse(ENOSYS),
        calls: "clone3",
    },
    Group {
        reason: "Other personas weaken memory protection. Debuggers switch off randomisation.",
        rule: If(
            Tracing,
            &Unless(&[Refusal(
                EPERM,
                &[NotIn(0, !ADDR_NO_RANDOMIZE, &[0, 8, !ADDR_NO_RANDOMIZE])],
            )]),
            &Unless(&[Refusal(EPERM, &[NotIn(0, WHOLE, PLAIN_PERSONAS)])]),
        ),
        calls: "personality",
    },
    Group {
        reason: "Identity. One user and one group are mapped, and there are no capabilities.",
        rule: Allow,
        calls: "getuid geteuid getresuid getgid getegid getresgid getgroups capget capset setuid
                setreuid setresuid setfsuid setgid setregid setresgid setfsgid setgroups",
    },
    Group {
        reason: "A program may confine itself further.",
        rule: Allow,
        calls: "seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self",
    },
    Group {
        reason: "Signals, which cannot leave the PID namespace.",
        rule: Allow,
        calls: "kill tkill tgkill pidfd_send_signal rt_sigaction rt_sigprocmask rt_sigreturn
                rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo
                sigaltstack signalfd signalfd4 pause",
    },
    Group {
        reason: "Waiting.",
        rule: Allow,
        calls: "futex futex_wait futex_waitv futex_wake futex_requeue poll ppoll select pselect6
                epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
                eventfd eventfd2 nanosleep clock_nanosleep",
    },
    Group {
        reason: "Clocks and timers. Adjusting a clock needs a capability.",
        rule: Allow,
        calls: "time times gettimeofday clock_gettime clock_getres adjtimex clock_adjtime alarm
                getitimer setitimer timer_create timer_delete timer_settime timer_gettime
                timer_getoverrun timerfd_create timerfd_settime timerfd_gettime",
    },
    Group {
        reason: "Scheduling. Raising a priority needs a capability.",
        rule: Allow,
        calls: "sched_yield sched_getaffinity sched_setaffinity sched_getattr sched_setattr
                sched_getparam sched_setparam sched_getscheduler sched_setscheduler
                sched_get_priority_max sched_get_priority_min sched_rr_get_interval getpriority
                setpriority ioprio_get ioprio_set getcpu",
    },
    Group { reason: "Facts about the system.", rule: Allow, calls: "uname sysinfo getrandom" },
    Group {
        reason: "System V and POSIX IPC, inside the IPC namespace.",
        rule: Allow,
        calls:
            "shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
                mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr",
    },
    Group {
        reason: "Unix, TCP, UDP and routing sockets only. The rest is rarely used kernel code, and \
                 vsock ignores network namespaces.",
        rule: SOCKETS,
        calls: "socket socketpair",
    },
    Group {
        reason: "Sockets that exist. The network namespace and the gateway decide where to.",
        rule: Allow,
        calls: "bind listen accept accept4 connect shutdown getsockname getpeername getsockopt
                setsockopt sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg",
    },
    Group {
        reason: "Tracing controls another process, and has a long record of kernel bugs.",
        rule: If(Tracing, &Allow, &Explain),
        calls: "ptrace",
    },
    Group {
        reason: "They reach into another process, as tracing does.",
        rule: If(Tracing, &Allow, &Refuse(EPERM)),
        calls: "process_vm_readv process_vm_writev",
    },
    Group {
        reason: "They reach into another process, and debuggers do without them.",
        rule: Refuse(EPERM),
        calls: "kcmp pidfd_getfd process_madvise",
    },
    Group {
        reason: "They would change the namespaces or the mounts.",
        rule: Refuse(EPERM),
        calls: "unshare setns mount umount2 pivot_root chroot open_tree open_tree_attr move_mount
                mount_setattr fsopen fsconfig fsmount fspick sethostname setdomainname",
    },
    Group {
        reason: "It opens a file without a path, so past the mounts.",
        rule: Refuse(EPERM),
        calls: "open_by_handle_at",
    },
    Group {
        reason: "The kernel's keyrings are not namespaced.",
        rule: Refuse(EPERM),
        calls: "keyctl add_key request_key",
    },
    Group {
        reason: "Large attack surfaces. io_uring also does its work where a filter cannot see it.",
        rule: Refuse(EPERM),
        calls: "bpf perf_event_open userfaultfd io_uring_setup io_uring_enter io_uring_register
                fanotify_init fanotify_mark modify_ldt",
    },
    Group {
        reason: "Placing memory on NUMA nodes affects the whole machine.",
        rule: Refuse(EPERM),
        calls: "mbind get_mempolicy set_mempolicy set_mempolicy_home_node migrate_pages move_pages",
    },
    Group {
        reason: "Administration of the host.",
        rule: Refuse(EPERM),
        calls: "reboot kexec_load kexec_file_load init_module finit_module delete_module swapon
                swapoff acct syslog quotactl quotactl_fd settimeofday clock_settime iopl ioperm
                vhangup lookup_dcookie uselib ustat sysfs _sysctl nfsservctl",
    },
];

/// What `runsc` may call besides, with any arguments. It builds a sandbox of its own and traces its
/// guests, and puts each of its processes under a far narrower filter before any command runs.
#[allow(dead_code, reason = "the build script reads it")]
pub(crate) const NESTING: &str = "clone unshare setns mount umount2 pivot_root chroot sethostname
                                  ptrace process_vm_readv process_vm_writev";
