import io

import numpy as np
import pandas as pd
import pytest
from logs import contents, read, seen
from oracles import random_model

import omle_jax as om

CLEAN = """\
who,trial,choice,outcome
a,1,left,1
a,2,right,-2
a,3,left,
b,1,right,1
b,2,right,0.5
"""
NAMES = {"episode": "who", "step": "trial", "action": "choice", "observation": "outcome"}


EXPECTED = [
    ("a", [None, 1, -2, None], ["left", "right", "left"], None, -1),
    ("b", [None, 1, 0.5], ["right", "right"], None, -1),
]
LINES = CLEAN.splitlines()
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": CLEAN.replace("b,1", "\n,,,\n  \nb,1") + "\n\n",
    "title": 'Study 2; "who" chose, and when\n\n' + CLEAN,
    "header spelling": CLEAN.replace("who,trial,choice", " WHO ,Trial\xa0, Choice"),
    "spaces": CLEAN.replace(",", " , "),
    "points": CLEAN.replace("b,1,right,1", "b,1.0,right,1.0"),
    "exponents": CLEAN.replace("0.5", "5.0e-01"),
    "typographic minus": CLEAN.replace("-", "−"),
    "quoted": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in LINES),
    "trailing separator": "\n".join([LINES[0], *(line + "," for line in LINES[1:])]),
    "shuffled": "\n".join([LINES[0], *LINES[:0:-1]]),
    "two files joined": CLEAN.replace("b,1", LINES[0] + "\nb,1"),
    "joined, with a mark": CLEAN.replace("b,1", '\ufeff"WHO",Trial,choice,outcome\nb,1'),
    "joined, in another order": "\n".join(
        [*LINES[:4], "outcome,note,choice,trial,who", "1,x,right,1,b", "0.5,,right,2,b"]
    ),
    "a long note": CLEAN.replace("outcome", "outcome,note").replace("\n", ",\n")[:-1]
    + '"a ""quote"",\r\n'
    + "x" * 140_000
    + '"',
    "an inch mark": CLEAN.replace("outcome", "outcome,note")
    .replace("\n", ',5" disk\n')
    .replace('note,5" disk', "note"),
    "R's write.csv": "\n".join(f'"{n or ""}",{line}' for n, line in enumerate(LINES)),
    "R's write.table with commas": "\n".join(
        f'"{n}",' * (n > 0) + line for n, line in enumerate(LINES)
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(name):
    data = read(SAVED[name], **NAMES)
    assert contents(data) == EXPECTED
    assert repr(data.spaces.observations) == "(-2, 0.5, 1)"
    assert data.spaces.actions == ("left", "right")


def test_parquet_and_dataframes_read_as_the_text_does(tmp_path):
    (tmp_path / "log.csv").write_text(CLEAN)
    frame = pd.read_csv(tmp_path / "log.csv")
    frame.to_parquet(tmp_path / "log.parquet")
    indexed = frame.set_index(["who", "trial"])
    typed = frame.astype({"choice": "category", "outcome": "float32"})
    for source in (frame, tmp_path / "log.parquet", indexed, typed, frame.convert_dtypes()):
        data = om.read_episodes(source, **NAMES)
        assert contents(data) == EXPECTED
        assert repr(data.spaces.observations) == "(-2, 0.5, 1)"


@pytest.mark.parametrize("name", ["log.csv.gz", "log.TSV.bz2", "log.csv.xz", "log.zip"])
def test_a_compressed_file_reads_as_the_plain_one(name, tmp_path):
    pd.read_csv(io.StringIO(CLEAN)).to_csv(tmp_path / name, index=False)
    assert contents(om.read_episodes(tmp_path / name, **NAMES)) == EXPECTED
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:40])
    with pytest.raises(ValueError, match=f"{name} is not a whole"):
        om.read_episodes(tmp_path / name, **NAMES)


