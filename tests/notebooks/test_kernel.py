"""The bar, prints, tables and the stop button, in one real kernel that lacks ipywidgets."""

import re

import pytest
from jupyter_client.manager import start_new_kernel

from tests.notebooks.kernel import Kernel

pytestmark = pytest.mark.notebook

# Ray itself asks for the package when it is imported.
WITHOUT_WIDGETS = "import sys; sys.modules['ipywidgets'] = None; import ray"

SETUP = """
import logging, time, warnings
import torch
from torch import nn
from orca import OrcaContext, init_orca_context, stop_orca_context, train
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback

init_orca_context(cluster_mode="local", cores=2, include_webui=True)
spark = OrcaContext.get_spark_session()
COLUMNS = {"feature_cols": [["x"]], "label_cols": ["y"], "batch_size": 100}
rows = spark.range(0, 2000, 1, 2).selectExpr("id / 2000 x", "id / 1000 y")

def slow_rows(tasks):
    pause = "java_method('java.lang.Thread', 'sleep', if(id % 100 = 0, 400L, 0L))"
    paused = spark.range(0, 100 * tasks, 1, tasks).where(f"{pause} is not null")
    return paused.selectExpr("id / 2000 x", "id / 1000 y")

def make(**others):
    return Estimator.from_torch(model=lambda config: nn.Linear(1, 1), optimizer=torch.optim.SGD,
        config={"lr": 0.01}, loss=nn.MSELoss(), workers_per_node=2, seed=0, **others)

class Slow(Callback):
    def after_train_iter(self, runner):
        time.sleep(0.05)

class Talk(Callback):
    def __init__(self, word):
        self.word = word

    def after_run(self, runner):
        print(self.word)
        warnings.warn(f"beware of {self.word}")

estimator = make()
"""


