"""Makes the RunnerFactory for a Keras model and a backend. This needs no context."""

from functools import partial

from learn.runner import RunnerFactory
from learn.tf2 import strategy
from learn.tf2.runner import TFRunner
from learn.tf2.spec import KerasSpec
from orca._horovod_install.installed import require_horovod
from orca._ported import left_out
from orca.learn import _arguments as arguments

_BACKENDS = ("ray", "spark", "tf2", "horovod")


def factory_of(spec: KerasSpec, backend: str) -> RunnerFactory:
    left_out.refuse_backend(backend)
    make_factory = partial(RunnerFactory, runner=TFRunner, spec=spec.serialize())
    if arguments.choice("backend", backend, _BACKENDS) in ("ray", "spark"):
        return make_factory(
            strategy=strategy.DistributedStrategy, single_process_strategy=strategy.Strategy
        )
    if backend == "tf2":
        return make_factory(
            strategy=strategy.MultiWorkerStrategy,
            single_process_strategy=strategy.Strategy,
            needs_new_process=strategy.is_cluster_broken,
        )
    require_horovod("tensorflow")
    from learn.tf2.distributed.horovod import (  # Horovod is optional
        HorovodStrategy,
        SingleProcessHorovodStrategy,
    )

    return make_factory(
        strategy=HorovodStrategy,
        single_process_strategy=SingleProcessHorovodStrategy,
        uses_horovod=True,
    )
