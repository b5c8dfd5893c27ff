//! This architecture's numbers for the system calls that rules are made for at run time.

#![allow(missing_docs, reason = "each is the call of that name")]

macro_rules! numbers {
    ($($name:ident = $number:ident),* $(,)?) => { $(pub const $name: u32 = libc::$number as u32;)* };
}

macro_rules! list {
    ($($number:ident)*; x86_64: $($legacy:ident)*; $($new:literal)*) => {
        &[$(libc::$number as u32,)* $(#[cfg(target_arch = "x86_64")] { libc::$legacy as u32 },)* $($new,)*]
    };
}

numbers! {
    CONNECT = SYS_connect,
    FALLOCATE = SYS_fallocate,
    FCHMOD = SYS_fchmod,
    FCHMODAT = SYS_fchmodat,
    FCHOWN = SYS_fchown,
    FCHOWNAT = SYS_fchownat,
    FCNTL = SYS_fcntl,
    IOCTL = SYS_ioctl,
    IOPRIO_SET = SYS_ioprio_set,
    KILL = SYS_kill,
    LISTEN = SYS_listen,
    OPENAT2 = SYS_openat2,
    PIDFD_SEND_SIGNAL = SYS_pidfd_send_signal,
    PRLIMIT64 = SYS_prlimit64,
    RENAMEAT2 = SYS_renameat2,
    RT_SIGQUEUEINFO = SYS_rt_sigqueueinfo,
    RT_TGSIGQUEUEINFO = SYS_rt_tgsigqueueinfo,
    SCHED_SETAFFINITY = SYS_sched_setaffinity,
    SCHED_SETATTR = SYS_sched_setattr,
    SCHED_SETPARAM = SYS_sched_setparam,
    SCHED_SETSCHEDULER = SYS_sched_setscheduler,
    SECCOMP = SYS_seccomp,
    SENDMMSG = SYS_sendmmsg,
    SENDMSG = SYS_sendmsg,
    SENDTO = SYS_sendto,
    SETPRIORITY = SYS_setpriority,
    SETSOCKOPT = SYS_setsockopt,
    SOCKET = SYS_socket,
    SOCKETPAIR = SYS_socketpair,
    TGKILL = SYS_tgkill,
    TKILL = SYS_tkill,
    TRUNCATE = SYS_truncate,
    UTIMENSAT = SYS_utimensat,
}
#[cfg(target_arch = "x86_64")]
numbers! { CHMOD = SYS_chmod, CHOWN = SYS_chown, LCHOWN = SYS_lchown, RENAMEAT = SYS_renameat }
#[cfg(target_arch = "aarch64")]
pub const RENAMEAT: u32 = 38;
/// Calls as new as this have one number on every architecture.
pub const FCHMODAT2: u32 = 452;

#[cfg(target_arch = "x86_64")]
pub const RENAMES: &[u32] = &[libc::SYS_rename as u32, RENAMEAT, RENAMEAT2];
#[cfg(target_arch = "aarch64")]
pub const RENAMES: &[u32] = &[RENAMEAT, RENAMEAT2];

/// Each signals the process or thread in its first argument.
pub const SIGNALS: [u32; 5] = [KILL, TKILL, TGKILL, RT_SIGQUEUEINFO, RT_TGSIGQUEUEINFO];

/// Each with the argument that holds its flags.
pub const OPENS: &[(u32, u32)] = &[
    (libc::SYS_openat as u32, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open as u32, 1),
];

/// The last two are `setxattrat` and `removexattrat`.
pub const SETTING_XATTRS: &[u32] = list!(
    SYS_setxattr SYS_lsetxattr SYS_fsetxattr SYS_removexattr SYS_lremovexattr SYS_fremovexattr;
    x86_64: ; 463 466
);

/// System V and POSIX IPC, `openat2`, and the forerunners of `utimensat`.
pub const SHARED_OR_OBSOLETE: &[u32] = list!(
    SYS_shmget SYS_shmat SYS_shmctl SYS_semget SYS_semop SYS_semtimedop SYS_semctl SYS_msgget
    SYS_msgsnd SYS_msgrcv SYS_msgctl SYS_mq_open SYS_mq_unlink SYS_openat2;
    x86_64: SYS_utime SYS_utimes SYS_futimesat;
);
