import io
from types import SimpleNamespace

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from oracles import FORMS, path_probabilities, random_model
from scipy import stats

import omle_jax as om
from omle_jax.learners.protocol import History
from omle_jax.model.spaces import Spaces

# As mathematics, the first of each pair would not even parse.
STATES, ACTIONS, SEEN = ["$\\a$", "_b<c"], ["$\\go$", "_stay"], ["$\\x$", "<y>"]
LABELS = {"state_labels": STATES, "action_labels": ACTIONS, "observation_labels": SEEN}


@pytest.fixture(autouse=True)
def settings_are_left_alone():
    plt.switch_backend("agg")
    before = dict(matplotlib.rcParams)
    yield
    plt.close("all")
    assert dict(matplotlib.rcParams) == before


def drawn(ax):
    """Every text of the rendered figure."""
    ax.figure.savefig(io.BytesIO(), format="png", dpi=40)
    return [text.get_text() for text in ax.figure.findobj(Text) if text.get_text()]


def panels(ax):
    return np.array([image.get_array() for image in ax.images])


def history(episodes, **columns):
    columns["episodes"] = episodes
    return History(
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    )


def test_regret_is_the_median_over_seeds_with_their_quartiles():
    seeds = [history([2, 4], regret=[2, 4]), history([4], regret=[8]), history([8], regret=[48])]
    unsure = SimpleNamespace(history=history([4], regret=[1], regret_high=[3]))
    ax = om.plots.regret({"_ours $\\x$": seeds, "a<b": unsure})
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[0, 0], [2, 4], [4, 8]],
        [[0, 0], [4, 1]],
        [[0, 0], [4, 3]],
    ]
    (band,) = ax.collections
    assert {y for x, y in band.get_paths()[0].vertices if x == 4} == {6, 16}
    assert {"_ours $\\x$", "a<b"} <= set(drawn(ax))


def test_optimism_draws_on_the_axes_given():
    ax = Figure().subplots()
    run = history([1, 3], optimistic_value=[9, 6], value=[0, 4], optimal_value=[5, 5])
    assert om.plots.optimism(run, ax=ax) is ax and not plt.get_fignums()
    assert [list(line.get_ydata()) for line in ax.lines] == [[9, 6], [0, 4], [5, 5]]
    assert "mean return" in drawn(
        om.plots.optimism(history([1], optimistic_value=[9], **{"return": [1]}))
    )


def test_fit_progress_marks_the_best_start_and_shows_every_ending():
    nan = np.nan
    progress = np.array([[-900, -800, nan, nan], [-30, -20, -np.inf, nan], [nan, -19, -10, nan]])
    fitted = SimpleNamespace(progress=progress, progress_iterations=[1, 5, 9], log_likelihood=-10)
    ax = om.plots.fit_progress(fitted)
    assert max(ax.lines, key=lambda line: line.get_linewidth()).get_ydata()[-1] == -10
    assert ax.get_ylim()[0] < -30 and ax.get_ylim()[1] > -10
    assert {"the other 2", "model returned: -10.00"} <= set(drawn(ax))


def test_transitions_by_action_and_step():
    model = random_model(0, 2, 2, 2, horizon=3, **LABELS)
    table = np.asarray(model.transition)
    ax = om.plots.transition(model)
    np.testing.assert_array_equal(panels(ax), table[0])
    assert {*STATES, *ACTIONS, f"{table[0, 1, 0, 1]:.2f}"} <= set(drawn(ax))
    chosen = om.plots.transition(model, action="_stay", step=2, ax=Figure().subplots())
    np.testing.assert_array_equal(panels(chosen), table[2, 1:])


@pytest.mark.parametrize("form", FORMS)
def test_emissions_of_every_form(form):
    model = random_model(0, 2, 2, 2, form, horizon=2, **LABELS)
    table = np.asarray(model.emission)[1]
    ax = om.plots.emission(model, step=1)
    if form == "move":
        leaving = om.plots.emission(model, step=1, state=STATES[0])
        np.testing.assert_array_equal(panels(leaving), table[:, 0])
        assert f"Emissions on leaving {STATES[0]} at step 1" in drawn(leaving)
        table = np.einsum("ast,asto->aso", np.asarray(model.transition)[1], table)
    if form == "action":
        first = om.plots.emission(model, first=True)
        np.testing.assert_array_equal(panels(first)[0], model.first_emission)
    np.testing.assert_allclose(panels(ax), table.reshape(-1, 2, 2), rtol=1e-5)
    assert {*STATES, *SEEN} <= set(drawn(ax))


