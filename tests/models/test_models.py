"""Unmodified Hugging Face models behind a task give the answers of the plain models."""

import copy
import gc

import pytest
import torch
import transformers as hf
from models import zoo
from support import Counters

import trimtab as tt

pytestmark = pytest.mark.gpu

ROWS = 48


def forward(model, batch):
    return model(**batch)


def generate(model, batch):
    return model.generate(**batch, min_new_tokens=3, max_new_tokens=3)


MODELS = {
    "bert": (zoo.bert, zoo.text, forward),
    "gpt2": (zoo.gpt2, lambda rows: zoo.text(rows, left=True), generate),
    "resnet": (zoo.resnet, zoo.images, forward),
    "whisper": (zoo.whisper, zoo.speech, generate),
}


def weight_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def small_card(model):
    return tt.Runtime(gpus=1, gpu_memory=weight_bytes(model) + (1 << 20))


class Case:
    def __init__(self, make_model, make_batch, body):
        self.model, self.make_batch, self.body = make_model(), make_batch, body
        self.batch = make_batch(ROWS)
        self.expected = body(self.model, self.batch)
        self.task = tt.task(body, split="batch")
        self.on_gpu = self.task.options(on="gpu")
        self.size = weight_bytes(self.model)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=MODELS)
def case(request, seeded):
    with torch.no_grad():
        case = Case(*MODELS[request.param])
        yield case
    assert case.model.device.type == "cpu"


def test_whole_and_nothing_waits_for_the_collector(case, caplog):
    gc.disable()
    try:
        with tt.Runtime(gpus=1):
            counters = Counters()
            assert_same(case.task(case.model, case.batch), case.expected)
        assert counters.kernels and torch.cuda.memory_allocated(0) == 0
    finally:
        gc.enable()
    assert "split its" not in caplog.text


def test_in_pieces_with_one_upload(case, caplog):
    batch_bytes = sum(tensor.nbytes for tensor in case.batch.values())
    with small_card(case.model):
        counters = Counters()
        assert_same(case.on_gpu(case.model, case.batch), case.expected)
    assert f"split its {ROWS} rows" in caplog.text
    # The rows of a failed attempt are sent again.
    assert counters.h2d_bytes < 1.5 * case.size + 3 * batch_bytes


