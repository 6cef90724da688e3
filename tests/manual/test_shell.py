"""The shell blocks, and the commands that the text names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click import NoSuchOption

from tests.manual.commands import check, commands, why_not_run
from tests.manual.pages import PAGES, ROOT, all_blocks, name, prose

pytestmark = pytest.mark.manual

BLOCKS = all_blocks("sh")


@pytest.mark.filterwarnings("ignore:Using extra keyword arguments")  # from loading `ray`'s commands
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_what_a_block_calls_exists(block):
    subprocess.run(["bash", "-n", "-c", block.code], check=True, timeout=30)
    for words in commands(block.code):
        check(words)


@pytest.mark.parametrize("block", [b for b in BLOCKS if not why_not_run(b)], ids=str)
def test_the_block_runs(block, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-euo", "pipefail", "-c", block.code]
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=280)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_commands_in_the_text_exist(page):
    starts = "make|orca|pip install|python"
    for code in re.findall(rf"`((?:{starts}) [^`]+)`", prose(page)):
        for words in commands(code):
            check(words)


@pytest.mark.parametrize(
    "code",
    [
        "make tests",
        "pip install '.[pytorch]'",
        "orca install-horovod --job-count 2",
        "python examples/absent.py",
        "A=1 python examples/digits.py \\\n  --nodes 2",
        "spark-submit --executors 2 job.py",
        "ray start --cpus=2",
        "unheard-of",
    ],
)
def test_a_wrong_command_is_found(code):
    [words] = commands(code)
    with pytest.raises((AssertionError, SystemExit, FileNotFoundError, NoSuchOption)):
        check(words)
