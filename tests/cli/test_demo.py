"""`bayesview demo`."""

import re

from typer.testing import CliRunner

from bayesview.cli import app


def test_demo_ranks_observers_by_log_loss(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["demo"], catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    rows = re.findall(r"^ *([A-Z].*?) +120 .*%\) +([\d.]+)", result.stdout, re.MULTILINE)
    log_losses = {label: float(log_loss) for label, log_loss in rows}
    assert (
        log_losses["Known shape (ideal)"]
        < log_losses["Bayes (ideal)"]
        == log_losses["Strongly 2D (ideal)"]
        < log_losses["Error bars"]
        < log_losses["MAP"]
    )
    assert (tmp_path / "bayesview-demo.png").stat().st_size > 10_000
