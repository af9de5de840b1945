"""Runs the tests that Dask ships for arrays, bags and delayed, with trimtab as the scheduler.

Each that fails is run again on Dask's threaded scheduler. If it passes there, it must be listed
in `differences.toml`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from pathlib import Path

import dask

HERE = Path(__file__).resolve().parent
DASK = Path(dask.__file__).parent
SUITES = ["array/tests", "bag/tests", "tests/test_delayed.py"]


def run(scheduler, tests):
    """Each test's record, by its name."""
    with tempfile.TemporaryDirectory() as folder:
        outcomes = Path(folder, "outcomes.jsonl")
        outcomes.touch()
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.getenv("PYTHONPATH")])),
            "TRIMTAB_HOME": f"{folder}/home",
            "TRIMTAB_LEDGER": f"{folder}/ledger",
        }
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
        command += ["-c", HERE / "pytest.ini", f"--rootdir={DASK}", f"--confcutdir={DASK}"]
        command += ["-p", "swap", f"--scheduler={scheduler}", f"--outcomes={outcomes}"]
        command += ["--continue-on-collection-errors", "-m", "not network and not gpu"]
        command += [f"{DASK}/{test}" for test in tests]
        status = subprocess.run(command, cwd=folder, env=environment).returncode
        if status not in (0, 1):  # Anything else means that tests were left out.
            sys.exit(f"pytest ended with status {status} on the {scheduler} scheduler")
        records = map(json.loads, outcomes.read_text().splitlines())
        return {record["test"]: record for record in records}


def having(outcome, records):
    return [test for test, record in records.items() if record["outcome"] == outcome]


def faults(ours, threaded, listed):
    """What is wrong, as lines of text. `threaded` has the tests that failed among `ours`."""
    found = []
    different = set()
    for test in having("failed", ours):
        if threaded.get(test, {}).get("outcome") != "failed":
            different.add(name := test.partition("[")[0])
            if name not in listed:
                found.append(f"{test} fails only on trimtab, and is not listed")
    ran = {test.partition("[")[0] for test in ours}
    found += [f"{name} is listed, but is no different" for name in ran & listed.keys() - different]
    found += [f"Dask ran tasks itself in {test}" for test in ours if ours[test]["dask_tasks"]]
    if not any(record["trimtab_tasks"] for record in ours.values()):
        found.append("trimtab ran no task")
    if any(record["trimtab_tasks"] for record in threaded.values()):
        found.append("trimtab ran graphs in the threaded scheduler's turn")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", default=SUITES, help="paths within the dask package")
    parser.add_argument("--card", action="store_true", help="use a GPU wherever that is possible")
    options = parser.parse_args()
    ours = run("card" if options.card else "trimtab", options.tests)
    failed = having("failed", ours)
    threaded = run("threaded", failed) if failed else {}
    listed = tomllib.loads((HERE / "differences.toml").read_text())

    outcomes = Counter(record["outcome"] for record in ours.values())
    print(f"Dask {dask.__version__}:", ", ".join(f"{n} {name}" for name, n in outcomes.items()))
    tasks = [record["trimtab_tasks"] for record in ours.values() if record["trimtab_tasks"]]
    print(f"trimtab's workers ran {sum(tasks)} tasks, in {len(tasks)} tests")
    for test in having("failed", threaded):
        print(f"fails on the threaded scheduler too: {test}")
    for test in having("passed", threaded):
        print(f"differs: {test}: {listed.get(test.partition('[')[0], 'no reason is listed')}")
    found = faults(ours, threaded, listed)
    if options.card:
        tasks = [record["card_tasks"] for record in ours.values() if record["card_tasks"]]
        print(f"a card ran {sum(tasks)} of those tasks, in {len(tasks)} tests")
        found += [] if tasks else ["no task ran on a card"]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