def test_symbols_show_their_reward_and_ending():
    emission = np.eye(8)[[[1, 6]]]
    model = om.POMDP(
        [1, 0], [np.eye(2)], emission, emission_given="action", reward_values=[-1, 5], ends=True
    )
    ax = om.plots.emission(model)
    assert [tick.get_text().split() for tick in ax.get_xticklabels()] == [
        ["0", "-1", "ends"],
        ["1", "+5"],
    ]
    np.testing.assert_array_equal(panels(ax)[0], np.eye(2))


@pytest.mark.parametrize("own_axes", [False, True])
@pytest.mark.parametrize("states", [2, 50])
def test_labels_do_not_overlap(states, own_axes):
    model = random_model(0, states, 2, state_labels=[f"state {s}" for s in range(states)])
    ax = om.plots.transition(model, ax=Figure().subplots() if own_axes else None)
    ax.figure.draw_without_rendering()
    for ticks in (ax.get_xticklabels(), ax.get_yticklabels()):
        boxes = [tick.get_window_extent() for tick in ticks]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
        assert min(tick.get_fontsize() for tick in ticks) >= 7
        assert own_axes or {tick.get_text() for tick in ticks} == set(model.state_labels)


def test_beliefs_stop_at_the_episodes_end():
    model = random_model(0, 2, 2, 2, **LABELS)
    data = om.Episodes.from_sequences(
        [[0, 0, 0, 0], [1, -1, 0]],
        [[0, 0, 0], [1, 0]],
        observation_labels=SEEN,
        action_labels=ACTIONS,
        ids=["a", "$\\id$"],
    )
    joint = path_probabilities(model, [1, -1, 0], [1, 0])
    joint /= joint.sum()
    ax = om.plots.beliefs(model, data, 1)
    assert panels(ax).shape == (1, 2, 3)
    np.testing.assert_allclose(panels(ax)[0, :, -1], joint.sum((0, 1)), rtol=1e-4)
    assert {"Beliefs in episode $\\id$", "_stay\n–", "$\\go$\n$\\x$"} <= set(drawn(ax))
    smoothed = om.plots.beliefs(model, data, 1, smoothed=True)
    np.testing.assert_allclose(panels(smoothed)[0, :, 0], joint.sum((1, 2)), rtol=1e-4)


def test_shares_keep_those_who_ended_and_carry_on_those_cut_short():
    # The row of death is arbitrary, as in a fit: no episode goes on from there.
    model = om.POMDP([1, 0], [[[0.75, 0.25], [0.5, 0.5]]], np.eye(2))
    rows = [[0, 1], [0, 0, 1], [0, 0], [0, 0, 0, 0]]

    def alive(terminated):
        data = om.Episodes.from_sequences(rows, terminated=terminated)
        return om.plots.state_shares(model, data).patches[0].get_data().values * len(rows)

    np.testing.assert_allclose(alive(None), [4, 3, 1 + 0.75, 1 + 0.75**2], atol=1e-5)
    np.testing.assert_allclose(alive([1, 1, 1, 0]), [4, 3, 2, 2], atol=1e-5)


def test_measurements_are_densities_alone_and_bins_beside_labels():
    channels = {"$\\x$": om.Gaussian([0, 10], [1, 2]), "n": om.Poisson([1, 20]), "ok": np.eye(2)}
    model = om.POMDP([0.5, 0.5], [np.full((2, 2), 0.5)], channels)
    ax = om.plots.emission(model, channel="$\\x$")
    for line, mean, scale in zip(ax.lines, (0, 10), (1, 2), strict=True):
        x, y = line.get_data()
        np.testing.assert_allclose(y, stats.norm(mean, scale).pdf(x), atol=1e-6)
    assert {"$\\x$", "density", "state 1"} <= set(drawn(ax))
    x, y = om.plots.emission(model, channel="n").lines[1].get_data()
    np.testing.assert_allclose(y, stats.poisson(20).pmf(x), atol=1e-5)
    ax = om.plots.emission(model)
    edge = float(ax.get_xticklabels()[0].get_text().split()[-1].rstrip("]"))
    np.testing.assert_allclose(
        panels(ax)[0, :, 0], stats.norm([0, 10], [1, 2]).cdf(edge), atol=1e-6
    )
    np.testing.assert_allclose(panels(ax).sum(-1), 3, rtol=1e-5)


