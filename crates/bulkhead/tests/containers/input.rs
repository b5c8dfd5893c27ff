//! Folders, standard input, encodings, and input that is broken or hostile.

use crate::support::{Host, Ran};
use crate::{Findings, SAMPLES, check, run, with_samples};

#[test]
fn marks_line_endings_and_blank_lines_change_nothing() {
    let host = with_samples();
    for name in SAMPLES {
        let (text, clean) = (host.read(name), check(&host, name).verdicts());
        let wide = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let variants = [
            format!("\u{feff}{text}"),
            text.replace('\n', "\r\n"),
            format!("\n\n{text}\n\n"),
            text.trim_end().into(),
        ];
        for variant in variants.map(String::into_bytes).into_iter().chain([wide]) {
            host.write(name, variant);
            assert_eq!(check(&host, name).verdicts(), clean, "{name}");
        }
    }
}

#[test]
fn each_format_is_recognised_on_standard_input() {
    let host = with_samples();
    host.write("policy.toml", "version = 1\n");
    for name in SAMPLES
        .into_iter()
        .filter(|name| !name.ends_with("devcontainer.json"))
        .chain(["policy.toml"])
    {
        let piped = Findings::of(&host.outside(&format!("cat {name} | bulkhead check --json -")));
        assert_eq!(piped.verdicts(), check(&host, name).verdicts(), "{name}");
        assert_eq!(piped.0[0]["file"], "<stdin>");
    }
    Findings::of(&host.outside("bulkhead check --json <(cat dev/.devcontainer/devcontainer.json)"))
        .expect("dev container", "cap-drop=fail");
}

#[test]
fn a_folder_is_searched_and_what_is_not_ours_is_passed_over() {
    let host = Host::new();
    host.write("ci.yml", "jobs: [unclosed");
    host.write("node_modules/x/Dockerfile", "FROM scratch");
    host.outside("mkfifo pipe.yaml && ln -s . loop").clean();
    run(&host, "check .").refused("holds no container configuration");
    run(&host, "check ci.yml").refused("ci.yml:1: this is not valid YAML");
    run(&host, "check gone.yaml").refused("gone.yaml: it cannot be read");
    run(&host, "check -").refused("<stdin>: it is empty");
    host.write("notes.yaml", "```yaml\na: 1\n```");
    run(&host, "check notes.yaml").refused("remove the Markdown fence");
    host.write("notes.yaml", "a: 1");
    run(&host, "check notes.yaml").refused("it is not a Compose file");

    host.write("deep/er/DOCKERFILE.web", "FROM a\nUSER 1000");
    host.write(
        "chart/templates/pod.yaml",
        "{{- if .Values.on }}\napiVersion: v1\nkind: Pod\n{{- end }}",
    );
    let ran = run(&host, "check --json .");
    assert!(ran.code == 0 && ran.stderr.contains("skipped chart/templates/pod.yaml"), "{ran:?}");
    assert_eq!(Findings::of(&ran).0.len(), 15);

    // One broken file neither hides the others' findings nor passes.
    host.write("compose.yaml", "services:\n  a:\n image: [");
    let ran = run(&host, "check .");
    assert!(
        ran.code == 125 && ran.stderr.contains("compose.yaml:3") && ran.stdout.contains("non-root"),
        "{ran:?}"
    );
}

#[test]
fn size_depth_and_expansion_have_limits() {
    let host = Host::new();
    let aliases = |levels| {
        let level =
            |n: usize| format!("x-{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(","));
        format!("x-0: &a0 x\n{}", (1..levels).map(level).collect::<String>())
    };
    let nested = |depth| format!("x-deep: {}{}\n", "[".repeat(depth), "]".repeat(depth));
    let defaults = |depth| format!("x-text: '{}{}'\n", "${A:-".repeat(depth), "}".repeat(depth));
    let comment = |bytes| format!("#{}\n", " ".repeat(bytes));
    for (within, beyond, cause) in [
        (aliases(4), aliases(30), "more than 1,000,000 values"),
        (nested(90), nested(100_000), "more than 100 levels deep"),
        (defaults(30), defaults(40), "more than 32 deep"),
        (comment(1 << 20), comment(8 << 20), "larger than 8 MiB"),
    ] {
        host.write("compose.yaml", within + "services: {a: {image: a}}");
        check(&host, "compose.yaml").expect("a", "privileged=pass");
        host.write("compose.yaml", beyond + "services: {a: {image: a}}");
        run(&host, "check compose.yaml").refused(cause);
    }
    host.write("deep.json", "[".repeat(1 << 20));
    run(&host, "check deep.json").refused("deep.json:1");
    run(&host, "check /dev/zero").refused("larger than 8 MiB");

    host.write("big.env", comment(7 << 20));
    let users = |count| {
        (0..count).map(|n| format!("\n  s{n}: {{image: a, env_file: big.env}}")).collect::<String>()
    };
    host.write("compose.yaml", format!("services:{}", users(2)));
    check(&host, "compose.yaml").expect("s1", "secrets=pass");
    host.write("compose.yaml", format!("services:{}", users(1000)));
    run(&host, "check compose.yaml").refused("more than 32 MiB");

    host.write("compose.yaml", "services: {a: {image: a}}");
    host.write(".env", format!("V=x\n{}", "V=$V$V$V$V\n".repeat(40)));
    run(&host, "check compose.yaml").refused("more than 16 MiB");
}

#[test]
fn a_file_cannot_make_us_open_a_pipe_or_go_in_circles() {
    let host = Host::new();
    host.outside("mkfifo pipe").clean();
    host.write("compose.yaml", "services: {a: {image: a, security_opt: [seccomp=pipe]}}");
    run(&host, "check compose.yaml").refused("not a regular file");
    host.write("compose.yaml", "include: [compose.yaml, compose.yaml]");
    run(&host, "check .").refused("goes in a circle");
}

#[test]
fn no_output_has_a_secret_or_a_control_character() {
    let host = Host::new();
    let service = "\"a\\e[2J\\u202e\": {image: a, environment: {API_KEY: made-up-1}, user: $MY_TOKEN, env_file: x.env}";
    host.write("compose.yaml", format!("services:\n  {service}\n  # DB_PASSWORD=made-up-4\n"));
    host.write("x.env", "PASSWORD=made-up-3");
    for words in ["check --all", "check --json", "check --sarif", "harden", "harden --json"] {
        let ran = Ran::of(host.bulkhead(words).arg("compose.yaml").env("MY_TOKEN", "made-up-2"));
        let all = ran.stdout + &ran.stderr;
        assert!(all.contains("API_KEY") && all.contains("[2J"), "{words}: {all}");
        assert!(!all.contains("made-up") && !all.contains(['\x1b', '\u{202e}']), "{words}: {all}");
    }
}