def test_a_model_too_big_for_the_card(case, caplog):
    task = case.task.options(page=False)
    with tt.Runtime(gpus=1, gpu_memory=case.size // 2):
        assert task.estimate(case.model, case.batch).device == "cpu"
        assert_same(task(case.model, case.batch), case.expected)
        with pytest.raises(tt.DoesNotFit, match="even one row"):
            task.options(on="gpu")(case.model, case.batch)
    assert "runs on the CPU" in caplog.text


@pytest.mark.emulator
@pytest.mark.parametrize("case", ["bert", "gpt2", "resnet"], indirect=True)
def test_a_model_too_big_for_the_card_is_paged(case, caplog):
    """This Whisper's tensors are too small to be paged."""
    batch = case.make_batch(3)
    with tt.Runtime(gpus=1, gpu_memory=case.size * 3 // 4):
        assert case.on_gpu.estimate(case.model, batch).how == "paged"
        assert_same(case.on_gpu(case.model, batch), case.body(case.model, batch))
    assert "is paged" in caplog.text and "on the CPU" not in caplog.text


@pytest.mark.parametrize("way", ["handle", "map"])
def test_a_model_that_stays_on_the_card(case, way):
    batches = [case.make_batch(rows) for rows in (1, 3, 2)]
    with tt.Runtime(gpus=1):
        counters, handle = Counters(), tt.data(case.model)
        if way == "map":
            results = list(case.on_gpu.map(batches, model=case.model))
        else:
            results = [case.on_gpu(handle, batch) for batch in batches]
    assert case.size <= counters.h2d_bytes < 2 * case.size
    for result, batch in zip(results, batches, strict=True):
        assert_same(result, case.body(case.model, batch))


def test_estimates(case):
    with tt.Runtime(gpus=1):
        counters = Counters()
        before = case.task.estimate(case.model, case.batch)
        assert counters.kernels == 0
        case.task(case.model, case.batch)
        after = case.task.estimate(case.model, case.batch)
        peak = torch.cuda.max_memory_allocated(0)
    assert (after.source, after.fits) == ("measured", True)
    assert after.peak_bytes == pytest.approx(peak, rel=0.05)
    if case.body is generate:  # When it stops depends on the data.
        assert (before.source, before.peak_bytes, before.fits) == ("unknown", None, None)
    else:
        assert before.source == "traced" and before.peak_bytes == pytest.approx(peak, rel=0.1)


@torch.no_grad()
def test_a_model_or_its_method_is_a_task_by_itself(caplog):
    bert, gpt2, batch = zoo.bert(), zoo.gpt2(), zoo.text(ROWS, left=True)
    with small_card(bert):
        encode = tt.task(bert, split=("input_ids", "attention_mask"), on="gpu")
        assert_same(encode(**batch), bert(**batch))
        counters = Counters()
        options = {"max_new_tokens": 2, **zoo.text(2, left=True)}
        assert_same(tt.task(gpt2.generate)(**options), gpt2.generate(**options))
    assert "BertModel() split its" in caplog.text and counters.h2d_bytes >= weight_bytes(gpt2)


class TestGeneratedTextsOfManyLengths:
    """Each piece stops when its own rows have, so pieces differ in length."""

    LENGTH = 20

    def generate(self, model, batch):
        return model.generate(**batch, max_length=self.LENGTH, eos_token_id=list(range(1, 40)))

    def both(self, body, **options):
        model, batch = zoo.gpt2(), zoo.text(ROWS, left=True)
        with small_card(model):
            return tt.task(body, split="batch", on="gpu", **options)(model, batch), body(
                model, batch
            )

    def test_the_error_names_the_ways_out(self):
        with pytest.raises(tt.TrimtabError, match=r"generated text.*pad it.*list"):
            self.both(self.generate)

    def test_padded_in_the_task(self):
        def padded(model, batch):
            tokens = self.generate(model, batch)
            return torch.nn.functional.pad(tokens, (0, self.LENGTH - tokens.shape[1]))

        assert_same(*self.both(padded))

    def test_as_lists(self):
        def lists(model, batch):
            return [row[row != zoo.PAD].tolist() for row in self.generate(model, batch).cpu()]

        ours, theirs = self.both(lists)
        assert ours == theirs and len(set(map(len, ours))) > 1

    def test_as_tensors_with_the_combine_that_the_error_names(self):
        def tensors(model, batch):
            return [row[row != zoo.PAD] for row in self.generate(model, batch)]

        with pytest.raises(tt.TrimtabError, match=r"combine=lambda parts: sum\(parts, \[\]\)"):
            self.both(tensors)
        assert_same(*self.both(tensors, combine=lambda parts: sum(parts, [])))  # noqa: RUF017


@torch.no_grad()
def test_a_cache_comes_back_whole_but_has_no_rows():
    model, batch = zoo.gpt2(), zoo.text(4)
    ours, theirs = tt.task(forward, on="gpu")(model, batch), model(**batch)
    assert_same(ours[1].layers[1].keys, theirs[1].layers[1].keys)
    with pytest.raises(tt.TrimtabError, match=r"single DynamicCache.*Return only the parts"):
        tt.task(forward, split="batch")(model, batch)


def backward(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return loss.detach()


def assert_same_gradients(model, batch, body=backward, combine="mean", page=True):
    plain = copy.deepcopy(model)
    task = tt.task(body, split="batch", updates="model", combine=combine, page=page)
    with tt.Runtime(gpus=1, gpu_memory="4MiB"):
        assert_same(task(model, batch), body(plain, batch))
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)
    assert model.config.to_dict() == plain.config.to_dict()


def test_a_classifier_trains_in_pieces_from_its_first_call(caplog):
    """That call fills in `config.problem_type`."""
    model, batch = zoo.bert(hf.BertForSequenceClassification), zoo.text(128)
    batch["labels"] = torch.randint(2, (128,))
    assert_same_gradients(model, batch)
    assert "split its 128 rows" in caplog.text and "on the CPU" not in caplog.text


@pytest.mark.parametrize("padded", [False, True])
def test_a_language_model_trains_in_pieces_if_its_rows_weigh_the_same(padded, caplog):
    """Its loss always ignores the last target of each row."""
    batch = zoo.text(32)
    batch["labels"] = batch.input_ids.masked_fill((batch.attention_mask == 0) & padded, -100)
    assert_same_gradients(zoo.gpt2(), batch, page=False)
    assert ("no mean over rows" in caplog.text) == padded == ("on the CPU" in caplog.text)


def test_padded_rows_train_in_pieces_as_a_sum(caplog):
    batch = zoo.text(32)
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    count = int((batch.labels[:, 1:] != -100).sum())

    def summed(model, batch):
        return backward(model, {**batch, "num_items_in_batch": count})

    assert_same_gradients(zoo.gpt2(), batch, summed, "sum")
    assert "split its 32 rows" in caplog.text and "on the CPU" not in caplog.text
