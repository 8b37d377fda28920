"""The plugin is loaded through its entry point, so these need the package installed."""

import shutil
import sys
from xml.etree import ElementTree

from job_support import PROGRAMS, run, write


def results_of(folder, *flags):
    """For each test that failed, its failure and what was shown with it."""
    shutil.copy(PROGRAMS / "users_tests.py", folder / "test_mine.py")
    done = run(sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=out.xml", *flags, folder=folder)
    cases = list(ElementTree.parse(folder / "out.xml").iter("testcase"))
    assert len(cases) == 13 and done.returncode == 1, done.stdout
    failures = {case.get("name"): end.text for case in cases for end in case if end.tag in ("failure", "error")}
    return failures, done.stdout


def test_unused_it_changes_nothing_and_imports_no_torch(tmp_path):
    write(tmp_path / "test_mine.py", "import sys\ndef test_it():\n    assert 'torch' not in sys.modules\n")
    done = run(sys.executable, "-m", "pytest", "-rA", folder=tmp_path)
    assert done.returncode == 0, done.stdout
    assert [line for line in done.stdout.splitlines() if "autograd" in line and line.startswith("plugins:")]


def test_without_a_flag_only_the_fixture_is_probed(tmp_path):
    failures, text = results_of(tmp_path)
    assert set(failures) == {"test_spoiled", "test_stale_and_wrong"}
    assert "error[" not in text and "warning[" not in text


def test_the_flag_explains_failures_and_fails_nothing(tmp_path):
    failures, text = results_of(tmp_path, "--autograd-probe")
    assert set(failures) == {"test_spoiled", "test_stale_and_wrong", "test_mistyped_mark"}
    assert failures["test_spoiled"].count("error[inplace-modified]") == 1
    assert "# saved in a fixture" in failures["test_spoiled"]
    assert "unknown code 'stael'" in failures["test_mistyped_mark"]
    assert text.count("warning[stale-gradient]") == 1  # beside the test that failed for a reason of its own


def test_strict_fails_each_test_that_has_a_warning(tmp_path):
    failures, _ = results_of(tmp_path, "--autograd-probe-strict")
    warned = {"test_stale", "test_stale_again", "test_stale_in_a_test_case"}
    assert set(failures) == warned | {"test_spoiled", "test_stale_and_wrong", "test_mistyped_mark"}
    assert all(failures[name].startswith("warning[stale-gradient]") for name in warned)
    assert "== 100" in failures["test_stale_and_wrong"]
