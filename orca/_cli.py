"""Parses the arguments of the `orca` command, runs it, and returns its exit status."""

import argparse
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from orca._doctor.command import doctor
from orca._horovod_install.errors import InstallError


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with _exiting_cleanly_on(signal.SIGTERM, signal.SIGHUP):
            return args.run(args) or 0
    except (InstallError, OSError) as error:
        print(f"orca {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"orca {args.command}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="orca")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_doctor(commands)
    _add_install_horovod(commands)
    return parser


def _add_doctor(commands: argparse._SubParsersAction) -> None:
    summary = "check this machine and environment, and say what to do about each problem"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    parser.set_defaults(run=lambda args: doctor())


def _add_install_horovod(commands: argparse._SubParsersAction) -> None:
    summary = "build, install and test Horovod for this environment's torch and TensorFlow"
    parser = commands.add_parser("install-horovod", help=summary, description=summary)
    parser.add_argument(
        "--force", action="store_true", help="build again, whatever is cached or installed"
    )
    parser.add_argument(
        "--jobs",
        type=_positive_int,
        metavar="N",
        help="files to compile at once (default: what the cores and the free memory allow)",
    )
    parser.add_argument(
        "--cache-dir",
        type=Path,
        metavar="DIR",
        help="where wheels and logs are kept (default: $XDG_CACHE_HOME/orca/horovod)",
    )
    parser.set_defaults(
        run=lambda args: install_horovod(force=args.force, jobs=args.jobs, cache_dir=args.cache_dir)
    )


def install_horovod(*, force: bool, jobs: int | None, cache_dir: Path | None) -> None:
    # This is imported late, so that `orca doctor` can run and report its packages as missing.
    from orca._horovod_install import command

    command.install_horovod(force=force, jobs=jobs, cache_dir=cache_dir)


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


@contextmanager
def _exiting_cleanly_on(*signals: signal.Signals) -> Iterator[None]:
    """Makes these signals raise SystemExit during the block.

    By default they end the process without running `finally`, which leaves child processes running.
    """

    def raise_system_exit(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    # An ignored signal stays ignored, or `nohup` would stop working.
    unhandled = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, raise_system_exit)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
