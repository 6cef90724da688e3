"""Ragged columns, dicts with the user's own keys, and BatchNorm, through the public estimator."""

import importlib

import numpy as np
import pytest
import tensorflow as tf

from orca.data import XShards
from orca.data.tf.data import Dataset
from orca.learn.tf2 import Estimator
from tests.learn.tf2.libraries import creator, only_on, quick_on
from tests.learn.tf2.models import (
    BASKETS,
    ITEMS,
    LABELS,
    SPENT,
    assert_close,
    only_norm,
    ranker,
    regression,
    shopper,
    trained_scores,
)

X, Y = regression(9)

pytestmark = [pytest.mark.usefixtures("spark"), pytest.mark.slow]


@pytest.fixture
def keras(request):
    return importlib.import_module(request.param)


def estimator(make, keras, **arguments):
    return Estimator.from_keras(
        model_creator=creator(make, keras), workers_per_node=2, seed=0, **arguments
    )


@quick_on("tf_keras")
def test_baskets_of_words_go_to_a_ragged_input(spark, keras):
    rows = list(zip(BASKETS, SPENT[:, 0].tolist(), strict=True))
    df = spark.createDataFrame(rows, "basket array<string>, spent double")
    trainee = estimator(shopper, keras)
    model, baskets = trainee.get_model(), tf.ragged.constant(BASKETS)
    columns = {"feature_cols": ["basket"], "label_cols": ["spent"], "verbose": 0}
    trainee.fit(df, batch_size=3, shuffle=False, **columns)
    for part in (slice(3), slice(3, None)):
        model.train_step((baskets[part], tf.constant(SPENT[part])))
    expected = model(baskets).numpy()[:, 0]
    loss = trainee.evaluate(df, batch_size=2, **columns)["validation_loss"]
    assert loss == pytest.approx(np.mean((expected - SPENT[:, 0]) ** 2), rel=1e-5)
    predicted = trainee.predict(df.coalesce(1), batch_size=3).collect()
    assert_close([np.ravel([row.prediction for row in predicted])], [expected])


@quick_on("tf_keras")
def test_a_model_s_own_steps_get_the_whole_dict_of_a_dataset(keras):
    data = Dataset.from_tensor_slices(XShards.partition({"item": ITEMS, "label": LABELS}, 2))
    trainee, scores = estimator(ranker, keras), trained_scores()
    trainee.fit(data, batch_size=3, shuffle=False, verbose=0)
    error = trainee.evaluate(data, batch_size=4, verbose=0)["validation_error"]
    assert error == pytest.approx(np.mean((scores[ITEMS] - LABELS) ** 2), rel=1e-5)
    predicted = trainee.predict(data)["prediction"].collect()
    assert_close([np.concatenate(predicted).ravel()], [scores[ITEMS]])


@only_on("keras")
@pytest.mark.parametrize(("options", "rows"), [({}, X), ({"sync_batch_norm": False}, X[::2])])
def test_the_saved_batch_norm_is_plain_and_has_the_statistics(keras, tmp_path, options, rows):
    trainee = estimator(only_norm, keras, **options)
    trainee.fit((X, X), batch_size=len(X), shuffle=False, verbose=0)
    trainee.save(str(tmp_path / "model.keras"))
    for model in (trainee.get_model(), keras.models.load_model(tmp_path / "model.keras")):
        [layer] = model.layers
        assert (type(layer), layer.synchronized) == (keras.layers.BatchNormalization, False)
        assert_close(layer.get_weights()[2:], [rows.mean(0), rows.var(0)])
