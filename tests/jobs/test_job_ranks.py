from job_support import PROGRAMS, codes, run

from autograd_probe import load


def test_spawned_workers_keep_their_rank_after_the_group_is_gone(tmp_path):
    done = run("python", PROGRAMS / "spawns_workers.py", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    reports = [load(tmp_path / name) for name in ("out.json", "out.rank1.json")]
    assert [(report.rank, report.iterations, codes(report)) for report in reports] == [(0, 3, []), (1, 3, [])]
    assert [line[:8] for line in done.stderr.splitlines() if "stepped by" in line] == ["[rank 0]"]
