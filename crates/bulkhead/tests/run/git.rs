//! Git inside, and what the host's git and editors would later run.

use serde_json::json;

use crate::support::{Host, each_caller};

/// A repository in the project, with one commit.
pub fn repository(host: &Host) {
    let settings = "[user]\nname = The Caller\nemail = caller@example.test\n\
                    [init]\ndefaultBranch = main\n[credential]\nhelper = planted\n";
    host.write("../home/.gitconfig", settings);
    host.outside("git init -q; echo one >file; git add -A; git commit -qm first").clean();
}

const WORK: &str = "git switch -qc work && echo two >>file && git stash -q && git stash pop -q && \
                    git commit -qam second && git log -1 --format=%an";

#[test]
fn a_clean_repository_stays_clean_inside_outside_and_after_a_kill() {
    each_caller(|host| {
        for name in [".env", "secrets/key", "bulkhead.toml"] {
            host.write(name, "files.hide = ['.env*', 'secrets/']\n");
        }
        repository(host);
        host.write(".env.local", "ignored");
        host.outside("echo .env.local >.git/info/exclude; bulkhead trust").ok();
        let status = "git status --porcelain";
        let mut running = host.start("", &format!("{status}; git diff; echo end; read line"));
        assert_eq!(running.line(), "end");
        assert_eq!(host.outside(status).clean(), "");
        drop(running);
        assert_eq!(host.outside(status).clean(), "");

        let commit =
            "echo new >new; git add -A; git commit -qam more; git show --format= --name-only";
        assert_eq!(host.run("", commit).clean(), "new");
        assert_eq!(host.outside(status).clean(), "");
    });
}

#[test]
fn branch_stash_and_commit_work_under_the_callers_name() {
    each_caller(|host| {
        repository(host);
        assert_eq!(host.run("", WORK).clean(), "The Caller");
        assert_eq!(
            host.outside("git log --format=%s; git status --porcelain").clean(),
            "second\nfirst"
        );
        host.run("", "! git config credential.helper").clean();
    });
}

#[test]
fn they_work_in_a_linked_worktree_and_leave_its_siblings_alone() {
    each_caller(|host| {
        repository(host);
        host.outside("git worktree add -q ../linked; git worktree add -q ../sibling").clean();
        assert_eq!(host.run("--workspace ../linked", WORK).clean(), "The Caller");
        for path in ["project/file", "project/.git/HEAD", "project/.git/worktrees/sibling/HEAD"] {
            host.run("--workspace ../linked", &format!("test -e ../{path} && echo x >../{path}"))
                .fails("");
        }
        host.run("--workspace ../linked", "git gc -q").clean();
        host.run("", "git gc -q && git worktree prune").ok();
        let check = "git -C ../sibling status --porcelain; git status --porcelain; git log -1 --format=%s work";
        assert_eq!(host.outside(check).clean(), "second");
    });
}

#[test]
fn they_work_in_a_submodule() {
    each_caller(|host| {
        repository(host);
        let add = "git clone -q . ../library; git -c protocol.file.allow=always submodule -q add $PWD/../library lib";
        host.outside(add).clean();
        assert_eq!(host.run("--workspace lib", WORK).clean(), "The Caller");
        assert_eq!(host.run("", "git -C lib log -1 --format=%s").clean(), "second");
    });
}

#[test]
fn a_planted_git_file_grants_no_other_repository() {
    each_caller(|host| {
        repository(host);
        host.write("../other/.git", format!("gitdir: {}\n", host.path(".git").display()));
        host.run("--workspace ../other", "git log").fails("does not name this checkout");
    });
}

#[test]
fn remotes_and_upstreams_can_be_set() {
    each_caller(|host| {
        repository(host);
        host.outside("git init -q --bare ~/remote").clean();
        let push = "git remote add origin /remote && git push -qu origin main && git config branch.main.remote";
        assert_eq!(host.run("--mount ~/remote:/remote:rw", push).clean(), "origin");
        assert_eq!(host.outside("find .git ~/remote -name '*.lock'").clean(), "");
    });
}

#[test]
fn a_checkout_may_change_editor_settings() {
    each_caller(|host| {
        host.write(".vscode/settings.json", "{}");
        repository(host);
        let other =
            "git switch -qc other; echo '{\"a\": 1}' >.vscode/settings.json; git commit -qam other";
        host.outside(other).clean();
        let ran = host
            .run("", "git switch -q main && git status --porcelain && cat .vscode/settings.json");
        assert_eq!(ran.ok(), "{}");
        assert!(ran.stderr.contains(".vscode/settings.json"));
    });
}

#[test]
fn what_the_host_would_run_is_prevented_or_named() {
    each_caller(|host| {
        repository(host);
        host.run("", "echo true >.git/hooks/pre-commit").fails("Read-only");
        for (script, named) in [
            ("git config core.fsmonitor true", ".git/config"),
            ("echo true >.envrc; touch -d 2001-01-01 .envrc", ".envrc"),
            ("mkdir -p a/b/c; echo true >a/b/c/.envrc", "a/b/c/.envrc"),
            (
                "git init -q inner; echo true >inner/.git/hooks/post-checkout",
                "inner/.git/hooks/post-checkout",
            ),
            ("mkdir new; echo {} >new/tasks.json; mv new .vscode", ".vscode/tasks.json"),
        ] {
            // A file's times are as coarse as the kernel's tick.
            std::thread::sleep(std::time::Duration::from_millis(20));
            let (ran, report) = host.report("", script);
            assert!(ran.stderr.contains(named), "{script}: {ran:?}");
            assert_eq!(report["review"], json!([host.path(named)]), "{script}");
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
        host.run("", "echo more >>file; git config user.name Other; git commit -qm more file")
            .clean();
    });
}
