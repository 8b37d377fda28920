"""The runner is held against `python` itself. It waits for the program to import torch, so most of these are quick."""

import json
import shlex
import signal
import sys
import zipapp

import pytest
from job_support import PROBE, STALE, codes, finish, run, start, write

from autograd_probe import load

INTROSPECTS = """\
import __main__, atexit, pickle, sys

class Mine:
    pass

assert vars(__main__) is globals()
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine()))), __name__))
print(sys.argv, sys.path, sorted(globals()), __file__, __package__, __spec__ and __spec__.name)
print(type(__loader__), type(__builtins__), __doc__, "torch" in sys.modules)
"""
NO_TORCH = "autograd-probe: nothing was recorded: the program ended without importing torch\n"


def assert_like_python(folder, *words, runner=PROBE, flags=()):
    plain = run(sys.executable, *flags, *words, folder=folder)
    probed = run(runner[0], *flags, *runner[1:], "run", *words, folder=folder)
    assert (probed.returncode, probed.stdout) == (plain.returncode, plain.stdout)
    assert probed.stderr == plain.stderr + NO_TORCH
    return plain


@pytest.fixture
def project(tmp_path):
    for name in ("src/train.py", "tools/__main__.py", "tools/inner/train.py"):
        write(tmp_path / name, INTROSPECTS)
    write(tmp_path / "tools/__init__.py", "import sys; print('package', sys.argv)")
    (tmp_path / "link.py").symlink_to("src/train.py")
    zipapp.create_archive(tmp_path / "tools", tmp_path / "tools.zip")
    return tmp_path


@pytest.mark.parametrize(
    "target",
    [
        "src/train.py",
        "./src/../src/train.py",
        "link.py",
        "-- link.py",
        "tools",
        "tools.zip",
        "-m tools",
        "-mtools.inner.train",
    ],
)
def test_the_program_sees_what_python_shows_it(project, target):
    plain = assert_like_python(project, *target.split(), "--deep", "-o", "--", "-m", "two words", "--help")
    assert plain.returncode == 0


@pytest.mark.parametrize("target", ["src/train.py", "-m tools"])
def test_so_it_does_under_the_console_script(project, target):
    assert assert_like_python(project, *target.split(), runner=["autograd-probe"]).returncode == 0


def test_so_it_does_with_a_safe_path(project):
    assert assert_like_python(project, "src/train.py", flags=["-P"]).returncode == 0


def test_a_package_may_extend_its_own_path(project):
    write(project / "tools/__init__.py", "__path__.append('src')")
    assert assert_like_python(project, "-m", "tools.train").returncode == 0


@pytest.mark.parametrize("target", ["train.py", "-m train"])
@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys.exit(7)",
        "import sys; sys.exit('a message')",
        "def f():\n    raise ValueError('inner') from KeyError('cause')\nf()",
        "def broken(:",
        "raise KeyboardInterrupt",
        "import sys, traceback\nsys.excepthook = lambda *e: print(traceback.format_tb(e[2]))\n1 / 0",
        "import atexit, sys, traceback\natexit.register(lambda: traceback.print_tb(sys.last_traceback))\n1 / 0",
        "import sys\nsys.excepthook = lambda *e: {}['in the hook']\n1 / 0",
        "open('torch.py', 'w').write('1 / 0')\nimport torch",
        "import threading as t\nt.Thread(target=lambda: (t.main_thread().join(), print('late'))).start()",
        "# coding: latin-1\nprint(ascii('é'))",
    ],
)
def test_it_ends_as_under_python(tmp_path, source, target):
    (tmp_path / "train.py").write_bytes(source.encode("latin-1"))
    assert_like_python(tmp_path, *target.split())


def test_spawned_and_forked_children_work_and_save_nothing(tmp_path):
    source = """\
        import multiprocessing, os, sys

        def double(x):
            return 2 * x

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [1, 2]), flush=True)
            if not os.fork():
                sys.exit()
            os.wait()
        """
    write(tmp_path / "train.py", source)
    done = run(*PROBE, "run", "-o", "out-{pid}.json", "train.py", folder=tmp_path)
    assert (done.returncode, done.stdout) == (0, "[2, 4]\n")
    notice, closing = done.stderr.splitlines()
    (saved,) = tmp_path.glob("out-*.json")
    assert "nothing was recorded" in notice and closing.endswith(saved.name)


