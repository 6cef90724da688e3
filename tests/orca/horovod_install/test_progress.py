import io

from orca._horovod_install.progress import BuildProgress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_plain_lines_follow_split_and_unordered_output():
    stream = io.StringIO()
    progress = BuildProgress(stream, seconds_between_lines=0)
    for output in ["  [  7%] Building\n  [ 4", "2%] Building\n", "  [ 41%] Building\n"]:
        progress.feed(output)
    assert [line.split()[1] for line in stream.getvalue().splitlines()] == ["7%", "42%", "42%"]


def test_plain_lines_are_occasional():
    stream = io.StringIO()
    BuildProgress(stream).feed("[  7%] Building\n")
    assert stream.getvalue() == ""


def test_a_terminal_gets_a_bar():
    stream = Terminal()
    progress = BuildProgress(stream)
    progress.feed("[ 42%] Building\n")
    progress.close()
    assert "\rCompiling  42%|" in stream.getvalue()
