import io
import logging
import os
import sys

import pytest
import torch
from job_support import STALE, codes, run, write

from autograd_probe import load, output, probe


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("RANK", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


def trainer(clears=True):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(steps=3):
        for _ in range(steps):
            if clears:
                optimizer.zero_grad()
            loss = model(torch.ones(2, 3)).square().mean()
            loss.backward()
            optimizer.step()

    return train


def logged(train, **options):
    log = io.StringIO()
    with probe(log=log, **options):
        train()
    return log.getvalue()


def test_a_warning_is_logged_and_saved_while_the_block_is_open(tmp_path):
    log = io.StringIO()
    with probe(log=log, save=tmp_path / "out.json"):
        trainer(clears=False)()
        assert "warning[stale-gradient]" in log.getvalue() and "stepped by" not in log.getvalue()
        assert codes(load(tmp_path / "out.json")) == ["stale-gradient"]
    assert log.getvalue().count("warning[") == log.getvalue().count("stepped by") == 1


def test_a_probe_inside_a_loop_says_each_thing_once():
    log, train = io.StringIO(), trainer(clears=False)
    for steps in (2, 3, 4):
        with probe(log=log):
            train(steps)
    assert log.getvalue().count("warning[") == log.getvalue().count("stepped by") == 1


def test_a_long_lived_log_still_gets_new_warnings():
    log = io.StringIO()
    busy = output.Output(log, [])
    assert all(busy.is_new(number) for number in range(2 * output.MOST_REMEMBERED))
    with probe(log=log):
        trainer(clears=False)()
    assert "warning[stale-gradient]" in log.getvalue()


def test_a_logger_gets_one_plain_record_for_each_thing(caplog, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with caplog.at_level(logging.INFO), probe(log=logging.LoggerAdapter(logging.getLogger("job"), {})):
        trainer(clears=False)()
    warning, table = caplog.records
    assert (warning.levelname, table.levelname) == ("WARNING", "INFO")
    assert warning.getMessage().startswith("warning[stale-gradient]") and "stepped by" in table.getMessage()
    assert "\x1b" not in caplog.text


def test_a_warning_reaches_a_logger_that_nobody_configured(tmp_path):
    source = f"""\
        import logging
        from autograd_probe import probe
        with probe(log=logging.getLogger("job")):
            exec({STALE!r})
        """
    done = run(sys.executable, write(tmp_path / "train.py", source), folder=tmp_path)
    assert done.stderr.startswith("warning[stale-gradient]") and "stepped by" not in done.stderr


def test_every_line_of_a_rank_is_tagged_and_healthy_ranks_are_silent(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    assert "stepped by" in logged(trainer())
    monkeypatch.setenv("RANK", "2")
    assert logged(trainer()) == ""
    text = logged(trainer(clears=False))
    assert "stepped by" in text and "\x1b" not in text and "\r" not in text
    assert all(line.startswith("[rank 2]") for line in text.splitlines())


def test_ranks_never_share_a_file(tmp_path, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        logged(trainer(), save=[tmp_path / name for name in ("a.json", "b-{rank}.json", "c-{pid}.json")])
    pid = os.getpid()
    expected = {"a": 0, "a.rank1": 1, "b-0": 0, "b-1": 1, f"c-{pid}": 0, f"c-{pid}.rank1": 1}
    assert {path.stem: load(path).rank for path in tmp_path.iterdir()} == expected


def test_a_relative_path_stays_where_it_first_led(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    p, train = probe(save="out.json", log=None), trainer()
    for _ in range(2):
        with p:
            os.chdir(tmp_path / "elsewhere")
            train()
    assert load(tmp_path / "out.json").iterations == 6
    assert not list((tmp_path / "elsewhere").iterdir())


def test_a_failed_save_is_told_even_without_a_log_and_ends_nothing(tmp_path, capsys):
    folder = tmp_path / "gone"
    folder.mkdir()
    with probe(save=folder / "out.json", log=None):
        folder.rmdir()
        trainer(clears=False)()
    assert capsys.readouterr().err.count("out.json: its folder does not exist") == 1


def test_a_closed_or_narrow_stream_ends_nothing():
    closed, narrow = io.StringIO(), io.TextIOWrapper(io.BytesIO(), "ascii")
    closed.close()
    with probe(log=closed) as p, probe(log=narrow):
        modèle = torch.nn.Linear(2, 1)
        modèle(torch.ones(2)).sum().backward()
    assert p.report.findings == []
    assert b"mod\\xe8le" in narrow.buffer.getvalue()


@pytest.mark.parametrize("steps", [2, range(3, 5)])
def test_with_steps_the_report_is_out_long_before_the_job_ends(tmp_path, steps):
    log, train, plain_call = io.StringIO(), trainer(), torch.nn.Module.__call__
    with probe(steps=steps, log=log, save=tmp_path / "out.json"):
        train(8)
        assert log.getvalue().count("stepped by") == 1 and load(tmp_path / "out.json").iterations == 2
        assert torch.nn.Module.__call__ is plain_call
        hidden = torch.ones(2, requires_grad=True).exp()
        with pytest.raises(RuntimeError) as raised:
            hidden.add_(1).sum().backward()
        assert "error[inplace-modified]" in raised.value.__notes__[0]
    assert "inplace-modified" not in log.getvalue()
    assert codes(load(tmp_path / "out.json")) == ["inplace-modified"]
