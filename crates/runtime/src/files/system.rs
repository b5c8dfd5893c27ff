//! The root: the host's system folders or an image's variables, a generated `/etc`, and the scratch folders.

use std::fs;
use std::path::Path;

use bulkhead_jail::layout::{HOSTNAME, Node};
use bulkhead_jail::{GID, UID};
use bulkhead_plan::endpoint::RESOLVER;

use super::View;
use super::toolchains::STANDARD_PATH;
use crate::image::Root;
use crate::paths;

const USER: &str = "user";
const ACCOUNTS_BYTES: u64 = 1 << 20;
const SYSTEM_FOLDERS: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];

/// What programs need from the host's `/etc`. None of it names the host or holds a credential.
/// A `*` ends a prefix; after a `:` come the only entries that are taken from a folder.
const FROM_ETC: &[&str] = &[
    "ImageMagick-*",
    "R",
    "alternatives",
    "ca-certificates:extracted",
    "chromium.d",
    "crypto-policies",
    "debian_version",
    "firefox-esr",
    "fonts",
    "groff",
    "inputrc",
    "java",
    "java-*",
    "ld.so.cache",
    "localtime",
    "manpath.config",
    "maven:m2.conf logging",
    "mime.types",
    "mono",
    "os-release",
    "php",
    "pki:ca-trust java tls/certs tls/cert.pem tls/openssl.cnf",
    "protocols",
    "services",
    "ssl:certs cert.pem ca-bundle.pem openssl.cnf",
    "texmf",
];

/// A `bare` root is for a program of ours that needs none of the host's settings.
pub fn add(view: &mut View, bare: bool) {
    // Runtimes count cores here.
    let cores = Path::new("/sys/devices/system/cpu");
    view.add("/sys", Node::Folder);
    if !bare && cores.exists() {
        view.add(cores, Node::HostFolder(cores.into()));
    }
    name_the_host(view);
    view.scratch("/dev/shm", 0o1777);
    view.set("LANG", "C.UTF-8");
    match view.image.clone() {
        None => {
            borrow_system(view);
            if !bare {
                borrow_etc(view);
            }
            add_user(view, None);
        }
        Some(image) => {
            view.set("PATH", STANDARD_PATH.join(":"));
            let variables = image.settings().env.iter().filter_map(|pair| pair.split_once('='));
            variables.filter(|(name, _)| *name != "PWD").for_each(|(name, it)| view.set(name, it));
            if image.is_draft { add_root(view, &image) } else { add_user(view, Some(&image)) }
        }
    }
}

fn borrow_system(view: &mut View) {
    for folder in SYSTEM_FOLDERS {
        match fs::read_link(folder) {
            Ok(target) => view.add(folder, Node::Link(target)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(_) => view.add_system_folder(folder),
        }
    }
}

fn borrow_etc(view: &mut View) {
    let etc = Path::new("/etc");
    for entry in paths::list(etc).unwrap_or_default() {
        let Some(name) = entry.name.to_str() else { continue };
        let parts = FROM_ETC.iter().find_map(|rule| match rule.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix).then_some(""),
            None => rule.strip_prefix(name).filter(|rest| rest.is_empty() || rest.starts_with(':')),
        });
        match parts.map(|parts| parts.strip_prefix(':')) {
            None => {}
            Some(None) => borrow(view, &etc.join(name), entry.kind),
            Some(Some(parts)) => {
                for path in parts.split(' ').map(|part| etc.join(name).join(part)) {
                    if let Ok(found) = fs::symlink_metadata(&path) {
                        borrow(view, &path, found.file_type());
                    }
                }
            }
        }
    }
    if fs::exists("/etc/maven").is_ok_and(|exists| exists) {
        view.add_file("/etc/maven/settings.xml", "<settings/>\n");
    }
}

fn borrow(view: &mut View, path: &Path, kind: fs::FileType) {
    if kind.is_dir() {
        view.add_system_folder(path);
    } else if kind.is_file() {
        view.add(path, Node::HostFile(path.into()));
    } else if let Ok(target) = fs::read_link(path) {
        view.add(path, Node::Link(target));
    }
}

fn name_the_host(view: &mut View) {
    view.add_file("/etc/hostname", format!("{HOSTNAME}\n"));
    let hosts = format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {HOSTNAME}\n");
    view.add_file("/etc/hosts", hosts);
    view.add_file("/etc/resolv.conf", format!("nameserver {RESOLVER}\n"));
    view.add("/etc/mtab", Node::Link("/proc/self/mounts".into()));
}

/// The sandbox's user, and the folders that it can write to.
fn add_user(view: &mut View, image: Option<&Root>) {
    let home = view.home();
    // The host's other users all appear as `nobody`.
    let passwd = format!(
        "root:x:0:0:root:/root:/usr/sbin/nologin\n\
         {USER}:x:{UID}:{GID}:{USER}:{}:/bin/sh\n\
         nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
        home.display()
    );
    let group = format!("root:x:0:\n{USER}:x:{GID}:\nnogroup:x:65534:\n");
    for (file, ours) in [("/etc/passwd", passwd), ("/etc/group", group)] {
        let theirs = image.and_then(|image| image.read(file, ACCOUNTS_BYTES)).unwrap_or_default();
        view.add_file(file, with_accounts(ours, &String::from_utf8_lossy(&theirs)));
    }
    view.add_file("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n");

    view.add("/var/run", Node::Link("/run".into()));
    view.scratch("/run", 0o755);
    view.lasting("tmp", "/tmp", 0o1777);
    view.lasting("var-tmp", "/var/tmp", 0o1777);
    view.lasting("home", home, 0o700);
    log_in(view, USER, home);
}

/// Adds an image's users or groups, but for those whose names we have taken. The first entry with
/// a number is the one that gives it its name.
fn with_accounts(ours: String, theirs: &str) -> String {
    let name = |line: &str| line.split(':').next().map(str::to_owned);
    let others = theirs.lines().filter(|line| ours.lines().all(|own| name(own) != name(line)));
    let others: String = others.flat_map(|line| [line, "\n"]).collect();
    ours + &others
}

/// A build keeps the image's accounts and temporary folders, and changes them as it likes.
fn add_root(view: &mut View, image: &Root) {
    log_in(view, "root", Path::new("/root"));
    view.set("DEBIAN_FRONTEND", "noninteractive");
    view.set("PIP_ROOT_USER_ACTION", "ignore");
    // apt would switch to a user of its own, and then finds that it has not.
    let settings = Path::new("/etc/apt/apt.conf.d");
    if image.real(settings).is_some() {
        view.add_file(settings.join("zz-bulkhead-build"), "APT::Sandbox::User \"root\";\n");
    }
}

fn log_in(view: &mut View, user: &str, home: &Path) {
    view.set("HOME", home);
    view.set("USER", user);
    view.set("LOGNAME", user);
}
