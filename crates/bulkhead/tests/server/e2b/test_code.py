import base64
import io
import threading
import zipfile

import e2b
import httpx
import pytest
from e2b_code_interpreter.charts import ChartType
from world import eventually


def test_state_streams_and_errors(box):
    box.run_code("x = 20")
    out, err, results = [], [], []
    done = box.run_code(
        "import sys; print('é' * 100_000); print('no', file=sys.stderr); x + 22",
        on_stdout=out.append,
        on_stderr=err.append,
        on_result=results.append,
    )
    assert (done.text, done.execution_count, done.error) == ("42", 2, None)
    assert ("".join(done.logs.stderr), "".join(done.logs.stdout)) == ("no\n", "é" * 100_000 + "\n")
    assert ([it.line for it in out], results) == (done.logs.stdout, done.results)
    assert err[0].error and err[0].timestamp > 1e18
    assert box.run_code("'text'").text == "text"

    errors = []
    failed = box.run_code("print('before')\n1 / 0", on_error=errors.append)
    assert (failed.error.name, failed.error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in failed.error.traceback and errors == [failed.error]
    assert "".join(failed.logs.stdout) == "before\n"
    # A slow machine may part them now and then.
    eventually(lambda: box.run_code("print(1); print('\\u2028')").logs.stdout == ["1\n\u2028\n"])
    assert box.run_code("def (").error.name == "SyntaxError"
    assert box.run_code("raise SystemExit(3)").error.name == "SystemExit"
    assert box.run_code("import asyncio; await asyncio.sleep(0); x").text == "20"


def test_output_comes_while_the_code_runs(box):
    code = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.02)\n1"
    url = box.upload_url("go")
    form = {"file": ("go", b"")}
    done = box.run_code(code, on_stdout=lambda _: httpx.post(url, files=form).raise_for_status())
    assert done.text == "1"


def test_a_timeout_interrupts_and_keeps_the_variables(box):
    box.run_code("x = 1")
    with pytest.raises(e2b.TimeoutException):
        box.run_code("import time; time.sleep(300)", timeout=1)
    assert box.run_code("x").text == "1"


def test_an_interpreter_that_dies_is_started_again(box):
    assert box.run_code("import os; os.kill(os.getpid(), 9)").error is not None
    assert box.run_code("1 + 1").text == "2"


def test_languages_and_variables_of_one_call(Sandbox):
    box = Sandbox.create(envs={"A": "all"})
    for language, code in {
        "python": "import os; print(os.environ['A'], os.environ.get('B', ''))",
        "js": "console.log(process.env.A, process.env.B ?? '')",
        "bash": 'echo "$A" "$(printenv B)"',
    }.items():
        for envs, expected in (({"A": "one", "B": "it's $x"}, "one it's $x\n"), (None, "all \n")):
            assert "".join(box.run_code(code, language=language, envs=envs).logs.stdout) == expected
    assert box.run_code("const n = 6; n * 7", language="javascript").text == "42"
    assert box.run_code("null.x", language="javascript").error.name == "TypeError"
    assert box.run_code("(exit 3)", language="bash").error.value == "3"
    with pytest.raises(e2b.SandboxException, match="python, javascript and bash"):
        box.run_code("1", language="r")


def test_contexts(box):
    box.run_code("x = 'default'")
    own = box.create_code_context(cwd="/tmp")
    assert (own.language, own.cwd) == ("python", "/tmp")
    assert box.run_code("x", context=own).error.name == "NameError"
    assert box.run_code("import os; x = 1; os.getcwd()", context=own).text == "/tmp"
    assert sorted(it.cwd for it in box.list_code_contexts()) == ["/home/user", "/tmp"]
    assert box.commands.list() == []
    box.restart_code_context(own)
    assert box.run_code("x", context=own).error.name == "NameError"
    box.remove_code_context(own)
    for call in (box.remove_code_context, box.restart_code_context):
        with pytest.raises(e2b.NotFoundException):
            call(own)
    with pytest.raises(e2b.NotFoundException):
        box.run_code("x", context=own)
    assert box.run_code("x").text == "default"


