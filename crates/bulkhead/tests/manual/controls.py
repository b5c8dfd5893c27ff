"""Shows each check a page that it takes, and the same page with one mistake."""

import tempfile
from pathlib import Path

import checks
import examples
from pages import Page


def run(pages):
    return examples.run(pages[0], pages[0].path.parent, {})


SKIPPED = "<!-- not run: a control -->\n```sh\n# It's here.\nA=$(bulkhead {})\n```"
CASES = [
    (checks.links, "# A b\n[x](#{})", "a-b", "a"),
    (checks.links, "[x]({}.md)", "promises", "gone"),
    (checks.policies, "```toml\n{} = 'dev'\n```", "profile", "profil"),
    (checks.policies, "```{}\ntrue\n```", "sh", "bash"),
    (checks.policies, "<!-- {}: why -->\n```sh\ntrue\n```", "not run", "skip"),
    (checks.commands, SKIPPED, "run --memory 1G -- ls --all", "run --memry 1G -- ls --all"),
    (checks.commands, SKIPPED, "create --tier gvisor", "create --tier visor"),
    (checks.commands, "`bulkhead audit {}`", "show [--json]", "shw [--json]"),
    (checks.commands, "`bulkhead audit show [{}]`", "--json", "--yaml"),
    (checks.promises, "| It holds. | `manual/main::{}` |", "check", "gone"),
    (run, "```sh\n{}\ntrue\n```", "true", "false"),
    (run, "```console\n$ echo one two\n{} …\n```", "one", "two"),
    (run, "```python\nimport os; print(2)\n```\n<!-- output -->\n```text\n{}\n```", "2", "3"),
    (run, '```sh\necho \'{"a": 1}\'\n```\n<!-- output -->\n```json\n{"{}": 2}\n```', "a", "b"),
]


def complaints(check, text):
    path = Path(tempfile.mkdtemp(dir=Path.cwd())) / "promises.md"
    path.write_text(text + "\n")
    try:
        return list(check([Page(path)]))
    except AssertionError as error:
        return [str(error)]


for check, page, right, wrong in CASES:
    assert not (said := complaints(check, page.replace("{}", right))), said
    assert complaints(check, page.replace("{}", wrong)), (page, wrong)
assert complaints(checks.coverage, "`bulkhead run`")
