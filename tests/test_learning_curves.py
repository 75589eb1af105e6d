from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

import omle_jax as om
from omle_jax.learners.protocol import History


def drawn(runs, **options):
    return om.plots.returns(runs, ax=Figure().subplots(), **options)


def test_returns_of_runs_training_and_episodes_share_one_picture():
    run = History([{"episodes": 1, "return": 4.0}, {"episodes": 3, "return": 1.0}])
    trained = SimpleNamespace(returns=np.array([[0, 2, 4], [2, 4, 6], [10, 12, 14]]))
    rewards = [[1, 2], [5], [np.nan]]
    data = om.Episodes.from_sequences(
        [[0, 0, 0], [0, 0], [0, 0]], [[0, 0], [0], [0]], rewards=rewards
    )
    ax = drawn({"run": run, "$train": trained, "_agent": [data], "list": [1, 3]}, smooth=2)
    curves = [line.get_ydata().tolist() for line in ax.lines]
    assert curves == [[4, 2.5, 1], [2, 3, 5], [3, 4, 5], [1, 2]]
    assert [text.get_text() for text in ax.get_legend().get_texts()][1:3] == ["$train", "_agent"]
    (band,) = ax.collections
    assert {(1, 1), (1, 6), (3, 4), (3, 9)} <= set(map(tuple, band.get_paths()[0].vertices))


def test_the_window_follows_the_length_and_seeds_stop_with_the_shortest():
    ax = drawn([np.arange(100), np.arange(120)])
    assert ax.lines[0].get_xydata()[-1].tolist() == [100, 97] and "last 5" in ax.get_ylabel()


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ({}, "no runs"),
        (object(), "expected a run"),
        (np.zeros((2, 2, 2)), "give a sweep as a mapping"),
        (om.Episodes.from_sequences([[0, 1]]), "no rewards"),
    ],
)
def test_bad_returns_are_named(runs, message):
    with pytest.raises(ValueError, match=message):
        om.plots.returns(runs)