def test_code_shares_files_with_commands_and_has_shell_escapes(box):
    box.files.write("sub/file", "shared")
    code = "name = 'file'\n%matplotlib inline\n%cd sub\nif name:\n    !cat {name}\n'''\n!kept'''"
    done = box.run_code(code)
    assert (done.error, done.logs.stdout, done.text) == (None, ["shared"], r"\n!kept")
    assert "%timeit" in box.run_code("%timeit 1").error.value


def test_killing_the_sandbox_ends_running_code(Sandbox, box):
    def kill():
        eventually(lambda: box.files.exists("began"))
        box.kill()

    killer = threading.Thread(target=kill)
    killer.start()
    with pytest.raises(e2b.TimeoutException):
        box.run_code("import time; open('began', 'w'); time.sleep(300)")
    killer.join()


def test_rich_results(box):
    assert box.run_code("{'a': [1, float('nan')], 2: None}").results[0].json == {
        "a": [1, None],
        "2": None,
    }
    assert box.run_code("[object]").results[0].formats() == ["text"]
    code = """
class Rich:
    def _repr_html_(self): return '<b>'
    def _repr_markdown_(self): return '*'
    def _repr_latex_(self): return '$x$'
    def _repr_svg_(self): return '<svg/>'
    def _repr_jpeg_(self): return b'jpeg'
    def _repr_pdf_(self): return b'pdf'
    def _repr_javascript_(self): return 'f()'
    def _repr_mimebundle_(self, **_): return {'application/own+json': {'k': 1}}
display(Rich()); 5
"""
    shown, main = box.run_code(code).results
    assert (shown.is_main_result, main.is_main_result, main.text) == (False, True, "5")
    assert (shown.html, shown.markdown, shown.latex, shown.svg) == ("<b>", "*", "$x$", "<svg/>")
    assert [base64.b64decode(it) for it in (shown.jpeg, shown.pdf)] == [b"jpeg", b"pdf"]
    assert (shown.javascript, shown.extra) == ("f()", {"application/own+json": {"k": 1}})


@pytest.mark.once
@pytest.mark.root
def test_frames_and_figures(box):
    code = """
import pandas, matplotlib.pyplot as plt
frame = pandas.DataFrame({'n': [1, 2], 'day': pandas.to_datetime(['2020-01-01', '2020-01-02'])})
plt.bar(['a', 'b'], frame.n); plt.title('Bars'); plt.show()
frame
"""
    done = box.run_code(code)
    assert done.error is None
    figure, frame = done.results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert (figure.chart.type, figure.chart.title) == (ChartType.BAR, "Bars")
    assert [(it.label, it.value) for it in figure.chart.elements] == [("a", 1), ("b", 2)]
    assert frame.data == {"n": [1, 2], "day": ["2020-01-01T00:00:00", "2020-01-02T00:00:00"]}
    assert "<table" in frame.html


@pytest.mark.once
@pytest.mark.root
def test_ipythons_display(box):
    code = "from IPython.display import HTML, display\ndisplay(HTML('<i>'))"
    assert [it.html for it in box.run_code(code).results] == ["<i>"]


@pytest.mark.once
def test_a_package_can_be_installed_and_imported(box):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("mine.py", "answer = 42")
        archive.writestr(
            "mine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mine\nVersion: 1"
        )
        archive.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("mine-1.dist-info/RECORD", "")
    box.files.write("mine-1-py3-none-any.whl", wheel.getvalue())
    assert box.run_code("import mine").error.name == "ModuleNotFoundError"
    box.commands.run("pip install --no-index ./*.whl", timeout=0)
    assert box.run_code("import mine; mine.answer").text == "42"
    assert "Name: mine" in "".join(box.run_code("%pip show mine").logs.stdout)
