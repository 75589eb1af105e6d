"""Decoded states as a table, as plots, and as the files of `omle fit`."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from logs import read

import omle_jax as om
from omle_jax.formats.atomic import write_csv

START, MOVE = np.array([0.6, 0.4]), np.array([[0.8, 0.2], [0.3, 0.7]])
SHOW = np.array([[0.9, 0.1, 0], [0.2, 0.8, 0]])
MODEL = om.POMDP(START, [MOVE], SHOW, state_labels=["well", "$ill$"], observation_labels=[0, 1, 2])
LOG = pd.DataFrame(
    {
        "site": list("bbabab"),
        "day": pd.to_datetime(["2024-05-01"] * 6),
        "t": [30, 10, 20, 40, 10, 20],
        "y": [1, 0, 1, 0, 1, 1],
    }
)
DATA = read(LOG, episode=["site", "day"], step="t", observation="y")


def enumerated(shown):
    """Each step's state probabilities, and the likeliest path, from all paths."""
    paths = np.array(list(itertools.product(range(2), repeat=len(shown))))
    weights = START[paths[:, 0]] * MOVE[paths[:, :-1], paths[:, 1:]].prod(1)
    weights *= SHOW[paths, shown].prod(1)
    return np.tensordot(weights, np.eye(2)[paths], 1) / weights.sum(), paths[weights.argmax()]


def test_decoded_rows_join_back_to_the_log():
    decoded = om.decode(MODEL, DATA[1] + DATA[0])
    assert list(decoded) == ["site", "day", "episode", "step", "state", "p_well", "p_$ill$"]
    joined = LOG.merge(decoded, left_on=["site", "day", "t"], right_on=["site", "day", "step"])
    assert len(joined) == len(decoded) == len(LOG)
    for _, rows in joined.sort_values("t").groupby("site"):
        expected = enumerated(rows.y.to_numpy())[0]
        np.testing.assert_allclose(rows[["p_well", "p_$ill$"]], expected, atol=1e-5)
        assert list(rows.state) == [MODEL.state_labels[n] for n in expected.argmax(1)]


def test_the_likeliest_path_is_not_each_likeliest_state():
    rows = np.array(list(itertools.product(range(2), repeat=4)))
    data = om.Episodes.from_sequences(rows, observation_labels=[0, 1, 2])
    paths = np.concatenate([enumerated(row)[1] for row in rows])
    found = om.decode(MODEL, data, path=True)
    assert list(found.state) == [MODEL.state_labels[n] for n in paths]
    assert list(found.state) != list(om.decode(MODEL, data).state)


def test_a_log_with_actions_has_no_row_before_the_first():
    data = read(LOG.assign(a=0), episode="site", step="t", action="a", observation="y")
    decoded = om.decode(MODEL, data)
    assert list(decoded.step) == [10, 20, 10, 20, 30, 40]
    np.testing.assert_allclose(decoded.p_well[2:], om.smooth_beliefs(MODEL, data)[1, 1:, 0])


def test_an_episode_that_is_ruled_out_is_blank():
    data = read(LOG.assign(y=[1, 0, 2, 0, 1, 1]), episode="site", step="t", observation="y")
    with pytest.warns(UserWarning, match="rules out 1 of the episodes, the first of which is 'a'"):
        decoded = om.decode(MODEL, data)
    assert list(decoded.state.isna()) == list(decoded.p_well.isna()) == [True] * 2 + [False] * 4


def test_the_plots_show_the_decoded_states_and_their_shares():
    short, long = enumerated([1, 1])[0], enumerated([0, 1, 1, 0])[0]
    ax = om.plots.states(MODEL, DATA, sort=False)
    image, box = np.asarray(ax.images[0].get_array()), ax.get_legend()
    colours = np.array([patch.get_facecolor() for patch in box.get_patches()])
    np.testing.assert_allclose(image[1], colours[long.argmax(1)])
    np.testing.assert_allclose(image[0], [*colours[short.argmax(1)], [0] * 4, [0] * 4])
    assert [text.get_text() for text in box.get_texts()] == ["well", "$ill$"]
    assert [text.get_text() for text in ax.get_xticklabels()] == ["10", "20", "30", "40"]
    plt.close("all")


def test_csv_text_is_no_formula(tmp_path):
    frame = pd.DataFrame({"=a": ["=1+1", "-x", "@b", "+c", -2, None], "n": -1})
    write_csv(frame, tmp_path / "out.csv")
    lines = ["'=a,n", "'=1+1,-1", "'-x,-1", "'@b,-1", "'+c,-1", "-2,-1", ",-1"]
    assert (tmp_path / "out.csv").read_text().splitlines() == lines
