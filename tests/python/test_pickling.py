"""Tasks in other processes: by pickle, by cloudpickle, and as Dask's tokens."""

import multiprocessing
import sys
import textwrap

import pytest
from support import run, script

DEFINITIONS = """
    import pickle, sys, cloudpickle, numpy as np, trimtab as tt
    OFFSET = 1

    @tt.task(updates={"a", "b"})
    def bump(a, b):
        "Adds."
        a += OFFSET
        return "plain"

    @bump.variant("cpu")
    def _(a, b):
        a += OFFSET
        return "variant"

    @tt.task
    def factorial(n):
        return n * smaller(n - 1) if n > 2 else factorial.__wrapped__(n - 1) * n if n else 1

    smaller = factorial.options(cpus=1)

    class Scale:
        def __init__(self, by):
            self.by = by

        @tt.task
        def apply(self, x):
            return self.by * x

        @tt.task
        @classmethod
        def name(cls):
            return cls.__name__

    TASKS = [bump, bump.options(on="cuda:9"), smaller, factorial, Scale(3).apply, Scale.name]
"""

CHECK = """
    def check(tasks):
        bump, nowhere, smaller, factorial, triple, name = tasks
        a = np.zeros(1)
        assert bump(a, None) == "variant" and a[0] == 1 and bump.__doc__ == "Adds."
        assert isinstance(nowhere.submit(None, None).exception(), tt.DoesNotFit)
        return smaller(4), factorial(5), triple(2), name()
"""
EXPECTED = "(24, 120, 6, 'Scale')\n"


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_multiprocessing_takes_tasks_of_the_main_program(tmp_path, method):
    source = f"""{DEFINITIONS}{CHECK}
    if __name__ == "__main__":
        import multiprocessing
        with tt.Runtime():
            assert factorial(3) == 6
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                assert pool.map_async(factorial, [3, 4]).get(60) == [6, 24]
                print(pool.apply_async(check, (TASKS,)).get(60))
    """
    assert run(script(tmp_path, source)).stdout == EXPECTED


@pytest.mark.parametrize("home", ["main", "registered", "function"])
def test_cloudpickle_copies_what_cannot_be_imported(tmp_path, home):
    (tmp_path / "from").mkdir()
    (tmp_path / "from" / "library.py").write_text(textwrap.dedent(DEFINITIONS))
    source = {
        "main": textwrap.dedent(DEFINITIONS),
        "registered": "import library; from library import *\n"
        "cloudpickle.register_pickle_by_value(library)",
        "function": f"def make():{DEFINITIONS}    return TASKS\nTASKS = make(); import cloudpickle",
    }[home]
    saved = str(tmp_path / "saved")
    run(script(tmp_path / "from", f"{source}\ncloudpickle.dump(TASKS, open({saved!r}, 'wb'))"))
    source = f"""{CHECK}
    import pickle, cloudpickle, numpy as np, trimtab as tt
    print(check(pickle.loads(cloudpickle.dumps(pickle.load(open({saved!r}, "rb"))))))
    """
    assert run(script(tmp_path, source)).stdout == EXPECTED


def test_an_importable_task_goes_by_name_unless_it_got_a_variant_elsewhere(tmp_path):
    (tmp_path / "library.py").write_text(textwrap.dedent(DEFINITIONS))
    source = f"""{CHECK}
    from library import *
    for dumps in (pickle.dumps, cloudpickle.dumps):
        assert pickle.loads(dumps(bump)) is bump and b"OFFSET" not in dumps(TASKS)
    print(check(pickle.loads(pickle.dumps(TASKS))))
    factorial.variant("cpu")(lambda n: "added")
    open({str(tmp_path / "saved")!r}, "wb").write(cloudpickle.dumps(factorial))
    """
    assert run(script(tmp_path, source)).stdout == EXPECTED
    load = f"import pickle; print(pickle.load(open({str(tmp_path / 'saved')!r}, 'rb'))(1))"
    assert run([sys.executable, "-c", load], PYTHONPATH=str(tmp_path)).stdout == "added\n"


@pytest.mark.skipif(sys.platform == "win32", reason="Dask is not installed under Wine")
def test_tokens_depend_on_the_task_alone(tmp_path):
    source = f"""{DEFINITIONS}{CHECK}
    from dask.tokenize import tokenize

    def tokens(*tasks):
        return [tokenize(task, ensure_deterministic=True) for task in tasks]

    before = tokens(*TASKS)
    check(TASKS)
    assert tokens(*TASKS) == before
    assert tokens(bump.options(on="cuda:9"), Scale(3).apply) == [before[1], before[4]]
    assert len(set(tokens(bump.options(cpus=1, on="cpu"), bump.options(on="cpu", cpus=1)))) == 1
    others = tokens(Scale(4).apply, tt.task(lambda x: 1), tt.task(lambda x: 2))
    OFFSET = 2
    others += tokens(bump)
    bump.variant("cuda")(lambda a, b: None)
    others += tokens(bump)
    assert len({{*before, *others}}) == 11
    print(*before[:4], *others[1:])  # Dask's token for a class of `__main__` is the process's own.
    """
    first, second = (run(script(tmp_path, source), PYTHONHASHSEED=seed).stdout for seed in "14")
    assert first == second
