import dataclasses
import subprocess
import sys

import pytest
from job_support import FORMAT_1, PROBE, environment, run

from autograd_probe import load
from autograd_probe.report import Finding


def show(folder, *words, **variables):
    return run(*PROBE, "show", *words, folder=folder, **variables)


def save_ranks(folder, count, change=None):
    """Healthy ranks, whose norms differ as their data would make them. `change` alters the last but one."""
    for rank in range(count):
        report = dataclasses.replace(load(FORMAT_1), findings=[], rank=rank)
        for loss in report.losses:
            loss.norms = {name: norm + rank for name, norm in loss.norms.items()}
        if change and rank == count - 2:
            change(report)
        report.save(folder / f"out-{rank}.json")


def unwrapped(text):
    return " ".join(text.split())


def test_it_prints_and_converts_with_only_the_standard_library(tmp_path):
    bare = (sys.executable, "-S", "-m", "autograd_probe", "show", FORMAT_1)  # -S leaves out site-packages
    assert run(sys.executable, "-S", "-c", "import torch", folder=tmp_path).returncode == 1
    done = run(*bare, folder=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{load(FORMAT_1)}\n", "")
    done = run(*bare, "-o", "a.md", "-o", "b.json", folder=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert "inplace-modified" in (tmp_path / "a.md").read_text()
    (tmp_path / "relative.json").write_bytes(FORMAT_1.read_bytes().replace(b"/project/", b""))
    assert load(tmp_path / "b.json") == load(tmp_path / "relative.json")


def test_a_page_needs_no_torch(tmp_path):
    done = run(sys.executable, "-X", "importtime", *PROBE[1:], "show", FORMAT_1, "-o", "a.html", folder=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "autograd_probe.render.page" in imported and "torch" not in imported
    assert "inplace-modified" in (tmp_path / "a.html").read_text()


def test_loss_depth_colour_and_a_narrow_terminal(tmp_path):
    done = show(tmp_path, "--loss", "sparse_loss", FORMAT_1, "--depth", "2", FORCE_COLOR="1", PYTHONIOENCODING="ascii")
    assert "\x1b[" in done.stdout and "d\\xe9codeur" in done.stdout and "encoder.0" in done.stdout
    assert "critic_loss" not in done.stdout


def test_a_reader_that_has_gone_is_no_error(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PROBE, "show", FORMAT_1], env=environment(), **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(("severity", "status"), [("note", 0), ("warning", 1), ("error", 1)])
def test_strict_turns_any_ranks_finding_into_the_exit_status(tmp_path, severity, status):
    save_ranks(tmp_path, 2, lambda report: report.findings.append(Finding("dead-loss", severity, "planted")))
    done = show(tmp_path, "--strict", "out-1.json", "out-0.json")
    assert done.returncode == status and "planted" in done.stdout


def test_what_ranks_share_is_shown_once(tmp_path):
    save_ranks(tmp_path, 11)
    text = show(tmp_path, "out-*.json").stdout
    assert text.startswith("ranks 0-10 have the same findings and flow; their weights were not compared\n")
    assert text.count("stepped by") == 1
    assert "the gradient norms are those of rank 0" in text


def test_the_rank_with_a_finding_of_its_own_is_pointed_out(tmp_path):
    def change(report):
        report.findings, report.iterations = load(FORMAT_1).findings[:1], 1

    save_ranks(tmp_path, 4, change)
    text = unwrapped(show(tmp_path, "out-*.json").stdout)
    assert text.startswith("rank 2 differs from ranks 0-1, 3: has error[inplace-modified]; 1 iteration, not 3")
    assert "error[inplace-modified]: only on rank 2: " in text and text.count("stepped by") == 1


def test_the_rank_with_a_flow_of_its_own_is_pointed_out(tmp_path):
    def change(report):
        next(loss for loss in report.losses if loss.name == "critic_loss").fates[0].state = "cleared"

    save_ranks(tmp_path, 3, change)
    text = unwrapped(show(tmp_path, "out-*.json").stdout)
    assert text.startswith("rank 1 differs from ranks 0, 2: another flow from critic_loss to ")
    usual, _, odd = text.partition("The flow of rank 1:")
    assert "cleared" in odd and " cleared " not in usual

    assert show(tmp_path, "out-*.json", "-o", "all.txt", "-o", "rank{rank}.md").returncode == 0
    assert "rank 1 differs from ranks 0, 2" in (tmp_path / "all.txt").read_text()
    assert ["cleared" in (tmp_path / f"rank{rank}.md").read_text() for rank in range(3)] == [False, True, False]


def test_reports_without_ranks_go_by_their_files(tmp_path):
    load(FORMAT_1).save(tmp_path / "before.json")
    dataclasses.replace(load(FORMAT_1), findings=load(FORMAT_1).findings[1:]).save(tmp_path / "after.json")
    text = unwrapped(show(tmp_path, "before.json", "after.json").stdout)
    assert text.startswith("before.json differs from after.json: has error[inplace-modified]")
    assert text.count("warning[stale-gradient]") == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "FILE"),
        ("missing.json", "missing.json: No such file"),
        ("missing-*.json", "missing-*.json: No such file"),
        (".", ".: Is a directory"),
        ("good.json empty.json", "empty.json: the file is empty"),
        ("good.json --loss typo", "no loss is named 'typo'"),
        ("good.json --depth 0", "depth is 0"),
        ("good.json -o out.md -o out.pdf", "out.pdf: unknown file ending"),
        ("good.json -o good.json", "one of the reports being read"),
        ("good.json copy.json -o {rank}.md", "the same rank"),
    ],
)
def test_bad_input_is_refused_in_one_line(tmp_path, words, cause):
    for name, content in (("good", FORMAT_1.read_bytes()), ("copy", FORMAT_1.read_bytes()), ("empty", b"")):
        (tmp_path / f"{name}.json").write_bytes(content)
    done = show(tmp_path, *words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert len(done.stderr.splitlines()) == 1 and cause in done.stderr
    assert len(list(tmp_path.iterdir())) == 3
