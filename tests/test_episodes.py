import jax
import numpy as np
import pandas as pd
import pytest

import omle_jax as om

make = om.Episodes.from_sequences
SEEN, TAKEN, PAID = [[2], [0, -1, 1], [1, 2]], [[], [1, 0], [1]], [[], [0.5, np.nan], [-1]]


def assert_same(found, expected):
    assert found.spaces == expected.spaces
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.fixture
def data():
    return make(SEEN, TAKEN, rewards=PAID, terminated=[0, 0, 1], ids=["a", 7, "longer é"])


def test_ragged_episodes_are_padded(data):
    assert data.observations.tolist() == [[2, -1, -1], [0, -1, 1], [1, 2, -1]]
    assert data.actions.tolist() == [[-1, -1], [1, 0], [1, -1]]
    np.testing.assert_array_equal(data.rewards, [[0, 0], [0.5, np.nan], [-1, 0]])
    assert data.steps.tolist() == [0, 2, 1] and data.terminated.tolist() == [False, False, True]
    assert data.ids == ["a", 7, "longer é"]
    assert (data.spaces.symbol_shape, data.spaces.rewards) == ((3, 2, 2), (-1, 0.5))


@pytest.mark.parametrize("junk", [-1, 99, np.nan])
def test_padding_may_hold_anything_when_lengths_are_given(junk):
    def padded(rows, width):
        return np.array([row + [junk] * (width - len(row)) for row in rows])

    found = make(padded(SEEN, 5), padded(TAKEN, 4), rewards=padded(PAID, 4), lengths=[1, 3, 2])
    assert_same(found, make(SEEN, TAKEN, rewards=PAID))


def test_trailing_minus_ones_are_padding():
    found = make([[0, 1], [1, 0, -1]], [[0], [1, -1]], rewards=[[1], [2, 0]])
    assert_same(found, make([[0, 1], [1, 0]], [[0], [1]], rewards=[[1], [2]]))


def test_pandas_and_jax_containers():
    columns = (pd.Series(rows, index=["x", "y", "z"]) for rows in (SEEN, TAKEN, PAID))
    found = make(next(columns), next(columns), rewards=next(columns))
    assert_same(found, make(SEEN, TAKEN, rewards=PAID))
    expected = make([[0, 1]], rewards=[[1]])
    for table in (pd.DataFrame({"a": [0], "b": [1]}), jax.device_put(np.array([[0, 1]]))):
        assert_same(make(table, rewards=[[1]]), expected)


def test_an_hmm_has_one_action():
    data = make([[0, 1, 1], [1]])
    assert data.spaces.actions == range(1) and data.actions.tolist() == [[0, 0], [-1, -1]]
    assert data.ids == [0, 1] and not data.spaces.ends


