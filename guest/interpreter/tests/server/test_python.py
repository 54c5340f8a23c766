import pytest


def test_variables_last_and_the_last_expression_is_the_result(python):
    assert python("x = 20").results == []
    run = python("x += 1\nx * 2")
    assert run.results == [{"type": "result", "is_main_result": True, "text": "42"}]
    assert run.of("number_of_executions")[0]["execution_count"] == 2
    assert python("_ + 1").text == "43"
    assert python("x;").results == python("").results == []
    assert python("'it\\'s'").text == "it's"


def test_output_comes_from_python_c_and_subprocesses_in_order(python):
    run = python("""
import os, subprocess, sys
print("a")
os.write(1, b"b\\xff\\n")
subprocess.run("echo c; echo warning >&2", shell=True)
display(1)
print("d\\u2028é", end="")
""")
    assert (run.stdout, run.stderr) == ("a\nb\ufffd\nc\nd\u2028é", "warning\n")
    assert [event["type"] for event in run.events[-3:-1]] == ["result", "stdout"]
    assert run.of("stdout")[0]["timestamp"] > 1e18


def test_much_output_arrives_whole(python):
    assert python("print('é' * 3_000_000)").stdout == "é" * 3_000_000 + "\n"
    run = python("'x' * (33 << 20)")
    assert run.results == [] and "over 32 MiB" in run.stderr


def test_output_between_cells_blocks_nobody(python, server):
    python("""
import os, subprocess
os.mkfifo("go"); os.mkfifo("printed")
job = subprocess.Popen("cat go; head -c 5000000 /dev/zero; echo >printed", shell=True)
""")
    (server.home / "go").write_text("")
    assert (server.home / "printed").read_text() == "\n"
    assert python("job.wait()").text == "0"


@pytest.mark.parametrize(
    ("code", "name", "value"),
    [
        ("def f():\n    return 1 / 0\nf()", "ZeroDivisionError", "division by zero"),
        ("def f(:", "SyntaxError", "invalid syntax"),
        ("%nonsense", "UsageError", "%nonsense"),
        ("exit(3)", "SystemExit", "3"),
        ("input()", "EOFError", "EOF"),
        ("raise ExceptionGroup('many', [ValueError()])", "ExceptionGroup", "many"),
        ("import sys; sys.stdout.close(); print(1)", "ValueError", "closed file"),
    ],
)
def test_an_error_is_reported_and_costs_nothing(python, code, name, value):
    python("kept = 1")
    run = python.attempt(code)
    assert len(run.of("error")) == 1
    assert run.error["name"] == name and value in run.error["value"]
    assert name in run.error["traceback"] and "\x1b" not in run.error["traceback"]
    assert python("print(kept)").stdout == "1\n"


def test_a_traceback_shows_the_cells_lines_and_none_of_ours(python):
    traceback = python.attempt("def f():\n    return 1 / 0\nf()").error["traceback"]
    assert "return 1 / 0" in traceback and "postern_interpreter" not in traceback


def test_await_and_asyncio_run(python):
    assert python("import asyncio\nawait asyncio.sleep(0, 5)").text == "5"
    assert python("asyncio.run(asyncio.sleep(0, 6))").text == "6"
    assert python("await asyncio.sleep(0, 7)").text == "7"


def test_shell_escapes_and_magics(python):
    run = python("word = 'hi'\n!echo {word} $word; echo no >&2; exit 3\n_exit_code")
    assert (run.stdout, run.stderr, run.text) == ("hi hi\n", "no\n", "3")
    assert python("lines = !printf 'a\\nb'\nlist(lines)").results[0]["json"] == ["a", "b"]
    assert python("%%bash\necho $((6 * 7))").stdout == "42\n"
    assert "Wall time" in python("%matplotlib inline\n%time 1").stdout
    assert python("%cd -q /usr\n%pwd").text == "/usr"
    assert "Return the number" in python("len?").results[0]["text"]


def test_a_process_pool_runs_a_cells_function(python):
    code = """
import multiprocessing, pickle, numpy
def square(x): return x * x
pickle.dumps(numpy.random.seed)
with multiprocessing.Pool(2) as pool: squares = pool.map(square, range(4))
squares"""
    assert python(code).text == "[0, 1, 4, 9]"


def test_rich_results(python):
    def shown(code):
        return python(f"from IPython.display import *\n{code}").results[0]

    table = shown("""
import pandas as pd
pd.DataFrame({"n": [1, None], 2: pd.to_datetime(["2030-01-02", None])})""")
    assert table["data"] == {"n": [1, None], "2": ["2030-01-02T00:00:00", None]}
    assert "<table" in table["html"] and "NaT" in table["text"]
    assert "data" not in shown("pd.DataFrame({'n': range(100_001)})")
    assert shown("{'a': [1, float('nan')]}")["json"] == {"a": [1, None]}
    assert "json" not in shown("[object()]")
    assert "json" not in shown("loop = []; loop.append(loop); loop")
    assert shown("JSON({'a': 1})")["json"] == {"a": 1}
    assert shown("Markdown('# a')")["markdown"] == "# a"
    assert shown("Latex('$a$')")["latex"] == "$a$"
    assert shown("SVG('<svg/>')")["svg"] == "<svg/>"
    assert shown("Javascript('1')")["javascript"] == "1"
    assert shown("display({'a/b': 'c'}, raw=True)")["extra"] == {"a/b": "c"}
    assert shown("import PIL.Image as I; I.new('RGB', (2, 2))")["png"].startswith("iVBOR")
    assert shown("I.new('RGB', (2, 2)).show()")["png"].startswith("iVBOR")


@pytest.mark.parametrize(
    "waiting", ["while True: pass", "time.sleep(600)", "!sleep 600", "await asyncio.sleep(600)"]
)
def test_hanging_up_interrupts_the_cell(python, waiting):
    python("import asyncio, time")
    python.interrupt(f"step = 1\nprint('running')\n{waiting}\nstep = 2")
    assert python("await asyncio.sleep(0)\nstep, len(asyncio.all_tasks())").text == "(1, 1)"


def test_copies_draw_their_own_numbers_unless_seeded(python, server):
    draw = "import random, numpy\nrandom.random(), numpy.random.rand()"
    first, second = (eval(context(draw).text) for context in (python, server.context()))
    assert first[0] != second[0] and first[1] != second[1]

    states = "[hash(random.getstate()), hash(numpy.random.get_state()[1].tobytes())]"
    before = python(states).results[0]["json"]
    assert python(states).results[0]["json"] == before
    server.set_variables(POSTERN_SANDBOX="fork")
    assert not set(python(states).results[0]["json"]) & set(before)

    seeded = python(f"random.seed(0); numpy.random.seed(0)\n{states}").text
    server.set_variables(POSTERN_SANDBOX="another")
    assert python(states).text == seeded


def test_a_new_kernel_sees_packages_that_were_installed_since(python, server):
    python("import matplotlib_inline; assert not hasattr(matplotlib_inline, 'newer')")
    original = python("matplotlib_inline.__path__[0]").text
    package = server.home / "packages/matplotlib_inline"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(f"__path__ = [{original!r}]\nnewer = True")
    assert server.context()("import matplotlib_inline as m; m.newer").text == "True"
    assert python("1 + 1").text == "2"
