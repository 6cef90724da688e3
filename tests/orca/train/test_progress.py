from learn.distributed.channel import Progress
from orca.train._progress import LoopDisplay


def test_a_loop_that_reports_at_every_step_logs_once_an_epoch(capsys):
    with LoopDisplay(bar=True) as display:
        for epoch in (1, 2):
            for step in (1, 2, 3):
                display.on_progress(Progress(epoch=epoch, step=step, steps=3, sent=step))
                display.on_metrics({"loss": epoch + step / 10, "note": "x"})
    lines = ["epoch 1: 1.0 steps/s, loss=1.3", "epoch 2: 1.0 steps/s, loss=2.3"]
    assert capsys.readouterr().err.splitlines() == lines