def test_labels_may_name_what_never_occurs():
    data = make([[0, 0]], [[0]], observation_labels=5, action_labels=["go", "stay"])
    assert (data.spaces.observations, data.spaces.actions) == (range(5), ("go", "stay"))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"observations": []}, "there are no episodes"),
        ({"observations": 3}, "must be a list of sequences"),
        ({"observations": [0, 1, 2]}, "for a single episode pass"),
        ({"observations": [[0], [], [1]]}, "episode 1 has no observation"),
        ({"observations": [["a"]]}, "must hold numbers; read_episodes takes labels"),
        ({"observation_labels": 2}, "episode 0, step 0: observation 2 is out of range"),
        ({"observations": [[2], [0, -2, 1], [1, 2]]}, "episode 1, step 1: observation -2 is out"),
        ({"observations": [[2], [0, 0, 1], [1, 2**40]]}, "episode 2, step 1: .* out of range"),
        ({"observations": [[2], [0, 0, np.nan], [1, 2]]}, "episode 1, step 2: observation nan"),
        ({"actions": [[], [1, 0.5], [1]]}, "episode 1, step 1: action 0.5 is not a whole number"),
        ({"actions": [[], [-1, 0], [1]]}, "episode 1, step 0: action -1 is out of range"),
        ({"actions": [[], [1, 0]]}, "observations has 3 episodes, but actions has 2"),
        ({"actions": [[], [1, 0, 1], [1]]}, "episode 1 has 3 observations, so it needs 2 actions"),
        ({"lengths": [1, 4, 2]}, "episode 1: lengths gives more"),
        ({"lengths": [1, 3]}, "lengths must be 3 whole numbers"),
        ({"rewards": [[], [1], [1]]}, "episode 1 .* needs 2 rewards"),
        ({"rewards": [[], [1, np.inf], [1]]}, "episode 1, step 1: the reward is infinite"),
        ({"rewards": PAID, "reward_values": [0.5]}, "episode 2, step 0: reward -1.0 is not among"),
        ({"reward_values": [1]}, "reward_values needs rewards"),
        ({"terminated": [0, np.nan, 1]}, "episode 1: terminated must be True or False"),
        ({"terminated": ["False"] * 3}, "episode 0: terminated must be True or False"),
        ({"terminated": True}, "one entry for each of the 3 episodes"),
        (
            {"terminated": [[], [False, False], [True]]},
            "terminated takes one flag for each episode",
        ),
        ({"ids": "abc"}, "ids must have one entry for each"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        make(**{"observations": SEEN, "actions": TAKEN} | change)


def test_slicing(data):
    assert len(data) == 3 and len(data[:0]) == 0
    assert data[-1].ids == ["longer é"] and data[-1].observations.tolist() == [[1, 2, -1]]
    assert data[[2, 0]].steps.tolist() == [1, 0] and data[data.steps > 1].ids == [7]
    assert data[1:].spaces == data.spaces
    with pytest.raises(IndexError):
        data[3]
    with pytest.raises(ValueError, match="picks episodes, not steps"):
        data[0, 1]


def test_joining_the_pieces_gives_the_whole(data):
    assert_same(data[:1] + data[1:], data)
    assert_same(om.Episodes.join(one for one in data), data)


def test_joining_matches_labels_by_value():
    first = make([[0, 1]], [[0]], rewards=[[0.3]], observation_labels=["a", "b"], ids=["x"])
    second = make(
        [[1, -1, 0]], [[1, 0]], rewards=[[0.1 + 0.2, 2]], observation_labels=["c", "a"], ids=[1000]
    )
    both = first + second
    seen = (*both.spaces.observations, None)
    assert [[seen[o] for o in row] for row in both.observations] == [
        ["a", "b", None],
        ["a", None, "c"],
    ]
    assert both.actions.tolist() == [[0, -1], [1, 0]]
    assert both.spaces.rewards == (0.3, 2) and both.ids == ["x", 1000]


def test_masks_follow_their_actions_through_slices_and_joins():
    def masked(labels, masks):
        plain = make([[0, 0]], [[0]], action_labels=labels)
        parts = plain.observations, plain.actions, plain.steps, plain.endings, plain.spaces
        return om.Episodes(*parts, masks=np.array([[masks]]))

    unmasked = make([[0, 0, 0]], [[0, 1]], action_labels=["a", "b"])
    joined = masked(["a", "b"], [True, False]) + masked(["b", "a"], [True, False]) + unmasked
    assert joined[1:].masks.tolist() == [[[False, True], [True, True]], [[True, True]] * 2]
    assert joined[0].trimmed().masks.tolist() == [[[True, False]]]


def test_an_episode_may_end_at_its_first_observation():
    assert make([[0], [0, 1]], terminated=[True, False]).terminated.tolist() == [True, False]


def test_what_cannot_be_joined(data):
    for parts, message in [
        ([], "no episodes to join"),
        ([data, [[0, 1]]], "only Episodes can be joined, not a list"),
        ([data, make(SEEN, TAKEN)], "rewards are symbols"),
        ([make([[2]]), make([[0]], observation_labels=["a"])], "3 plain indices"),
    ]:
        with pytest.raises(ValueError, match=message):
            om.Episodes.join(parts)


def test_episodes_pass_through_jit_with_their_ids(data):
    again = jax.jit(lambda episodes: episodes)(data)
    assert_same(again, data)
    assert again.ids == data.ids


@pytest.fixture(scope="module")
def lopsided():
    rng = np.random.default_rng(0)
    counts = [*rng.integers(0, 4, 700), 2000, *rng.integers(0, 4, 300)]
    seen = [rng.integers(-1, 3, count + 1) for count in counts]
    taken, paid = ([rng.integers(0, 2, count) for count in counts] for _ in range(2))
    return make(seen, taken, rewards=paid), {
        "observations": seen,
        "actions": taken,
        "rewards": paid,
    }


def test_lopsided_episodes_are_padded_only_on_demand(lopsided):
    data, given = lopsided
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(data)) < 100_000
    traced = jax.jit(lambda d: {name: getattr(d, name) for name in given})(data)
    for (name, rows), fill in zip(given.items(), (-1, -1, 0), strict=True):
        width = max(map(len, rows))
        expected = [np.pad(row, (0, width - len(row)), constant_values=fill) for row in rows]
        np.testing.assert_array_equal(getattr(data, name), expected)
        np.testing.assert_array_equal(traced[name], expected)
    assert data.observed == sum((row >= 0).sum() for row in given["observations"])


def test_a_slice_of_lopsided_episodes_is_padded_to_its_own_longest(lopsided):
    data, given = lopsided
    picked = [900, 3, 3, 41]
    seen, taken, paid = ([rows[n] for n in picked] for rows in given.values())
    labels = {"observation_labels": 3, "action_labels": 2, "reward_values": [0, 1]}
    expected = make(seen, taken, rewards=paid, **labels)
    assert_same(data[picked], expected)
    assert_same(data[:700] + data[700] + data[701:], data)
    assert len(data.to_dataframe()) == data.steps.sum() + len(data)


def test_masked_entries_are_not_observed():
    seen = np.ma.array([[0, 7, 1]], np.uint8, mask=[[0, 1, 0]])
    for rows in (seen, list(seen)):
        found = make(rows, rewards=np.ma.array([[5, 2]], mask=[[1, 0]]))
        assert_same(found, make([[0, -1, 1]], rewards=[[np.nan, 2]]))
    with pytest.raises(ValueError, match="step 0: action -1"):
        make([[0, 1]], np.ma.array([[1]], mask=True))


def test_hmmlearn_columns():
    column, expected = np.array([[0], [1], [1], [1], [0]]), make([[0, 1, 1], [1, 0]])
    assert_same(make(column, lengths=[3, 2]), expected)
    assert_same(make([column[:3], column[3:]]), expected)
    with pytest.raises(ValueError, match=r"shape \[5, 1\]; pass lengths="):
        make(column)
    with pytest.raises(ValueError, match="sum to the column's 5 rows"):
        make(column, lengths=[3, 3])