def test_every_option_and_the_closing_command(tmp_path):
    before = """\
        import importlib.util, os, sys
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
        """
    source = write(tmp_path / "train.py", before).read_text() + STALE
    (tmp_path / "train.py").write_text(source)
    flags = "-o out.html -o 'my run.json' --measure --deep --steps 2 --strict --log-file probe.log"
    flags += " --expect loss=model.weight --ignore stale-gradient"
    done = run("autograd-probe", "run", *shlex.split(flags), "train.py", folder=tmp_path)

    report = load(tmp_path / "my run.json")
    assert codes(report) == ["unexpected-flow"] and report.findings[0].parameters == ["model.bias"]
    assert report.iterations == 2 and report.losses[0].norms and report.modules[0].saved_tensors
    assert "unexpected-flow" in (tmp_path / "out.html").read_text()
    assert (tmp_path / "probe.log").read_text().count("warning[unexpected-flow]") == 1
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        "autograd-probe: --strict fails the run on 1 warning: unexpected-flow",
        "autograd-probe: to open the report: autograd-probe show 'my run.json'",
    ]
    shown = run("sh", "-c", done.stderr.rpartition("report: ")[2], folder=tmp_path)
    assert "warning[unexpected-flow]" in shown.stdout


def test_a_crash_is_explained_once_and_saved(tmp_path):
    source = """\
        import torch

        def step():
            hidden = torch.ones(3, requires_grad=True).exp()
            hidden += 1
            hidden.sum().backward()

        step()
        """
    write(tmp_path / "pkg/train.py", source)
    done = run("autograd-probe", "run", "-o", "out.json", "-m", "pkg.train", folder=tmp_path)
    assert done.returncode == 1
    assert done.stderr.count("error[inplace-modified]") == 1
    frames = [line for line in done.stderr.splitlines() if line.startswith('  File "')]
    assert frames and not [line for line in frames if "/autograd_probe/" in line or "bin/autograd-probe" in line]
    assert done.stderr.endswith("autograd-probe show out.json\n")
    finding = load(tmp_path / "out.json").findings[0]
    assert {site.role: site.line for site in finding.sites} == {"saved": 4, "write": 5, "raised": 6}


WAITS = "import signal\nprint('trained', flush=True)\nsignal.pause()\n"


def test_an_interrupted_run_saves_its_report(tmp_path):
    # A shell starts background jobs, which may be running these tests, with SIGINT ignored.
    listens = "import signal, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    waits = "print('trained', flush=True)\nwhile True:\n    time.sleep(0.01)\n"
    write(tmp_path / "train.py", listens + STALE + waits)
    process = start(*PROBE, "run", "-q", "-o", "out.json", "train.py", folder=tmp_path)
    assert process.stdout.readline() == "trained\n"
    process.send_signal(signal.SIGINT)
    done = finish(process)
    assert done.returncode == -signal.SIGINT
    assert done.stderr.startswith("Traceback") and done.stderr.endswith("KeyboardInterrupt\n")
    assert load(tmp_path / "out.json").iterations == 3


