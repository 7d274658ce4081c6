"""Times each case beside its peers, and writes the tables in docs/performance.md.

    python benchmarks/harness.py --data FOLDER [--only REGEX] [case ...]

A case is a file in `cases/` with two names:

- `JOBS`: for each row of its table, a dict from contender to a function. The function
  takes a loader of data sets, does any imports and set-up, and returns the call to time
  together with a function from that call's result to a dict of quality figures.
- `row(results)`: the cells of one row, from each contender's median figures.

Every contender runs in fresh processes, in turn with the others. The first call in a
process is cold, and later ones are warm. A first call counts as both if it takes over
15 s for a peer, which has next to nothing to compile, or over a minute for us.
"""

import argparse
import importlib
import json
import re
import resource
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
OURS = ("ours", "path")
PAGE = HERE.parent / "docs" / "performance.md"


def load(folder, name):
    parts = np.load(Path(folder) / f"{name}.npz")
    if "bag_train" in parts:  # All bags in one array of arrays, and their labels.
        halves = [
            [parts[f"{key}_{h}"] for key in ("X", "bag", "y")]
            for h in ("train", "test")
        ]
        bags = [
            x[bag == i].astype(float) for x, bag, y in halves for i in range(len(y))
        ]
        return np.array(bags, object), np.concatenate([y for *_, y in halves])
    if "X_train_indptr" in parts:
        return tf_idf(parts)
    x, x_test = parts["X_train"].astype(float), parts["X_test"].astype(float)
    return x, parts["y_train"], x_test, parts["y_test"]


def tf_idf(parts):
    """Weigh word counts, and give each document its class's name as a label."""
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import TfidfTransformer

    x, x_test = (
        csr_array(
            tuple(parts[f"X_{half}_{key}"] for key in ("data", "indices", "indptr")),
            tuple(parts[f"X_{half}_shape"]),
        )
        for half in ("train", "test")
    )
    weigh, names = TfidfTransformer().fit(x).transform, parts["class_names"]
    return weigh(x), names[parts["y_train"]], weigh(x_test), names[parts["y_test"]]


def measure(prepare, folder, patience):
    """Time one contender in this process."""
    call, judge = prepare(partial(load, folder))
    seconds = []
    while len(seconds) < 2 or (sum(seconds[1:]) < 3 and len(seconds) < 200):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
        if seconds[0] > patience:
            seconds *= 2
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    times = {"cold": seconds[0], "warm": statistics.median(seconds[1:])}
    return times | {"megabytes": peak} | judge(result)


def compare(case, job, contenders, options):
    """Return each contender's median figures over fresh processes."""
    runs = {name: [] for name in contenders}
    for _ in range(options.repeats):
        for name in contenders:
            command = [sys.executable, __file__, "--data", options.data]
            output = subprocess.check_output([*command, "--worker", case, job, name])
            runs[name].append(json.loads(output.splitlines()[-1]))
            print(job, name, runs[name][-1], file=sys.stderr, flush=True)
    return {
        name: {key: statistics.median(run[key] for run in rows) for key in rows[0]}
        for name, rows in runs.items()
    }


def write(case, jobs, job, cells):
    """Replace one row of a case's table, and keep the others."""
    page = PAGE.read_text("utf-8")
    table = re.search(rf"<!-- {case} -->\n(.*?)<!-- end -->", page, re.DOTALL)
    rows = {line.split("|")[1].strip(): line for line in table[1].splitlines()[2:]}
    rows[job] = f"| {job} | {' | '.join(cells.values())} |"
    lines = [f"| | {' | '.join(cells)} |", "|---" * (len(cells) + 1) + "|"]
    lines += [rows[name] for name in jobs if name in rows]
    text = page[: table.start(1)] + "\n".join(lines) + "\n" + page[table.end(1) :]
    PAGE.write_text(text, "utf-8")
    print(rows[job], flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help="by default, all")
    parser.add_argument("--data", required=True, help="the folder of .npz data sets")
    parser.add_argument("--only", default="", help="a pattern for the rows to run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        case, job, name = options.worker
        prepare = importlib.import_module(f"cases.{case}").JOBS[job][name]
        print(json.dumps(measure(prepare, options.data, 60 if name in OURS else 15)))
        return
    for case in options.cases or sorted(p.stem for p in HERE.glob("cases/*.py")):
        module = importlib.import_module(f"cases.{case}")
        for job, contenders in module.JOBS.items():
            if re.search(options.only, job):
                cells = module.row(compare(case, job, contenders, options))
                write(case, module.JOBS, job, cells)


if __name__ == "__main__":
    main()
