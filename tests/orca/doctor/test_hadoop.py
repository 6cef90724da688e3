import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    return tmp_path


def write(path, values):
    entries = (
        f"<property><name>{k}</name><value>{v}</value></property>" for k, v in values.items()
    )
    path.write_text(f"<configuration>{''.join(entries)}</configuration>")


def test_no_configuration_is_no_problem(doctor):
    status, out = doctor("Hadoop")
    assert (status, out.split()[0]) == (0, "absent")


def test_addresses_are_shown_and_secrets_are_not(doctor, folder):
    core = {"fs.defaultFS": "s3a://key:hunter/2@bucket", "fs.s3a.secret.key": "hunter3"}
    write(folder / "core-site.xml", core)
    managers = {f"yarn.resourcemanager.hostname.rm{n}": f"rm{n}.invalid" for n in (1, 2)}
    write(folder / "yarn-site.xml", managers)
    status, out = doctor("Hadoop")
    assert status == 0
    assert "s3a://...@bucket" in out
    assert "rm1.invalid, rm2.invalid" in out
    assert "hunter" not in out


@pytest.mark.parametrize(("name", "expected"), [("core-site.xml", 1), ("yarn-site.xml", 0)])
def test_broken_xml_is_an_error_if_every_spark_reads_it(doctor, folder, name, expected):
    (folder / name).write_text("<configuration>\n<property></configuration>")
    status, out = doctor("Hadoop")
    assert status == expected
    assert f"{name} cannot be read (mismatched tag: line 2" in out


def test_folders_that_hold_no_configuration(doctor, folder, monkeypatch):
    monkeypatch.setenv("YARN_CONF_DIR", str(folder / "gone"))
    status, out = doctor("Hadoop")
    assert status == 0
    assert f"HADOOP_CONF_DIR={folder} has no core-site.xml" in out
    assert "gone is not a folder" in out
