"""A pytest plugin that puts another scheduler behind Dask's own tests. `run.py` loads it.

Setting Dask's `scheduler` option would not do, since `assert_eq` and many tests ask for "sync" by
name. So every name of an in-process scheduler, and each collection's default, leads to the one
under test. Only the tests that ask for processes keep them.
"""

import json
import threading

import dask.array
import dask.bag
import dask.base
import dask.dataframe
import dask.local
import dask.threaded
from dask.delayed import Delayed

import trimtab.dask
from trimtab.dask import worth
from trimtab.lanes import body

SCHEDULERS = {"trimtab": trimtab.dask.get, "card": trimtab.dask.get, "threaded": dask.threaded.get}
NAMES = ("sync", "synchronous", "single-threaded", "threads", "threading")
COLLECTIONS = (dask.array.Array, dask.bag.Bag, dask.bag.Item, dask.dataframe.DataFrame, Delayed)


def pytest_addoption(parser):
    parser.addoption("--scheduler", choices=SCHEDULERS, required=True)
    parser.addoption("--outcomes", required=True, help="a file to add a line of JSON to per test")


def pytest_configure(config):
    get = SCHEDULERS[config.getoption("scheduler")]
    worth.prefers_card = config.getoption("scheduler") == "card"
    dask.base.named_schedulers.update(dict.fromkeys(NAMES, get))
    dask.get = dask.local.get_sync = dask.threaded.get = get
    for collection in COLLECTIONS:
        collection.__dask_scheduler__ = staticmethod(get)
    config.pluginmanager.register(Recorder(config.getoption("outcomes")))


class Recorder:
    """Notes each test's outcome, and who ran its graphs.

    The counts come from beneath both schedulers: the bodies that trimtab's workers ran, and those
    that Dask's own ran in this process. A swap that had no effect cannot pass for one that did.
    """

    def __init__(self, path):
        self.path = path
        self.lock = threading.Lock()
        self.counts = {"trimtab_tasks": 0, "dask_tasks": 0, "card_tasks": 0}
        self.outcome = "passed"
        self.count(body, "run_body", "trimtab_tasks")
        self.count(dask.local, "execute_task", "dask_tasks")
        if worth.prefers_card:
            self.count_card_tasks()

    def count(self, module, name, counter):
        function = getattr(module, name)

        def counting(*args, **kwargs):
            with self.lock:
                self.counts[counter] += 1
            return function(*args, **kwargs)

        setattr(module, name, counting)

    def count_card_tasks(self):
        """Only those that a card ran to their end."""
        from trimtab.dask.card import running

        run = running.run

        def counting(*args, **kwargs):
            result = run(*args, **kwargs)
            with self.lock:
                self.counts["card_tasks"] += type(result) is not running.Refusal
            return result

        running.run = counting

    def pytest_runtest_logstart(self):
        self.counts, self.outcome = dict.fromkeys(self.counts, 0), "passed"

    def pytest_runtest_logreport(self, report):
        if not report.passed and self.outcome != "failed":
            self.outcome = report.outcome

    def pytest_runtest_logfinish(self, nodeid):
        self.write(nodeid, self.outcome, self.counts)

    def pytest_collectreport(self, report):
        if report.failed:
            self.write(report.nodeid, "failed", dict.fromkeys(self.counts, 0))

    def write(self, test, outcome, counts):
        with open(self.path, "a") as file:
            print(json.dumps({"test": test, "outcome": outcome, **counts}), file=file)
