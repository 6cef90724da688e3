import pytest

from ray_context.spark import session


@pytest.mark.parametrize(
    ("master", "conf", "is_on"),
    [
        ("local[2,4]", {}, True),
        ("local-cluster[2,1,600]", {}, True),
        ("yarn", {}, True),
        ("k8s://https://api", {}, True),
        ("spark://master:7077", {}, False),
        ("yarn", {"spark.shuffle.service.enabled": "True"}, False),
        ("yarn", {"spark.authenticate": "false"}, False),
    ],
)
def test_where_authentication_is_turned_on(master, conf, is_on):
    added = session.authentication_conf({"spark.master": master, **conf})
    assert added.get("spark.authenticate") == ("true" if is_on else None)
