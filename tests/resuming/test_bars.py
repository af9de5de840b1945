"""Progress that programs show in bars of their own."""

import textwrap

import pytest
from launch import job_named, output, python
from support import eventually

#: `seen()` gives what the launcher would read now.
PRELUDE = """
import os, time
from pathlib import Path
from trimtab.jobs import progress

def seen():
    reading = progress.read(Path(os.environ["TRIMTAB_JOB"]))
    return reading and round(reading.fraction, 2)
"""


def printed(source, **options):
    return output("run", "--gpus=0", *python(PRELUDE + textwrap.dedent(source)), **options).split()


def test_the_outermost_bar_speaks_while_it_is_open():
    program = """
        from tqdm.auto import tqdm, trange
        with tqdm(total=10, unit="B", mininterval=0) as download:
            download.update(5)
            print(seen())
        for _ in trange(4, mininterval=0):
            for _ in trange(3, mininterval=0):
                time.sleep(0.03)
            print(seen())
        print(seen())
    """
    assert printed(program) == ["None", "None", "0.25", "0.5", "0.75", "None"]


def test_a_bar_for_each_epoch_says_nothing_of_the_whole():
    program = """
        from tqdm import tqdm
        for epoch in range(2):
            for batch in tqdm(range(2), mininterval=0):
                time.sleep(0.06)
                batch and print(seen())
    """
    assert printed(program) == ["0.5", "None"]


def test_the_programs_own_report_and_the_first_process_come_first():
    program = """
        import subprocess, sys, tqdm, trimtab as tt
        bar = tqdm.tqdm(total=4, mininterval=0)
        bar.update()
        subprocess.run([sys.executable, "-c", "import tqdm; tqdm.tqdm(total=2, initial=1)"])
        print(seen())
        tt.progress(9, 10)
        print(seen())
    """
    assert printed(program) == ["0.25", "0.9"]


def test_a_bar_gives_an_eta(start):
    program = "import time, tqdm\nfor _ in tqdm.trange(1000): time.sleep(0.1)"
    start.job("--name plain", python(program), stderr=None)
    eventually(lambda: (job_named("plain") or {}).get("eta_s"), 30)
    assert job_named("plain")["eta_s"] > 50


@pytest.mark.timeout(200)
def test_trainer_and_lightning(tmp_path):
    program = """
        import lightning, torch, transformers
        from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
        shown = []

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def forward(self, x):
                time.sleep(0.11)
                shown.append(seen())
                return (self.layer(x).sum(),)

            def training_step(self, batch):
                return self(**batch)[0]

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        data = [{"x": torch.ones(1)}] * 2
        for bar in (TQDMProgressBar(), RichProgressBar()):
            trainer = lightning.Trainer(max_epochs=2, callbacks=[bar], logger=False)
            trainer.fit(Model(), torch.utils.data.DataLoader(data))
        options = {"num_train_epochs": 2, "per_device_train_batch_size": 1, "report_to": []}
        arguments = transformers.TrainingArguments("out", save_strategy="no", **options)
        transformers.Trainer(Model(), arguments, train_dataset=data).train()
        print("", *shown)
    """
    assert printed(program, cwd=tmp_path)[-12:] == ["None", "0.25", "0.5", "0.75"] * 3
