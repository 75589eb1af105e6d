"""Plan for ever in each discounted .POMDP file of a folder, in turns with SARSOP.

    python benchmarks/sarsop.py FOLDER --programs DIR
    python benchmarks/sarsop.py FOLDER --programs DIR --only tiger.95 --play 1000

DIR holds SARSOP's pomdpsol and pomdpeval (github.com/AdaCompNUS/sarsop). Both planners get the same
seconds on one core, without the time to start and to read the file. With --play, pomdpeval plays
our .policy file instead. Each model is added to --out as a line of JSON as soon as it ends, and the
summary covers that whole file. The exit status is 1 if the two sides' bounds contradict each other.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import omle_jax as om
from omle_jax.planning import solver

# SARSOP prints six digits, and does not renormalise a file's rounded rows.
ROUNDING = 1e-4
NUMBER = r"\s+(-?\d[\d.]*(?:e[-+]?\d+)?)"


def last_row(command, pattern):
    """The numbers in the last line of a program's output that matches, or None if it fails."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    rows = re.findall(pattern, done.stdout, re.MULTILINE)
    return list(map(float, rows[-1])) if rows and done.returncode == 0 else None


def compare(path, model, options, scratch):
    command = options.programs / "pomdpsol", path, "--timeout", options.seconds, "-o", scratch
    row = last_row(command, rf"^{NUMBER * 8}\s*$")
    began, values = time.perf_counter(), []

    def watch(value, _):
        values.append((time.perf_counter() - began, value))

    planned = solver.plan(model, seconds=options.seconds, watch=watch)
    watch(planned.value, planned.upper_bound)
    record = {
        "value": planned.value,
        "upper_bound": planned.upper_bound,
        "nodes": planned.policy.nodes,
        "seconds": values[-1][0],
    }
    if row is None:
        return record
    seconds, _, _, lower, upper, gap, *_ = row
    slack = ROUNDING * abs(lower)
    return record | {
        "sarsop_value": lower,
        "sarsop_upper_bound": upper,
        "sarsop_seconds": seconds,
        "seconds_to_its_value": next((at for at, value in values if value >= lower), None),
        "as_good": planned.value >= lower - 1e-3 * abs(lower),
        "as_tight": planned.upper_bound - planned.value <= gap,
        "sound": planned.value <= upper + slack and lower <= planned.upper_bound + slack,
    }


def play(path, model, options, scratch):
    planned = om.plan(model, seconds=options.seconds, progress=False)
    om.write_policy(planned, scratch)
    steps = math.ceil(math.log(1e-4) / math.log(model.discount))
    command = options.programs / "pomdpeval", path, "--policy-file", scratch, "--srand", 1
    command += "--simLen", steps, "--simNum", options.play
    row = last_row(command, rf"^{NUMBER * 2}\s+\(([^,]+),([^)]+)\)")
    record = {"value": planned.value, "upper_bound": planned.upper_bound}
    if row is None:
        return record
    # The interval is SARSOP's, at 95%. Where returns do not vary, only the cut-off tail is left.
    _, mean, low, high = row
    slack = 2 * ROUNDING * abs(mean)
    return record | {"played": row[1:], "within": low - slack <= planned.value <= high + slack}


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--programs", type=Path, required=True, metavar="DIR")
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="of file names")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--play", type=int, metavar="EPISODES")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/sarsop.jsonl"))
    options = parser.parse_args(arguments)
    for program in ("pomdpsol", "pomdpeval"):
        if not (options.programs / program).is_file():
            parser.error(f"{options.programs} has no {program}")

    om.plan(om.problems.tiger(), horizon=math.inf, discount=0.5)  # loads the libraries
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.touch()
    for path in sorted(options.folder.iterdir()):
        if path.suffix.lower() != ".pomdp" or not path.name.startswith(tuple(options.only)):
            continue
        model = om.read_pomdp(path)
        if 0 < model.discount < 1:
            with tempfile.TemporaryDirectory() as folder, options.out.open("a") as out:
                measure = play if options.play else compare
                record = {"file": path.name, "states": model.states, "discount": model.discount}
                record |= measure(path, model, options, Path(folder) / "out.policy")
                for stream in (out, sys.stdout):
                    print(json.dumps(record), file=stream, flush=True)

    lines = map(json.loads, options.out.read_text().splitlines())
    records = {(record["file"], "played" in record): record for record in lines}.values()
    for check in ("as_good", "as_tight", "sound", "within"):
        if results := [record[check] for record in records if check in record]:
            print(f"{check}: {sum(results)} of {len(results)}")
    return int(not all(record.get("sound", True) for record in records))


if __name__ == "__main__":
    sys.exit(main())