def test_a_killed_run_keeps_its_warning(tmp_path):
    write(tmp_path / "train.py", STALE + WAITS)
    process = start(*PROBE, "run", "-o", "out.json", "train.py", folder=tmp_path, RANK="3")
    assert process.stdout.readline() == "trained\n"
    process.kill()
    done = finish(process)
    assert done.returncode == -signal.SIGKILL
    assert "[rank 3] warning[stale-gradient]" in done.stderr
    assert codes(load(tmp_path / "out.rank3.json")) == ["stale-gradient"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.rank3.json", "train.py"]


def test_a_thread_that_outlives_the_script_is_recorded(tmp_path):
    source = f"""\
        import threading, torch

        def train():
            threading.main_thread().join()
            exec({STALE!r}, {{}})

        threading.Thread(target=train).start()
        """
    write(tmp_path / "train.py", source)
    done = run(*PROBE, "run", "-o", "out.json", "train.py", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert codes(load(tmp_path / "out.json")) == ["stale-gradient"]


def test_a_launcher_that_trains_nothing_itself_is_told_of_the_switch(tmp_path):
    write(tmp_path / "launch.py", "import torch.multiprocessing")
    done = run(*PROBE, "run", "-o", "out.html", "launch.py", folder=tmp_path)
    hint, closing = done.stderr.splitlines()
    assert done.returncode == 0 and "nothing was recorded" in hint and "AUTOGRAD_PROBE=1" in hint
    assert closing.endswith(f"-m webbrowser {(tmp_path / 'out.html').as_uri()}")


def test_an_earlier_report_does_not_survive_a_run_that_fails_early(tmp_path):
    write(tmp_path / "train.py", "import no_such_package")
    write(tmp_path / "out.json", "from yesterday")
    done = run(*PROBE, "run", "-o", "out.json", "train.py", folder=tmp_path)
    assert done.returncode == 1
    assert json.loads((tmp_path / "out.json").read_text())["findings"] == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "required"),
        ("train.py", "invalid choice"),
        ("run", "name a script"),
        ("run -m", "-m needs"),
        ("run -o out.json missing.py", "cannot run missing.py: No such file"),
        ("run python train.py", "without the interpreter"),
        ("run pkg", "holds no __main__.py"),
        ("run -m missing", "no module named 'missing'"),
        ("run -m pkg.missing", "no module named 'pkg.missing'"),
        ("run -m train.py", "leave out -m"),
        ("run --depp train.py", "--depp"),
        ("run --step 3 train.py", "--step"),
        ("run --steps -1 train.py", "--steps"),
        ("run --steps 5:2 train.py", "rising range"),
        ("run --expect loss train.py", "adv_loss=generator"),
        ("run --ignore stale train.py", "unknown code 'stale'"),
        ("run -o train.py", "name a script"),
        ("run -o out.pdf train.py", "out.pdf: unknown file ending"),
        ("run -o nowhere/out.json train.py", "nowhere/out.json: its folder does not exist"),
        ("run --log-file nowhere/log train.py", "cannot write nowhere/log"),
    ],
)
def test_a_mistake_is_refused_in_one_line_before_anything_runs(tmp_path, words, cause):
    for name in ("train.py", "pkg/__init__.py"):
        write(tmp_path / name, "print('ran')")
    done = run(*PROBE, *words.split(), folder=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert len(done.stderr.splitlines()) == 1 and cause in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pkg", "train.py"]


TWO_TERMS = """\
import torch

model = torch.nn.ModuleDict({"body": torch.nn.Linear(3, 3), "head": torch.nn.Linear(3, 1)})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(12):
    loss = fit = model.head(model.body(torch.ones(3))).square().mean()
    if step > 4:
        late = model.body(torch.ones(3)).square().mean()
        loss = fit + late
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def test_loss_and_depth_shape_the_log_and_the_files_as_show_does(tmp_path):
    write(tmp_path / "train.py", TWO_TERMS)
    view = ("--loss", "late", "--depth", "3")
    done = run(*PROBE, "run", *view, "-o", "out.json", "-o", "out.txt", "train.py", folder=tmp_path)
    assert (tmp_path / "out.txt").read_text() == run(*PROBE, "show", *view, "out.json", folder=tmp_path).stdout
    assert "fit" in [loss.name for loss in load(tmp_path / "out.json").losses]
    assert ["model.head.bias", "-", "optimizer"] in map(str.split, done.stderr.splitlines())
    assert done.returncode == 0 and "not saved" not in done.stderr


@pytest.mark.parametrize("view", [("--depth", "2"), ("--loss", "late")])
def test_the_log_has_the_trends_of_the_rows_that_were_asked_for(tmp_path, view):
    write(tmp_path / "train.py", TWO_TERMS.replace("range(12)", "range(30)"))
    log = run(*PROBE, "run", *view, "-o", "out.txt", "train.py", folder=tmp_path).stderr
    trends = [line for line in (tmp_path / "out.txt").read_text().splitlines() if "█" in line]
    assert len(trends) > 1 and trends == [line for line in log.splitlines() if "█" in line]


def test_a_loss_that_never_comes_costs_no_report_and_a_bad_depth_no_run(tmp_path):
    write(tmp_path / "train.py", TWO_TERMS)
    done = run(*PROBE, "run", "-q", "--loss", "lost", "-o", "out.txt", "train.py", folder=tmp_path)
    assert done.stderr.startswith("autograd-probe: --loss had no effect: no loss is named 'lost'; the losses are: ")
    assert done.returncode == 0 and "late" in (tmp_path / "out.txt").read_text()
    refused = run(*PROBE, "run", "--depth", "0", "train.py", folder=tmp_path)
    assert refused.returncode == 2 and "depth is 0" in refused.stderr