def test_a_workbook_reads_as_its_text_does(tmp_path):
    path, frame = tmp_path / "log.xlsx", pd.read_csv(io.StringIO(CLEAN))
    dated = frame.assign(trial=pd.Timestamp("2024-01-31") + pd.to_timedelta(frame.trial, "D"))
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Notes": ["who chose what"]}).to_excel(book, sheet_name="About", index=False)
        typed = frame.assign(outcome=["1", -2, None, 1.0, 0.5])
        typed.to_excel(book, sheet_name="May", index=False, startrow=2, startcol=1)
        dated.to_excel(book, sheet_name="June", index=False)
        frame.assign(outcome=[1, "#DIV/0!", 1, 1, 1]).to_excel(book, sheet_name="July")
        frame.rename(columns={"who": "rat"}).to_excel(book, sheet_name="Rats")
    for sheet in ("May", 2):
        assert contents(om.read_episodes(path, sheet=sheet, **NAMES)) == EXPECTED
    assert om.read_episodes(path, sheet="June", **NAMES).index.dtype.startswith("datetime")
    assert contents(om.read_episodes(path, **NAMES | {"episode": "rat"})) == EXPECTED
    for sheet, message in [
        (None, r"in \['May', 'June', 'July'\]; pass sheet="),
        ("April", "no sheet 'April'; its sheets are"),
        ("July", "sheet 'July', line 3, column 'outcome': '#VALUE!' stands among numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            om.read_episodes(path, sheet=sheet, **NAMES)


@pytest.mark.parametrize(
    "cells, labels",
    [
        (["NA", "None", "nan", "null"], ("NA", "None", "nan", "null")),
        (["10", "9", "9.0", "-1e1"], (-10, 9, 10)),
        (["1.0", "1", "NA"], ("1", "NA")),
        (["007", "7"], ("007", "7")),
        (["1_0", "10"], ("10", "1_0")),
        (["9007199254740993", "9007199254740992.0"], (2**53, 2**53 + 1)),
        (["caf\xe9", "cafe\u0301"], ("caf\xe9",)),
        (["a", "A"], ("A", "a")),
        (["very good", "very\xa0good", "very  good"], ("very good",)),
        (['"1,500"', "0.5", '"1,000,000.25"'], (0.5, 1500, 1000000.25)),
        (['"1,2"', '"2,3"'], ("1,2", "2,3")),
    ],
)
def test_labels(cells, labels):
    text = "e,o\n" + "".join(f"1,{cell}\n" for cell in cells)
    data = read(text, episode="e", observation="o", missing=[])
    assert repr(data.spaces.observations) == repr(labels)


@pytest.mark.parametrize(
    "cells, ids",
    [
        (["007", "7"], ["007", "7"]),
        (["5038_1", "50381"], ["5038_1", "50381"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1e3", "1000"], ["1e3", "1000"]),
        (["2", "2.0", "1"], [2, 1]),
        (["99999", "1e+05"], [99999, 100000]),
    ],
)
def test_episode_ids_are_neither_merged_nor_mangled(cells, ids):
    data = read("e,o\n" + "".join(f"{cell},x\n" for cell in cells), episode="e", observation="o")
    assert data.ids == ids


@pytest.mark.parametrize("cells", [("left", "Left"), ("25", "(25)"), ("25", '"1,500"')])
def test_a_label_that_may_be_a_slip_is_refused_unless_it_is_meant(cells):
    text = "e,o\n1,{}\n1,{}\n".format(*cells)
    with pytest.raises(ValueError, match="line 3, column 'o'.*distribution=.*categorical"):
        read(text, episode="e", observation="o")
    data = read(text, episode="e", observation="o", distribution="categorical")
    assert len(data.spaces.observations) == 2


def test_without_steps_interleaved_rows_keep_their_order():
    data = read("e,o\nz,1\ny,2\nz,3\ny,1\nz,\n", episode="e", observation="o")
    assert contents(data) == [("z", [1, 3, None], [0, 0], None, -1), ("y", [2, 1], [0], None, -1)]


def test_observation_first_keeps_the_last_action():
    text = "e,o,a,r,done\n1,x,L,1,no\n1,y,R,2,yes\n2,y,L,,true\n2,x,,,\n3,x,,,\n"
    names = {"episode": "e", "observation": "o", "action": "a", "reward": "r"}
    data = read(text, **names, terminated="done", observation_first=True)
    assert contents(data) == [
        (1, ["x", "y", None], ["L", "R"], ["1.0", "2.0"], 1),
        (2, ["y", "x"], ["L"], ["nan"], 1),
        (3, ["x"], [], [], -1),
    ]
    assert data.spaces.rewards == (1.0, 2.0) and data.spaces.ends


def test_rewards_without_actions_are_all_kept():
    names = {"episode": "e", "observation": "o", "reward": "r"}
    text = "e,o,r\n1,x,0.3\n1,y,0.30000000000000004\n"
    after, before = read(text, **names), read(text, **names, observation_first=True)
    assert contents(after)[0][1] == [None, "x", "y"] and contents(before)[0][1] == ["x", "y", None]
    assert after.rewards.tolist() == before.rewards.tolist() == [[0.3, 0.1 + 0.2]]
    assert after.spaces.rewards == (0.3,)


@pytest.mark.parametrize("first", [False, True])
def test_an_ending_in_the_first_row_counts_against_all_first_rows(first):
    names = {"episode": "e", "observation": "o", "terminated": "left", "observation_first": first}
    data = read("e,o,left\n1,x,1\n2,y,0\n2,x,1\n3,y,0\n", **names)
    assert data.steps.tolist() == [1, 2, 1] and data.endings.tolist() == [1, 1, 0]
    assert seen(data)[1] == (["y", "x", None] if first else [None, "y", "x"])
    if not first:
        assert seen(read("e,o,left\n2,y,0\n2,x,1\n", **names, like=data)) == [[None, "y", "x"]]


def test_several_columns_are_one_symbol():
    text = "e,x,y\n1,2,b\n1,10,a\n1,,\n1,2,\n1,2.0,b\n"
    with pytest.raises(ValueError, match="line 5, column 'y': it is blank.*channels=True"):
        read(text, episode="e", observation=["x", "y"])
    data = read(text, episode="e", observation=["x", "y"], channels=False)
    assert data.spaces.observations == ((2, None), (2, "b"), (10, "a"))
    assert data.observations.tolist() == [[1, 2, -1, 0, 1]]
    held = read("e,x,y\n5,10.0,a\n", episode="e", observation=["x", "y"], like=data)
    assert held.spaces == data.spaces and held.observations.tolist() == [[2]]


def test_held_out_data_takes_the_labels_of_a_model_a_policy_or_episodes():
    labels = {"observation_labels": ["NA", "2", "1"], "action_labels": ["right", "left"]}
    model = random_model(0, observations=6, form="move", reward_values=[0, 5], **labels)
    text = "who,trial,choice,outcome,pay\na,1,left,1.0,5\na,2,left,2,5\n"
    data = read(text, **NAMES, reward="pay", like=model)
    assert data.spaces == model.spaces
    assert data.observations.tolist() == [[-1, 2, 1]] and data.actions.tolist() == [[1, 1]]
    assert read(text, **NAMES, reward="pay", like=data).spaces == model.spaces
    policy = om.Policy.uniform(model.spaces, 2)
    assert read(text, **NAMES, like=policy).spaces == policy.spaces
    for old, new, message in [
        ("1.0", "3", "line 2, column 'outcome': observation '3' is not among"),
        ("2,left", "2,up", "line 3, column 'choice': action 'up' is not among"),
        ("2,5", "2,6", "line 3, column 'pay': reward 6 is not among"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(text.replace(old, new), **NAMES, reward="pay", like=model)
    with pytest.raises(ValueError, match="pass action="):
        read(text, episode="who", observation="outcome", like=model)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("outcome", "result", r"no column 'outcome'; its columns are \['who', .*'result'\]"),
        ("a,3", "a,2", "line 4, column 'trial': episode 'a' repeats step 2, .* line 3"),
        ("a,3", "\n\na,4", "line 6, column 'trial': episode 'a' has a gap from step 2 to step 4"),
        ("a,3", "a,", "line 4, column 'trial': the step is missing"),
        ("a,3", "a,2.5", "line 4, column 'trial': the step is not a whole number"),
        ("a,3", "a,third", "line 4, column 'trial': 'third' is not a finite number"),
        ("a,3", ",3", "line 4, column 'who': the episode is blank"),
        ("a,2,right", "a,2,", "line 3, column 'choice': the action is missing"),
        ("b,1,right", "b,1,", "line 5, column 'choice': the action is missing"),
        ("left,\nb,1,right,1\nb,2,right", ",\nb,1,right,1\nb,2,", "observation_first=True"),
        ("0.5", "0,5", "line 6: it has 5 cells, but the header has 4"),
        ("right,0.5", "ri", "line 6: it has 3 cells"),
        ("a,2,right", 'a,2,"right', "line 3: unexpected end of data"),
        ("left,1\na,2,right", '"left,1\na,2,"right', "line 2: .* check its quotes"),
        ("left,1\na,2,right", '"le\nft",1\na,2,', "line 4, column 'choice'"),
        ("who,", "who,who,", "2 columns that could be 'who'"),
        (CLEAN, "", "is empty"),
        (CLEAN, LINES[0], "no rows"),
    ],
)
def test_a_bad_file_is_named_with_its_place(old, new, message):
    with pytest.raises(ValueError, match=f"log.txt.*{message}"):
        read(CLEAN.replace(old, new), **NAMES)


def test_other_bad_input(tmp_path):
    with pytest.raises(ValueError, match="not UTF-8"):
        read(CLEAN.encode("utf-16"), **NAMES)
    with pytest.raises(ValueError, match="cannot read .*absent.csv"):
        om.read_episodes(tmp_path / "absent.csv", **NAMES)
    (tmp_path / "log.parquet").write_text(CLEAN)
    with pytest.raises(ValueError, match="not a whole Parquet file"):
        om.read_episodes(tmp_path / "log.parquet", **NAMES)
    with pytest.raises(ValueError, match="line 2, column 'd': .* has later rows"):
        read("e,o,d\n1,x,1\n1,x,0\n", episode="e", observation="o", terminated="d")
    with pytest.raises(ValueError, match="line 2, column 'a': .* has a reward"):
        read("e,o,a,r\n1,x,,3\n1,x,L,1\n", episode="e", observation="o", action="a", reward="r")
    frame = pd.DataFrame({"e": 0, "o": "x", "a": ["L", None]}, index=[10, 20])
    with pytest.raises(ValueError, match="the DataFrame, row 20, column 'a'"):
        om.read_episodes(frame, episode="e", observation="o", action="a")


@pytest.mark.parametrize("rows", [300, 3000])
@pytest.mark.parametrize("role", ["action", "reward"])
def test_a_continuous_reading_is_refused(role, rows):
    frame = pd.DataFrame({"e": 0, "o": 1, "volts": np.random.default_rng(0).random(rows)})
    with pytest.raises(ValueError, match=f"column 'volts' has {rows:,} distinct values"):
        om.read_episodes(frame, **{"episode": "e", "observation": "o", role: "volts"})


@pytest.mark.parametrize("seed", range(24))
def test_a_frame_reads_back_as_the_same_episodes(seed, tmp_path):
    rng = np.random.default_rng(seed)
    acts, first_seen, pays = seed & 1, seed & 2, seed & 4
    steps = rng.integers(not first_seen, 6, 8)
    data = om.Episodes.from_sequences(
        [[rng.integers(-1, 3) if first_seen else -1, *rng.integers(-1, 3, n)] for n in steps],
        [rng.integers(0, 2, n) for n in steps] if acts else None,
        rewards=[rng.choice([-1, 1 / 3, np.nan], n) for n in steps] if pays else None,
        terminated=(rng.random(8) < 0.5) & (steps > 0) if seed % 3 else None,
        observation_labels=[[7, -1, 2**60 + 1], ["z", "NA", "1"], [(1, "a"), (0, "b"), (0, "a")]][
            seed // 8
        ],
        action_labels=[True, False] if acts else None,
        ids=[f"s{n}" for n in range(5, 13)],
    )
    frame = data.to_dataframe()
    names = {name: name for name in frame.columns}
    assert ("action" in names, "reward" in names) == (bool(acts), bool(pays))
    shuffled = frame.sample(frac=1, random_state=seed)
    assert contents(om.read_episodes(shuffled, **names, missing=[])) == contents(data)
    frame.to_csv(tmp_path / "log.csv", index=False)
    again = om.read_episodes(tmp_path / "log.csv", **names, like=data)
    assert contents(again) == contents(data) and again.spaces == data.spaces


def test_a_frame_keeps_episodes_of_one_id_apart():
    data = om.Episodes.from_sequences([[0, 1], [1]], ids=["x", "x"])
    assert data.to_dataframe().to_dict("list") == {
        "episode": [0, 0, 1],
        "step": [0, 1, 0],
        "observation": [0, 1, 1],
        "id": ["x", "x", "x"],
    }


def test_the_public_logs(public_data):
    mvad = om.read_episodes(
        public_data / "logs" / "mvad.csv", episode="episode", observation="observation"
    )
    assert mvad.observations.shape == (712, 72) and mvad.observations.min() == 0
    path = public_data / "logs" / "reversal-learning.txt"
    data = om.read_episodes(
        path, episode="Subject_Block", step="trial", action="choice", observation="outcome"
    )
    assert repr((data.spaces.observations, data.spaces.actions)) == "((-25, 25), (1, 2))"
    blocks = pd.read_csv(path, sep="\t").groupby("Subject_Block")
    assert contents(data) == [
        (name, [None, *rows["outcome"]], list(rows["choice"]), None, -1) for name, rows in blocks
    ]
