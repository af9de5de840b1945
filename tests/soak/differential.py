"""Plays the seeded programs of `tests/answers`, each kind in a process of its own.

Run it on two emulated cards of 64 MiB. A seed that fails is replayed with `--first` and `--kinds`.
"""

import argparse
import importlib
import logging
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

KINDS = ["reruns", "cutting", "sums", "draws", "resuming", "stencils"]


def play(kind, seeds):
    import trimtab_emulator as emulator

    sys.path.insert(0, str(Path(__file__).parents[1]))
    check = importlib.import_module(f"answers.{kind}").check
    logging.getLogger("trimtab").addHandler(logging.NullHandler())
    failed, start = [], time.monotonic()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(TRIMTAB_HOME=f"{folder}/home", TRIMTAB_LEDGER=f"{folder}/ledger")
            races = len(emulator.violations())
            try:
                check(seed, Path(folder))
                assert not emulator.violations()[races:], emulator.violations()[races:]
            except Exception:
                traceback.print_exc(limit=-3)
                failed.append(seed)
    seconds = time.monotonic() - start
    print(f"{kind}: {len(seeds)} seeds in {seconds:.0f} s; failed: {failed or 'none'}", flush=True)
    return bool(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="of all kinds together")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    each = options.seeds // len(options.kinds)
    if len(options.kinds) == 1:
        return play(options.kinds[0], range(options.first, options.first + each))
    command = [sys.executable, __file__, f"--seeds={each}", f"--first={options.first}", "--kinds"]
    return max(subprocess.call([*command, kind]) != 0 for kind in options.kinds)


if __name__ == "__main__":
    sys.exit(main())
