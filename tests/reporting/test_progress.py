from raytrain_app.reporting.events import Evaluated, Notice, StepDone
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.reporting.units import Unit


def shown(capsys):
    with ProgressView() as view:
        view.show(Notice("[bold]text[/] :smile:"))
        for step in range(1, 5):
            view.show(StepDone(4, {"step": step, "loss": 1 / step, "tokens": 3000, "seconds": 2.0}))
    captured = capsys.readouterr()
    assert captured.out == ""
    return captured.err


def test_plain_lines_when_not_on_a_terminal(capsys):
    assert shown(capsys).splitlines() == [
        "[bold]text[/] :smile:",
        "step 1/4  loss 1.0000  1,500 tokens/s  0:00:06 left",
        "step 4/4  loss 0.2500  1,500 tokens/s  0:00:00 left",
    ]


def test_scores_are_shown_in_their_units(capsys):
    ProgressView().show(Evaluated(3, {"eval_loss": 0.25, "eval_accuracy": 0.5}, {"eval_accuracy": Unit("%", 100)}))
    assert capsys.readouterr().err == "step 3: eval_loss 0.25  eval_accuracy 50.0%\n"


def test_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    text = shown(capsys)
    assert "━━━" in text and "loss 0.2500  1,500 tokens/s  0:00:00 left" in text
