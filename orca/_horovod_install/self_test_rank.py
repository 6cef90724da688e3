"""The script of one self-test process. It takes the framework and a timeout in seconds."""

import importlib
import signal
import sys


def main(framework: str, timeout: int) -> None:
    # The alarm ends this process even if its parent was killed with SIGKILL.
    signal.alarm(timeout + 5)
    library = importlib.import_module(framework)
    hvd = importlib.import_module(f"horovod.{framework}")
    hvd.init()
    tensor = library.tensor if framework == "torch" else library.constant
    # Neither rank's own values, nor their mean, give the right answer.
    values = [[1.0, 2.0], [10.0, 20.0]][hvd.rank()]
    total = hvd.allreduce(tensor(values), op=hvd.Sum, name="self_test").numpy().tolist()
    print(f"{framework} rank {hvd.rank()} of {hvd.size()}: {total}", flush=True)
    if total != [11.0, 22.0]:
        sys.exit(f"The all-reduce gave {total}, not [11.0, 22.0].")
    hvd.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
