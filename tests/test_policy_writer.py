import itertools
import json
import math
from xml.etree import ElementTree

import numpy as np
import pytest
from planning_oracles import varied_model
from test_policy import PAYING, play, random_policy

import omle_jax as om
from omle_jax.base.arrays import replaced

TIGER = om.problems.tiger(discount=0.95)


@pytest.fixture(scope="module")
def planned():
    return om.plan(TIGER, horizon=math.inf)


def test_pomdp_solves_files_hold_a_graph_whose_values_are_the_vectors(planned, tmp_path):
    for name in ("t.alpha", "t.PG"):
        om.write_policy(planned, tmp_path / name)
    rows = np.array((tmp_path / "t.alpha").read_text().split(), float).reshape(-1, 3)
    graph = np.loadtxt(tmp_path / "t.PG", int)
    assert graph[:, 0].tolist() == list(range(5)) and (graph[:, 1] == rows[:, 0]).all()
    vectors, paid = rows[:, 1:], np.array([[-1, -1], [-100, 10], [10, -100]])
    for (_, action, *ahead), vector in zip(graph, vectors, strict=True):
        later = TIGER.transition[action] @ (TIGER.emission[action] * vectors[ahead].T).sum(1)
        np.testing.assert_allclose(vector, paid[action] + 0.95 * later, rtol=1e-5)
    assert vectors.mean(1).argmax() == 0 and vectors[0].mean() == pytest.approx(planned.value)


def test_sarsops_file_is_xml_with_the_same_vectors(planned, tmp_path):
    om.write_policy(planned, tmp_path / "t.policy")
    [vectors] = ElementTree.parse(tmp_path / "t.policy").getroot()
    assert vectors.attrib == {"vectorLength": "2", "numObsValue": "1", "numVectors": "5"}
    assert [int(vector.get("action")) for vector in vectors] == planned.alpha_actions.tolist()
    assert all(vector.text.endswith(" ") for vector in vectors)
    assert (
        np.array([vector.text.split() for vector in vectors], float) == planned.alpha_vectors
    ).all()


@pytest.mark.parametrize("kind", ["emitted", "ends"])
def test_a_graph_has_a_column_for_each_observation_of_the_models_file(kind, tmp_path):
    model = varied_model(0, "action", kind, first=False)
    om.write_pomdp(model, tmp_path / "m.POMDP")
    planned = om.plan(model, horizon=math.inf, discount=0.6, tolerance=1e-3)
    om.write_policy(planned, tmp_path / "m.pg")
    written, graph = (
        om.read_pomdp(tmp_path / "m.POMDP"),
        np.loadtxt(tmp_path / "m.pg", int, ndmin=2),
    )
    successor = np.pad(graph[:, 2:], [(0, 0), (0, 1)])[None, :, None, :, None]
    opening = np.zeros((1, successor.shape[3]), int)
    policy = om.Policy(np.ones(1), opening, np.eye(2)[graph[None, :, 1]], successor, written.spaces)
    assert om.evaluate(written, policy, discount=0.6) == pytest.approx(planned.value, abs=1e-5)


@pytest.mark.parametrize("horizon", [1, 3, math.inf])
def test_json_acts_as_the_policy_does(horizon, tmp_path):
    policy = random_policy(0, PAYING, horizon)
    om.write_policy(policy, tmp_path / "p.json")
    file = json.loads((tmp_path / "p.json").read_text())
    assert file["horizon"] == (None if horizon == math.inf else horizon)
    events = list(itertools.product(file["observations"], file["rewards"]))
    for episode in itertools.product(events, repeat=min(horizon, 3)):
        actions, ahead = [], None
        for observation, reward in episode:
            column = file["observations"].index(observation)
            row = ahead[column][file["rewards"].index(reward)] if actions else file["start"][column]
            actions.append(file["nodes"][row]["action"])
            ahead = file["nodes"][row]["next"]
        assert tuple(actions) == play(policy, *zip(*episode, strict=True))
        assert (ahead is None) == (horizon < math.inf)


def test_json_holds_the_chances_of_a_stochastic_policy_with_cycles(planned, tmp_path):
    probs = 0.75 * planned.policy.action_probs + 0.25 * np.eye(3)[0]
    policy = om.Policy.mixture([planned.policy, replaced(planned.policy, action_probs=probs)])
    om.write_policy(policy, tmp_path / "p.json")
    file = json.loads((tmp_path / "p.json").read_text())
    chances = np.zeros((policy.nodes, 3))
    for node, choices in enumerate(file["nodes"]):
        for choice in choices:
            chances[node, TIGER.spaces.actions.index(choice["action"])] = choice["probability"]
            assert choice["next"] == policy.successor[0, node, 0, :, 0].tolist()
    np.testing.assert_array_equal(chances, policy.action_probs[0])
    assert file["version"] == 2
    assert file["start"] == [{"probability": 0.5, "next": row} for row in policy.opening.tolist()]


def test_a_finite_plans_vectors_give_its_value(tmp_path):
    finite = om.plan(TIGER, horizon=3)
    assert finite.alpha_vectors.mean(1).max() == pytest.approx(finite.value)
    assert set(finite.alpha_actions) == {0, 1, 2}
    om.write_policy(finite, tmp_path / "t.alpha")
    with pytest.raises(ValueError, match="ends after 3 actions"):
        om.write_policy(finite, tmp_path / "t.pg")


def test_a_refusal_leaves_the_old_file(planned, tmp_path):
    for thing, name, message in [
        (planned, "p.txt", "must end in one of .alpha"),
        (planned.policy, "p.alpha", "pass what plan returned"),
        (TIGER, "p.json", "expected a Policy"),
    ]:
        (tmp_path / name).write_text("old")
        with pytest.raises(ValueError, match=message):
            om.write_policy(thing, tmp_path / name)
        assert (tmp_path / name).read_text() == "old"
