"""Makes the progress reports and epoch statistics that rank 0 sends."""

from learn.distributed.channel import Progress


def step(epoch, number, sent, *, epochs=3, steps=10, loss=0.5):
    rows = 100 * number
    return Progress(
        epoch=epoch, epochs=epochs, step=number, steps=steps, rows=rows, loss=loss, sent=sent
    )


def stats(epoch, **others):
    times = {"batch_count": 10, "seconds": 0.5, "rows_per_second": 2000.0}
    return {"epoch": epoch, "train_loss": 1 / epoch, "last_train_loss": 9.0} | times | others
