import subprocess
import sys
import venv
import zipfile

from orca._horovod_install import pip


def test_a_wheel_is_installed_into_an_environment_without_pip(tmp_path, monkeypatch):
    wheel = tmp_path / "example-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("example.py", "print(__file__)")
        archive.writestr(
            "example-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: example\nVersion: 1\n"
        )
        archive.writestr("example-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("example-1.dist-info/RECORD", "")
    environment = tmp_path / "my env"
    venv.create(environment, with_pip=False, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(environment / "bin" / "python"))
    monkeypatch.setitem(sys.modules, "pip", None)  # as if it were not installed

    pip.install_wheel(wheel, tmp_path / "log")

    location = subprocess.check_output([sys.executable, "-c", "import example"], text=True)
    assert location.startswith(str(environment))