def test_a_series_is_coloured_by_state():
    model = om.POMDP([0.5, 0.5], [np.full((2, 2), 0.5)], om.Gaussian([0, 10], 1))
    readings = [0.5, 9.25, 11, -1]
    data = om.Episodes.from_sequences([[0.0], readings], distribution="gaussian")
    ax = om.plots.series(model, data, 1)
    (dots,) = ax.collections
    colours = [patch.get_facecolor() for patch in ax.get_legend().get_patches()]
    assert dots.get_offsets()[:, 1].tolist() == readings and "States in episode 1" in drawn(ax)
    np.testing.assert_array_equal(dots.get_facecolors(), np.array(colours)[[0, 1, 1, 0]])
    assert "9.25" in drawn(om.plots.beliefs(model, data, 1))


def test_a_stochastic_policy_with_cycles_and_open_spaces_is_drawn():
    spaces = Spaces((("door", 1), "wall"), ("wait", "go"), (0.0, 1.0), False, None, True, True)
    successor = np.array([[0, 1], [1, 1], [0, 0]] * 2).reshape(1, 2, 1, 3, 2)
    probs = np.array([[[0.25, 0.75], [1, 0]]])
    policy = om.Policy(np.ones(1), np.zeros((1, 3), int), probs, successor, spaces)
    assert {"Policy, for ever", "go: 75%\nwait: 25%", "wait"} <= set(drawn(om.plots.policy(policy)))


def test_a_policy_shows_reachable_nodes_merged_and_pruned_by_a_model():
    model = om.POMDP([1, 0], [np.eye(2)] * 2, np.eye(2), **LABELS)
    # Nodes 1 and 2 act alike at the last step, and nothing leads to node 3.
    probs = np.array([[[1, 0], [0, 1], [0, 1], [0.3, 0.7]]] * 2)
    successor = np.array([[0, 1, 0], [2, 2, 2], [3, 3, 3], [3, 3, 3]]).reshape(1, 4, 1, 3, 1)
    policy = om.Policy(np.ones(1), np.array([[0, 1, 3]]), probs, successor, model.spaces)
    ax = om.plots.policy(policy)
    texts = [text for text in drawn(ax) if text in (*ACTIONS, *SEEN) or "%" in text]
    assert sorted(texts) == sorted(2 * (ACTIONS + SEEN))
    pruned = om.plots.policy(policy, model=model)
    assert [text.get_text() for text in pruned.texts if text.get_text()] == [
        "start",
        *ACTIONS[:1] * 2,
    ]


def test_a_mixture_shows_its_chances():
    spaces = random_model(0, action_labels=ACTIONS).spaces
    fixed = om.Policy.from_actions(spaces, ACTIONS * 5)
    mixture = om.Policy.mixture([fixed, fixed, fixed, om.Policy.uniform(spaces, 10)])
    texts = drawn(om.plots.policy(mixture, steps=2))
    assert {"75%", "25%", "any action", "Policy, first 2 of 10 actions"} <= set(texts)


def test_a_wide_policy_is_cut_to_what_is_readable():
    rng = np.random.default_rng(0)
    policy = om.Policy(
        np.ones(1),
        rng.integers(200, size=(1, 51)),
        np.eye(3)[rng.integers(3, size=(20, 200))],
        rng.integers(200, size=(19, 200, 1, 51, 1)),
        random_model(0, actions=3, observations=50).spaces,
    )
    assert 10 < len(drawn(om.plots.policy(policy))) < 60


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: om.plots.regret([]), "no runs to plot"),
        (lambda: om.plots.regret(history([1])), "only when the environment is a model"),
        (lambda: om.plots.optimism(history([1])), "only optimistic learners"),
        (lambda: om.plots.optimism(random_model(0)), "expected a run or its history"),
        (lambda: om.plots.fit_progress(random_model(0)), "expected the result of fit"),
        (lambda: om.plots.transition(random_model(0), action="up"), "'up' is not among"),
        (lambda: om.plots.transition(random_model(0, horizon=2), step=2), "step is 2"),
        (lambda: om.plots.emission(random_model(0), state=0), 'needs emission_given="move"'),
        (lambda: om.plots.emission(random_model(0, form="move"), first=True), "sees nothing"),
        (lambda: om.plots.policy(random_model(0)), "expected a Policy"),
    ],
)
def test_bad_input_is_named_and_opens_no_figure(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not plt.get_fignums()
