"""Real training, killed in several ways, ends bit for bit like an undisturbed run."""

import json
import signal

import pytest
from resumable.helpers import finish

# Each run is a fork of one process, since importing torch takes longer than all of them.
SOURCE = """
    import faulthandler, hashlib, json, random, traceback
    import torch
    from torch.utils.data import DataLoader
    from tqdm import tqdm

    faulthandler.enable()
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # Its first use imports much more.

    class Noisy(torch.utils.data.Dataset):
        def __init__(self, stop):
            self.stop = stop

        def __len__(self):
            return 48

        def __getitem__(self, index):
            self.stop()
            return torch.randn(4) + index / 48 + random.random()

    def train(workers, epochs, wrap, path, how, at):
        # After a fork, torch rebuilds its thread pool at the next use, with no lock. Left to
        # autograd's threads, one for each card, that is a race that aborts the process.
        torch.set_num_threads(1)
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        main, fetched = os.getpid(), 0

        def stop_from_a_worker():
            nonlocal fetched
            fetched += 1
            if how == "fetching" and fetched == 4 * at + 1:
                while not os.path.exists(f"{path}/done-{at - 1}"):
                    time.sleep(0.01)
                time.sleep(0.05)
                os.killpg(main, signal.SIGTERM)

        loader = DataLoader(Noisy(stop_from_a_worker), 4, shuffle=True, num_workers=workers)
        layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout()
        model = torch.nn.Sequential(*layers)
        opt = torch.optim.AdamW(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=20)
        state = {"model": model, "opt": opt, "schedule": schedule, "step": 0, "best": np.inf}
        every = 0 if how == "kill" else "1h"
        outer = tt.resumable(range(epochs), path, state=state) if epochs > 1 else [0]
        for _ in outer:
            batches = tqdm(enumerate(loader), disable=True) if wrap else loader
            for batch in tt.resumable(batches, f"{path}/batches", every, state):
                batch = batch[1] if wrap else batch
                step = state["step"]
                print(step, end=" ", flush=True)
                loss = (model(batch) - np.random.rand()).square().mean()
                loss.backward()
                if step == at and how == "kill":
                    os.kill(main, signal.SIGKILL)
                if step == at and how == "group":
                    os.killpg(main, signal.SIGTERM)
                    time.sleep(0.1)  # Long enough to hear of the workers' deaths.
                if step % 3 == 2:  # Gradients accumulate across the checkpoints in between.
                    opt.step(), schedule.step(), opt.zero_grad()
                if step == 3:
                    model[1].eval()
                state.update(step=step + 1, best=min(state["best"], loss.item()))
                open(f"{path}/done-{step}", "w").close()
        parts = [tensor.tolist() for tensor in model.state_dict().values()]
        parts += [state["best"], torch.rand(1).item(), random.random(), np.random.rand()]
        print(hashlib.sha256(repr(parts).encode()).hexdigest(), end=" ", flush=True)

    def fork(function, *arguments):
        if pid := os.fork():
            return pid
        os.setpgid(0, 0)
        signal.alarm(50)
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def case(path, workers, epochs, wrap, how, at):
        sys.stdout = open(f"{path}.txt", "a", buffering=1)
        for run in [(f"{path}-whole", None, None), (path, how, at), (path, None, None)]:
            pid = fork(train, workers, epochs, wrap, *run)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    cases = enumerate(json.loads(sys.argv[2]))
    for pid in [fork(case, f"{folder}/{index}", *arguments) for index, arguments in cases]:
        os.waitpid(pid, 0)
"""

#: Workers, epochs, whether the loader is wrapped, how it is stopped, and in which step.
CASES = [
    (0, 1, False, "kill", 8),
    (0, 2, False, "kill", 17),
    (2, 2, False, "group", 16),
    (1, 1, False, "fetching", 5),
    (1, 1, True, "fetching", 5),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each case, the words printed by a whole run, a stopped one, and its continuation."""
    folder = tmp_path_factory.mktemp("training")
    done = finish(folder, SOURCE, json.dumps(CASES))
    assert done.returncode == 0 and "most recent call" not in done.stderr, done.stderr
    return {
        case: [line.split() for line in (folder / f"{index}.txt").read_text().splitlines()]
        for index, case in enumerate(CASES)
    }


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_stopped_run_ends_like_an_undisturbed_one(runs, case):
    (*_, how, at), (whole, stopped, resumed) = case, runs[case]
    first = int(resumed[0])
    assert whole[-1] == "0" and resumed == whole[first:]
    if how == "kill":
        # The latest save may still have been on its way to the disk.
        assert stopped[-1] == str(-signal.SIGKILL) and at - 1 <= first <= at
    else:
        assert stopped == [*whole[:first], str(-signal.SIGTERM)]
        assert first == at + (how == "group")
