"""Secrets in a config are masked wherever the config is shown or sent."""

import argparse
from collections import UserList, namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from orca.learn._reporting.mlflow import RunWriter
from orca.learn._reporting.redaction import redacted

SECRET = "hunter2"


@dataclass(slots=True)
class Database:
    host: str
    password: str


class Client:
    """Its text shows the secret without its name."""

    def __init__(self, key):
        self.options = {"api_key": key}

    def __repr__(self):
        return f"Client({self.options['api_key']!r})"


class SlottedClient:
    __slots__ = ("token",)

    def __init__(self, token):
        self.token = token

    def __repr__(self):
        return f"<client {self.token}>"


HIDING_PLACES = [
    {"db": {"login": {"Password": SECRET}}},
    {"sources": [{"name": "a", "accessToken": SECRET}]},
    {"credentials": {"user": "me", "value": SECRET}},
    {"auth": ("me", SECRET)},
    {"tokens": [SECRET]},
    {"secret": SECRET.encode()},
    {"fs.azure.account.key.mine.dfs.core.windows.net": SECRET},
    {"openai_key": f"sk-0123456789{SECRET}"},
    {"headers": [("Authorization", f"Basic {SECRET}")]},
    {"header": f"Authorization: Basic {SECRET}"},
    {"sent": f"Bearer {SECRET}"},
    {"env": [{"name": "HF_TOKEN", "value": SECRET}]},
    {"argv": ["run", "--password", SECRET, "--fast"]},
    {"command": f"run --api-key {SECRET} --fast"},
    {"db": Database("h", f"a 'b\", {SECRET}")},
    {"db": [namedtuple("Login", "user pwd")("me", SECRET)]},
    {"args": argparse.Namespace(inner={"secrets": [["x"], SECRET]})},
    {"client": Client(f"a\\{SECRET}")},
    {"client": SlottedClient(SECRET)},
    {"clients": UserList([Client(SECRET)])},
    {"load": partial(print, token=SECRET)},
    {"url": f"postgresql://me:{SECRET}@host/db"},
    {"url": [f"s3a://me:a/b@c{SECRET}@bucket/path"]},
    {"url": f"https://{SECRET}@host/repo"},
    {"url": f"jdbc:sqlserver://host:1433;user=me;password={SECRET};encrypt=true"},
    {"url": f"jdbc:oracle:thin:me/{SECRET}@host:1521/db"},
    {"url": f"https://host/blob?sv=1&sig={SECRET}"},
    {"weights": {f"https://me:{SECRET}@host": 1.0}},
    {"json": f'{{"db": {{"password": "a b {SECRET}"}}}}'},
    {"auth_header": f"Basic {SECRET}"},
    {"db": f"user:{SECRET}@tcp(h:3306)/d"},
    {"db": f"user:a@{SECRET}@/d"},
    {"dbpass": SECRET},
    {"pw": SECRET},
    {"url": f"user=a;password=my {SECRET}"},
    {"pem": f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----"},
]


@pytest.mark.parametrize("config", HIDING_PLACES)
def test_a_secret_is_masked_wherever_it_is(config):
    before = repr(config)
    assert SECRET in before
    shown = repr(redacted(config))
    assert (SECRET in shown, "***" in shown) == (False, True)
    assert repr(config) == before


def test_settings_that_only_resemble_secrets_are_kept():
    config = {
        "lr": 0.1,
        "max_tokens": 512,
        "tokenizer": "bert-base-uncased",
        "use_auth_token": True,
        "password": None,
        "label_key": "y",
        "author": "me",
        "bypass": "cache",
        "lowpass": "butter",
        "layers": [64, (3, 3), {"activation": "relu"}],
        "data": "hdfs://host:8020/rows/day=3?max_tokens=5",
    }
    assert redacted(config) == config


def test_only_the_secret_part_of_a_value_is_masked():
    config = {"db": Database("h", SECRET), "url": f"pg://me:{SECRET}@h/db", "password": 1234}
    config |= {"path": Path("/a"), "f": len, "means": np.arange(2)}
    assert redacted(config) == {
        "db": "Database(host='h', password=***)",
        "url": "pg://***@h/db",
        "password": "***",
        "path": "/a",
        "f": "len",
        "means": "[0 1]",
    }


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("user=a;password=my pass;x=1", "user=a;password=***;x=1"),
        ("host=h password=my pass port=1", "host=h password=*** port=1"),
        ("run --password=mine --fast", "run --password=*** --fast"),
        ("user:mine@tcp(h:3306)/d", "***@tcp(h:3306)/d"),
    ],
)
def test_the_text_around_a_secret_is_kept(text, shown):
    assert redacted({"db": text}) == {"db": shown}


def test_a_config_that_contains_itself_is_masked():
    config = {"client": Client(SECRET)}
    config["again"] = config["client"].options["config"] = config
    assert SECRET not in repr(redacted(config))


@pytest.mark.slow
def test_no_secret_reaches_the_files_of_an_mlflow_store(tmp_path):
    import mlflow

    store = mlflow.MlflowClient(f"sqlite:///{tmp_path}/runs.db")
    run_id = store.create_run(store.create_experiment("own", str(tmp_path))).info.run_id
    config = {"lr": 0.1, **dict(enumerate(HIDING_PLACES))}
    RunWriter(store, run_id, resume=False).log_params({"config": config})
    params = store.get_run(run_id).data.params
    assert (params["config.lr"], params["config.0.db.login.Password"]) == ("0.1", "***")
    assert SECRET.encode() not in (tmp_path / "runs.db").read_bytes()
