//! The packaged completions in their shells, and the manual pages in `man`.

use crate::support::{Host, Ran};
use crate::with_deb_unpacked;

#[test]
fn each_shell_completes_subcommands_and_flags() {
    let host = with_deb_unpacked();
    let share = host.path("../deb/usr/share");
    let shell = |name: &str, script: &str| {
        let ran = Ran::of(host.command(name).env("XDG_DATA_DIRS", &share).args(["-c", script]));
        ran.clean().to_owned()
    };
    let bash = r#". /usr/share/bash-completion/bash_completion; __load_completion bulkhead
        ask() { COMP_WORDS=(bulkhead "$@") COMP_CWORD=$#; _bulkhead bulkhead "${@: -1}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"; }
        ask doc; ask run --workspace-m"#;
    assert_eq!(shell("bash", bash), "doctor\n--workspace-mode");

    let fish = r"set fish_complete_path $XDG_DATA_DIRS/fish/vendor_completions.d
        for line in doc 'run --workspace-m'; complete -C 'bulkhead '$line | cut -f1; end";
    assert_eq!(shell("fish", fish), "doctor\n--workspace-mode");

    // It completes only at a terminal.
    let zsh = r#"zmodload zsh/zpty; zpty inner zsh -f
        zpty -w inner 'fpath=($XDG_DATA_DIRS/zsh/vendor-completions $fpath); autoload compinit; compinit -u -D'
        zpty -w inner 'bulkhead() { echo "got $*." }'
        zpty -w inner $'bulkhead doc\t'; zpty -w inner $'bulkhead run --workspace-m\t'; zpty -w inner exit
        zpty -r inner >screen; grep -ao 'got [a-z][^.]*' screen"#;
    assert_eq!(shell("zsh", zsh), "got doctor\ngot run --workspace-mode");
}

#[test]
fn every_subcommand_has_a_page() {
    let host = with_deb_unpacked();
    let script = r"set -e; export MANPATH=$PWD/../deb/usr/share/man MANWIDTH=200
        for name in $(bulkhead --help | sed -n 's/^  \([a-z]\+\) .*/\1/p' | grep -vx help); do
          man --where bulkhead-$name
        done | wc -l
        man --warnings bulkhead bulkhead-run bulkhead-image-pull";
    let ran = host.outside(script);
    let (count, pages) = ran.clean().split_once('\n').unwrap();
    assert!(count.parse::<u32>().unwrap() > 40);
    for text in ["bulkhead-serve(1)", "--allow", "bulkhead image pull"] {
        assert!(pages.contains(text), "{text}: {pages}");
    }
}

#[test]
fn a_mistake_is_named() {
    let host = Host::new();
    Ran::of(&mut host.bulkhead("completions csh")).refused("bash, elvish, fish");
    Ran::of(&mut host.bulkhead("completions Zsh")).clean();
    host.write("taken", "");
    Ran::of(&mut host.bulkhead("man taken")).refused("cannot write to taken");
}
