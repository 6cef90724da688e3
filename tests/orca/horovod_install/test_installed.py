import pytest

from orca._horovod_install.errors import InstallError
from orca._horovod_install.installed import horovod_problem, require_horovod

BOTH = {"torch": "2.16.0", "horovod": "0.28.1"}


@pytest.mark.parametrize(
    ("versions", "built_for", "cause"),
    [
        ({"horovod": "0.28.1"}, {"pytorch": "2.16.0"}, "torch is not installed"),
        ({"torch": "2.16.0"}, None, "Horovod is not installed"),
        (BOTH, None, "without its compiled libraries"),
        (BOTH, {"tensorflow": "2.22.0"}, "built without torch"),
        (BOTH, {"pytorch": "2.15.0"}, "built for torch 2.15.0, and 2.16.0 is installed"),
    ],
)
def test_the_error_names_the_cause_and_the_command(only_installed, versions, built_for, cause):
    only_installed(built_for, **versions)
    with pytest.raises(InstallError, match=f"{cause}.*`orca install-horovod`"):
        require_horovod("torch")


def test_a_build_of_the_users_own_is_accepted(only_installed):
    only_installed({"pytorch": "2.16.0+cu130"}, **BOTH)
    assert horovod_problem("torch") is None
