"""Plan in every .POMDP file of a folder, and report value, upper bound and seconds.

    python benchmarks/planning.py FOLDER
    python benchmarks/planning.py FOLDER --only hallway tiger-grid --horizon 150 --discount 0.95

Without --horizon, the cases are the rows of the folder's optimal-values.tsv (columns file, horizon,
discount and value), and each plan is checked against that optimum. The exit status is 1 if one
misses it. Each case is written to --out as a line of JSON as soon as it ends.
"""

import argparse
import csv
import json
import sys
import time
from pathlib import Path

import omle_jax as om

# Relative to max(1, |optimum|). Published optima use rows that were not renormalised.
VALUE_TOLERANCE = 1e-4
TIGHT_GAP = 1e-3


def cases(folder, horizon, discount):
    """(file, horizon, discount, optimum or None) for each plan to make."""
    table = folder / "optimal-values.tsv"
    if horizon is None and table.exists():
        with table.open(newline="") as file:
            rows = [
                (folder / r["file"], int(r["horizon"]), float(r["discount"]), float(r["value"]))
                for r in csv.DictReader(file, delimiter="\t")
            ]
        return [row for row in rows if discount in (None, row[2])]
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".pomdp")
    return [(path, 10 if horizon is None else horizon, discount, None) for path in files]


def measure(path, horizon, discount, optimum, budget):
    began = time.perf_counter()
    model = om.read_pomdp(path, horizon, discount)
    read = time.perf_counter()
    planned = om.plan(model, **budget)
    ended = time.perf_counter()
    scale = max(1, abs(planned.value if optimum is None else optimum))
    record = {
        "file": path.name,
        "states": model.states,
        "horizon": horizon,
        "discount": model.discount,
        "value": planned.value,
        "upper_bound": planned.upper_bound,
        "gap": (planned.upper_bound - planned.value) / scale,
        "nodes": planned.policy.nodes,
        "read_seconds": read - began,
        "seconds": ended - read,
        "status": planned.status,
    }
    if optimum is not None:
        error = abs(planned.value - optimum) / scale
        bounded = planned.upper_bound >= optimum - VALUE_TOLERANCE * scale
        record |= {"optimum": optimum, "error": error, "met": error <= VALUE_TOLERANCE and bounded}
    return record


def summary(records):
    checked = [record for record in records if "met" in record]
    tight = sum(record["gap"] <= TIGHT_GAP for record in records)
    seconds = sorted(record["seconds"] for record in records)
    lines = [
        f"gap within {TIGHT_GAP:g}: {tight} of {len(records)}",
        f"seconds: median {seconds[len(seconds) // 2]:.3f}, most {seconds[-1]:.2f}, "
        f"total {sum(seconds):.1f}",
    ]
    if checked:
        lines.append(
            f"optimal and bounded: {sum(record['met'] for record in checked)} of {len(checked)}; "
            f"largest error {max(record['error'] for record in checked):.1e}"
        )
    return "\n".join(lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="of file names")
    parser.add_argument("--horizon", type=int, help="default: the table's, or else 10")
    parser.add_argument("--discount", type=float, help="default: the table's, or else the file's")
    parser.add_argument("--seconds", type=float, help="the time budget of each plan")
    parser.add_argument("--beliefs", type=int, help="the size budget of each plan")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/planning.jsonl"))
    options = parser.parse_args(arguments)
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    chosen = [
        case
        for case in cases(options.folder, options.horizon, options.discount)
        if case[0].name.startswith(tuple(options.only))
    ]
    if not chosen:
        parser.error(f"no .POMDP file in {options.folder} matches")
    given = {"seconds": options.seconds, "beliefs": options.beliefs}
    budget = {name: value for name, value in given.items() if value is not None}

    options.out.parent.mkdir(parents=True, exist_ok=True)
    print(f"{'file':24} horizon discount {'value':>12} {'upper bound':>12} {'gap':>8} seconds")
    records = []
    with options.out.open("w") as out:
        for case in chosen:
            record = measure(*case, budget)
            records.append(record)
            print(json.dumps(record), file=out, flush=True)
            print(
                "{file:24} {horizon:7} {discount:8g} {value:12.6f} {upper_bound:12.6f} "
                "{gap:8.1e} {seconds:7.2f}".format(**record)
                + ("" if record.get("met", True) else f"  MISSED {record['optimum']:.6f}"),
                flush=True,
            )
    print(summary(records))
    return int(not all(record.get("met", True) for record in records))


if __name__ == "__main__":
    sys.exit(main())
