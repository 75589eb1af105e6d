import re

import numpy as np
import pytest

import omle_jax as om
from omle_jax.formats import pomdp_reader

DOOR = """\
discount: 0.9
values: reward
states: shut ajar open
actions: wait push
observations: dark light
start: 0.5 0.5 0
T: wait identity
T: push
0.2 0.8 0
0 0.2 0.8
0 0 1
O: * : * : dark 1
O: * : open
0.25 0.75
R: push : * : * : * -1
R: * : open : * : * 5
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "door.POMDP"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return om.read_pomdp(path, **options)

    return read


def test_a_small_file(read):
    model = read(DOOR)
    assert (model.state_labels, model.spaces.actions) == (
        ("shut", "ajar", "open"),
        ("wait", "push"),
    )
    assert (model.discount, model.horizon, model.first_seen) == (0.9, None, False)
    np.testing.assert_allclose(model.transition[1], [[0.2, 0.8, 0], [0, 0.2, 0.8], [0, 0, 1]])
    np.testing.assert_array_equal(model.emission[1], [[1, 0], [1, 0], [0.25, 0.75]])
    assert model.hidden_reward.shape == (2, 3, 1, 1)
    np.testing.assert_array_equal(np.squeeze(model.hidden_reward), [[0, 0, 5], [-1, -1, 5]])
    other = read(DOOR.replace("reward", "cost"), horizon=4, discount=0)
    assert (other.discount, other.horizon) == (0, 4)
    assert read(DOOR + "discount: 0.75").discount == 0.75
    np.testing.assert_array_equal(other.hidden_reward, -np.asarray(model.hidden_reward))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + DOOR,
        DOOR.replace("\n", "\r\n"),
        DOOR.replace("\n", " # note\r"),
        DOOR.replace("\n", " "),
        DOOR.replace(" : ", ":").replace(": ", ":"),
        DOOR.replace(" ", "\t\xa0"),
        DOOR.replace("0.", "."),
        DOOR.replace("-1", "- 1.").replace("0.25", "25E-2").replace("* 5", "* : +5"),
        DOOR.replace("reward", "rewards"),
        DOOR.replace("values: reward", ""),
        DOOR.replace("push", "R").replace("dark", "T"),
        DOOR.replace("start: 0.5 0.5 0", "") + "start: shut ajar",
        DOOR.replace("start: 0.5 0.5 0", "start include: ajar 0"),
        DOOR.replace("start: 0.5 0.5 0", "start exclude: open"),
        ("# café\n" + DOOR).encode("latin-1"),
    ],
    ids=range(15),
)
def test_other_spellings_give_the_same_model(read, text):
    model, clean = read(text), read(DOOR)
    for name in ("initial", "transition", "emission", "hidden_reward", "discount"):
        np.testing.assert_array_equal(getattr(model, name), getattr(clean, name), strict=True)


@pytest.mark.parametrize(
    ("line", "initial"),
    [
        ("", [1 / 3] * 3),
        ("start: uniform", [1 / 3] * 3),
        ("start: 0.333 0.333 0.333", [1 / 3] * 3),
        ("start: ajar", [0, 1, 0]),
        ("start: 2", [0, 0, 1]),
        ("start: 0 0 1", [0, 0, 1]),
    ],
)
def test_start_lines(read, line, initial):
    model = read(DOOR.replace("start: 0.5 0.5 0", line))
    np.testing.assert_allclose(model.initial, initial, rtol=1e-6)


def test_the_least_that_a_file_can_say(read):
    model = read("states: 1 actions: 1 observations: 1 start: 1 T: 0 identity O: 0 uniform")
    assert (model.discount, np.asarray(model.hidden_reward).tolist()) == (1, [[[[0]]]])


def test_rewards_keep_only_the_axes_that_matter(read):
    spelt_out = "".join(f"R: * : {s} : * : {o} {s}\n" for s in range(3) for o in range(2))
    assert read(DOOR + spelt_out).hidden_reward.shape == (1, 3, 1, 1)
    assert read(DOOR + "R: * : * : * 0 1").hidden_reward.shape == (1, 1, 1, 2)


def random_file(rng):
    """A file of overlapping statements in every form, and its tables worked out cell by cell."""
    sizes = dict(zip("ASO", rng.integers(1, 4, 3), strict=True))
    named = {axis: rng.random() < 0.5 for axis in sizes}
    lines = [
        f"{keyword}: "
        + (" ".join(f"{x}-{i}" for i in range(sizes[x])) if named[x] else str(sizes[x]))
        for keyword, x in (("actions", "A"), ("states", "S"), ("observations", "O"))
    ]
    lines = list(rng.permutation([*lines, "discount: 0.5", "values: reward"]))
    start = rng.dirichlet(np.ones(sizes["S"]))
    lines.append("start: " + " ".join(map(str, start)))
    axes = {"T": "ASS", "O": "ASO", "R": "ASSO"}
    tables = {key: np.zeros([sizes[x] for x in axes[key]]) for key in axes}

    def spell(axis, index):
        return (
            "*" if index < 0 else f"{axis}-{index}" if named[axis] and rng.random() < 0.7 else index
        )

    def state(key, chosen, body, word=None):
        where = " : ".join(str(spell(x, i)) for x, i in zip(axes[key], chosen, strict=False))
        lines.append(f"{key}: {where} {word or ' '.join(map(str, np.ravel(body)))}")
        for cell in np.ndindex(tables[key].shape):
            if all(i in (-1, c) for i, c in zip(chosen, cell, strict=False)):
                tables[key][cell] = np.asarray(body)[cell[len(chosen) :]]

    for key in "TO":
        state(key, [-1], np.full(tables[key].shape[1:], 1 / tables[key].shape[2]), "uniform")
    for key in rng.choice(list("TOR"), 12):
        depth = rng.integers(2, 5) if key == "R" else rng.integers(1, 3)
        chosen = [rng.integers(-1, sizes[x]) for x in axes[key][:depth]]
        shape = tables[key].shape[depth:]
        if key == "R":
            state(key, chosen, rng.integers(-2, 3, shape))
            continue
        rows = rng.dirichlet(np.ones(shape[-1]), shape[:-1])
        form = rng.integers(4)
        if form == 0:
            state(key, chosen, np.full(shape, 1 / shape[-1]), "uniform")
        elif form == 1 and key == "T":
            state(key, chosen, *((start, "reset") if depth == 2 else (np.eye(*shape), "identity")))
        elif form == 2 and depth == 2:
            state(key, [*chosen, -1], 0)
            for index, chance in enumerate(rows):
                state(key, [*chosen, index], chance)
        else:
            state(key, chosen, rows)
    gaps = [" ", "\n", "\t", " # T: 0\n", "\r\n"]
    return "".join(word + rng.choice(gaps) for word in " ".join(lines).split()), start, tables


def test_random_files_in_every_form(read):
    for seed in range(150):
        text, start, tables = random_file(np.random.default_rng(seed))
        model = read(text)
        reward = np.broadcast_to(model.hidden_reward, tables["R"].shape)
        got = (model.initial, model.transition, model.emission, reward)
        for table, expected in zip(got, (start, *tables.values()), strict=True):
            np.testing.assert_allclose(table, expected, atol=1e-6, err_msg=text)


def test_damaged_files_parse_or_raise_our_error(read):
    rng = np.random.default_rng(0)
    junk = [":", "*", "-", "#", "T", "R:", "start", "uniform", "reset", "identity", "nan", "1e999"]
    junk += ["9" * 5000, "\0", "٣", "²", "0", "3", "+-", "start exclude:", "states:", "", "1_0"]
    refused = 0
    for _ in range(1500):
        words = re.findall(r"\S+\s*", DOOR)
        for place in rng.integers(len(words), size=rng.integers(1, 4)):
            words[place] = rng.choice(["", words[place]]) + junk[rng.integers(len(junk))] + " "
        text = "".join(words)
        try:
            model = read(text[: rng.integers(len(text))] if rng.random() < 0.2 else text)
        except pomdp_reader.PomdpFileError as error:
            assert "door.POMDP" in str(error) and len(str(error)) < 500
            refused += 1
        else:
            np.testing.assert_allclose(np.sum(np.asarray(model.transition), -1), 1, rtol=1e-6)
    assert 1000 < refused < 1500


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("discount: 0.9", "discount: 1.5", "line 1: discount: '1.5' is outside 0 to 1"),
        ("discount: 0.9", "My model", "line 1: expected a keyword and a colon"),
        ("reward", "profit", "line 2: values must be 'reward' or 'cost', not 'profit'"),
        ("shut ajar open", "1000000000", "line 3: states: 1,000,000,000 declared"),
        ("shut ajar open", "90000", "line 3: states: a table of .* past the limit"),
        ("shut ajar open", "shut ajar shut", "line 3: states: 'shut' is listed twice"),
        ("shut ajar open", "shut, ajar, open", "line 3: states: 'shut,' is not a name"),
        ("actions:", "action:", "line 4: unknown keyword 'action'"),
        ("values:", "states: 2 values:", "line 3: 'states' was already given on line 2"),
        ("observations: dark light", "", "no 'observations:' line"),
        ("start: 0.5 0.5 0", "start open", "line 6: observations: 'start' is a reserved word"),
        ("0.5 0.5 0", "0.5 0.5", "line 6: start needs 3 numbers, but has 2"),
        ("0.5 0.5 0", "0.5 0.4 0", "line 6: start sums to 0.9"),
        ("0.5 0.5 0", "gone", "line 6: start: unknown state 'gone'"),
        ("start: 0.5 0.5 0", "start exclude: 0 1 2", "line 6: .*no state is left"),
        ("T: wait", "T: Wait", "line 7: T: unknown action 'Wait'"),
        ("T: wait identity", "", "line 4: no line gives the row T: wait : shut"),
        ("0 0.2 0.8", "0 0.2", "line 8: T: push needs 9 numbers, but has 8"),
        ("0 0 1\n", "0 0 1\n0\n", "line 12: T: push needs 9 numbers, but has 10"),
        ("0 0.2 0.8", "0 0.2 0.79", "line 10: the row T: push : ajar.* sums to 0.99"),
        ("0 0.2 0.8", "0 -0.2 1.2", "line 10: T: push: '-0.2' is outside 0 to 1"),
        ("0 0.2 0.8", "0 0,2 0,8", "line 10: T: push: expected a number, not '0,2'"),
        ("0 0.2 0.8", "0 nan 0.8", "line 10: T: push: expected a number, not 'nan'"),
        ("O: * : open", "O: * : 3", "line 13: O: unknown state '3'"),
        ("O: * : * : dark 1", "O: * identity", "line 12: O: \\*: identity needs as many"),
        ("R: push : * : * : *", "R: push", "line 15: R: push needs a state too"),
        ("R: push : * : * : *", "R: push : *", "line 15: R: push : \\* needs 6 numbers"),
        ("* 5", "* 1e60", "line 16: .*'1e60' is outside"),
        ("* 5", "* 5\nT: wait : shut : open 1", "line 17: the row T: wait : shut.* sums to 2"),
        (DOOR, "# nothing", "holds no model"),
    ],
    ids=lambda text: text[:20],
)
def test_faults_name_the_file_the_line_and_the_item(read, old, new, message):
    with pytest.raises(ValueError, match="door.POMDP.*" + message):
        read(DOOR.replace(old, new))


def test_other_refusals(read, monkeypatch):
    with pytest.raises(ValueError, match="save the file as UTF-8"):
        read(DOOR.encode("utf-16"))
    with pytest.raises(ValueError, match="horizon is 1,000,000,000"):
        read(DOOR, horizon=10**9)
    with pytest.raises(ValueError, match="line 2: .*reward table 2 x 900 x 900 x 200"):
        read("states: 900 actions: 2 observations: 200\nR: 0 : 0 : 0 : 0 1")
    monkeypatch.setattr(pomdp_reader, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="bytes; the limit is 100"):
        read(DOOR)
