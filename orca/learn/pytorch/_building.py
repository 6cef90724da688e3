"""From what the user gave to what any process builds a torch model by. It needs no context."""

from functools import partial
from typing import Any

from torch import nn

from learn.pytorch import compiled, state, strategies
from learn.pytorch.runner import TorchRunner
from learn.pytorch.seeding import seeded
from learn.pytorch.spec import TorchSpec
from learn.runner import Blueprint
from learn.seat import Seat
from learn.shipping import Parcel
from learn.snapshot import Snapshot
from orca._horovod_install.installed import require_horovod
from orca._ported import left_out
from orca.learn import _arguments as arguments
from orca.learn.pytorch import _calls

_BACKENDS = ("spark", "ray", "torch_distributed", "horovod")


def blueprint_of(spec: TorchSpec, backend: str, hook: Any) -> Blueprint:
    left_out.refuse_backend(backend)
    made = partial(Blueprint, runner=TorchRunner, spec=Parcel.of(spec), hook=_calls.hook(hook))
    if arguments.choice("backend", backend, _BACKENDS) != "horovod":
        return made(strategy=strategies.Distributed, lone_strategy=strategies.Strategy)
    require_horovod("torch")
    from learn.pytorch.horovod import Horovod, LoneHorovod  # only now, since Horovod is optional

    return made(strategy=Horovod, lone_strategy=LoneHorovod, uses_horovod=True)


def module_of(blueprint: Blueprint, snapshot: Snapshot) -> nn.Module:
    with seeded(snapshot.seed), blueprint.lone_strategy(Seat()).creating():
        models = blueprint.spec.open().build_models()
    state.restore(snapshot, {}, models=models)
    return compiled.uncompile(models[0]).eval()
