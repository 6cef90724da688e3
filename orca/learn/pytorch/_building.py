"""Makes the RunnerFactory for a torch model and a backend. This needs no context."""

from functools import partial
from typing import Any

from torch import nn

from learn.distributed.worker_info import WorkerInfo
from learn.pytorch import strategy
from learn.pytorch.adapters import compiled
from learn.pytorch.runner import TorchRunner
from learn.pytorch.saving import state_dicts
from learn.pytorch.seeding import seeded
from learn.pytorch.spec import TorchSpec
from learn.runner import RunnerFactory
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from orca._horovod_install.installed import require_horovod
from orca._ported import left_out
from orca.learn import _arguments as arguments
from orca.learn.pytorch import _calls

_BACKENDS = ("spark", "ray", "torch_distributed", "horovod")


def factory_of(spec: TorchSpec, backend: str, hook: Any) -> RunnerFactory:
    left_out.refuse_backend(backend)
    make_factory = partial(
        RunnerFactory,
        runner=TorchRunner,
        spec=Serialized.of(spec),
        hook=_calls.serialize_hook(hook),
    )
    if arguments.choice("backend", backend, _BACKENDS) != "horovod":
        return make_factory(
            strategy=strategy.DistributedStrategy, single_process_strategy=strategy.Strategy
        )
    require_horovod("torch")
    from learn.pytorch.distributed.horovod import (  # Horovod is optional
        HorovodStrategy,
        SingleProcessHorovodStrategy,
    )

    return make_factory(
        strategy=HorovodStrategy,
        single_process_strategy=SingleProcessHorovodStrategy,
        uses_horovod=True,
    )


def module_of(factory: RunnerFactory, snapshot: Snapshot) -> nn.Module:
    """Returns the first model, in eval mode and not compiled, with the snapshot's weights."""
    with seeded(snapshot.seed), factory.single_process_strategy(WorkerInfo()).creating():
        models = factory.spec.open().build_models()
    state_dicts.restore(snapshot, {}, models=models)
    return compiled.uncompile(models[0]).eval()