@pytest.fixture(scope="module")
def kernel(kernel_env, tmp_path_factory):
    manager, client = start_new_kernel(env=kernel_env, cwd=str(tmp_path_factory.mktemp("cwd")))
    try:
        kernel = Kernel(manager, client)
        kernel.run(WITHOUT_WIDGETS)
        assert kernel.run(SETUP).streams == {"stdout": "", "stderr": ""}
        for thing in ("OrcaContext", "estimator"):
            assert "<table" in kernel.run(thing).result["text/html"]
        assert not kernel.value("ray.is_initialized()")
        yield kernel
        kernel.run("stop_orca_context()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def numbers(pattern, frames):
    return [float(n.replace(",", "")) for frame in frames for n in re.findall(pattern, frame)]


def test_one_bar_goes_from_conversion_to_the_last_epoch(kernel):
    cell = kernel.run("make().fit(slow_rows(20), 3, callbacks=[Slow()], **COLUMNS);")
    assert (cell.bars, cell.streams) == (1, {"stdout": "", "stderr": ""})
    stages = [*dict.fromkeys(frame.split(":")[0] for frame in cell.frames)]
    epochs = ["epoch 1/3", "epoch 2/3", "epoch 3/3"]
    assert stages == ["starting", "converting the training data", *epochs]
    # The 20 partitions are merged into four tasks for each core.
    stored = numbers(r"([\d,]+) rows, .* \d+/8 tasks, \d\d:\d\d left", cell.frames)
    assert stored == sorted(stored)
    assert 0 < stored[0] < stored[-1] <= 2000
    # A step of 100 rows takes 0.05 s and a little more. One worker's rows would give half.
    speeds = numbers(r"epoch ./3: ([\d,]+) rows/s, \d\d:\d\d left, step \d+/20, loss=", cell.frames)
    assert 1000 < max(speeds) < 2100
    assert re.fullmatch(r"epoch 3/3: \S+ rows/s, loss=\S+, took .+", cell.frames[-1])


def test_a_quiet_estimator_shows_nothing(kernel):
    cell = kernel.run("make(log_level=logging.WARNING).fit(rows, **COLUMNS);")
    assert (cell.frames, cell.streams) == ([], {"stdout": "", "stderr": ""})


def test_prints_come_once_with_their_rank_to_the_cell_that_runs(kernel):
    for word in ("first", "second"):  # the same workers serve both cells
        cell = kernel.run(f"estimator.fit(rows, callbacks=[Talk({word!r})], **COLUMNS);")
        lines = sorted(cell.streams["stdout"].splitlines())
        assert lines == [f"[rank 0] {word}", f"[rank 1] {word}"]
        assert cell.streams["stderr"] == f"<worker>:0: UserWarning: beware of {word}\n"


def test_the_context_links_to_its_pages_and_keeps_the_token(kernel):
    kernel.run("estimator.evaluate(rows, **COLUMNS);")
    forms = kernel.run("OrcaContext.get_ray_context()").result
    assert "nodes: 1; cores: 2; running: 2 workers" in forms["text/plain"]
    links = re.findall(r'href="(.+?)"', forms["text/html"])
    dashboard = kernel.value("OrcaContext.get_ray_context().address_info['webui_url']")
    assert links == [kernel.value("spark.sparkContext.uiWebUrl"), f"http://{dashboard}"]
    kernel.run("from ray._raylet import AuthenticationTokenLoader as Loader")
    [header] = kernel.value("Loader.instance().get_token_for_http_header()").values()
    assert header.split()[-1] not in str(forms)


def test_the_stop_button_ends_a_fit_and_keeps_its_weights(kernel):
    kernel.run("stopped, twin = make(), make()")
    fit = "stopped.fit(rows, 1000, callbacks=[Slow()], **COLUMNS)"
    cell = kernel.run(fit, stop_at=lambda bar: bar.startswith("epoch 2/"))
    assert cell.error["ename"] == "KeyboardInterrupt"
    assert cell.stopped_after < 10
    assert ", interrupted after " in cell.frames[-1]
    assert cell.error["traceback"] == ["KeyboardInterrupt: fit was stopped."]
    assert cell.streams == {"stdout": "", "stderr": ""}  # no worker had to be ended

    epochs = kernel.value("len(stopped.history)")
    assert 1 <= epochs < 10
    loss = kernel.value("stopped.evaluate(rows, **COLUMNS)['val_loss']")
    steps = int(re.search(r"(\d+) steps", kernel.value("repr(stopped)"))[1])
    assert steps >= 20 * epochs
    kernel.run("stopped.fit(rows, 2, **COLUMNS);")
    assert kernel.value("stopped.history.index.tolist()") == list(range(1, epochs + 3))
    assert kernel.value("stopped.history.restarts.tolist()") == [0] * (epochs + 2)
    assert kernel.value("stopped.predict(rows, feature_cols=[['x']]).count()") == 2000
    kernel.run(f"twin.fit(rows, max_steps={steps}, **COLUMNS);")
    assert kernel.value("twin.evaluate(rows, **COLUMNS)['val_loss']") == loss


def test_the_stop_button_ends_a_conversion_and_its_job(kernel):
    fit = "estimator.fit(slow_rows(600), **COLUMNS)"
    cell = kernel.run(fit, stop_at=lambda bar: " rows, " in bar)
    assert cell.error["ename"] == "KeyboardInterrupt"
    assert cell.stopped_after < 10
    assert cell.frames[-1].startswith("fit: interrupted after ")
    assert kernel.value("estimator.evaluate(rows, **COLUMNS)['num_samples']") == 2000
    assert kernel.value("list(spark.sparkContext.statusTracker().getActiveJobsIds())") == []


def test_a_loop_of_ones_own_has_the_bar_too(kernel):
    loop = "lambda: train.report({'<b>': 0.5})"
    cell = kernel.run(f"train.run({loop}, datasets={{'train': rows}}, workers_per_node=2);")
    assert cell.bars == 1
    assert cell.frames[-1].startswith("run: <b>=0.5, took ")
    assert "&lt;b&gt;=0.5" in cell.html


def test_an_error_shows_the_cell_and_the_line_that_raised_it(kernel):
    kernel.run("class Bad(Callback):\n    def after_train_iter(self, runner):\n        {}['age']")
    cell = kernel.run("estimator.fit(rows, callbacks=[Bad()], **COLUMNS)", fails=True)
    text = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(cell.error["traceback"]))
    assert re.search(r"Cell In\[\d+\], line 3, in after_train_iter\n    {}\['age'\]", text)
    assert "File " not in text
    assert len([line for line in text.splitlines() if line.strip("- ")]) <= 12
    assert cell.streams == {"stdout": "", "stderr": ""}
