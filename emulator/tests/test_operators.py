"""Ordinary PyTorch code gives the CPU's answers, and fails where a real card would."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.RMSNorm(8)), (5, 8)),
    "conv": (
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        (2, 3, 8, 8),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (5, 2, 8)),
    "lstm": (lambda: nn.LSTM(8, 6, num_layers=2, bidirectional=True), (5, 2, 8)),
    "lstm without bias": (lambda: nn.LSTM(8, 6, bias=False), (5, 2, 8)),
    "gru": (lambda: nn.GRU(8, 6, num_layers=2), (5, 2, 8)),
    "gru without bias": (lambda: nn.GRU(8, 6, bias=False), (5, 2, 8)),
}


def forward_and_backward(model, batch):
    output = model(batch)
    output = output[0] if isinstance(output, tuple) else output
    output.sin().sum().backward()
    return output, [parameter.grad for parameter in model.parameters()], list(model.buffers())


@pytest.mark.parametrize(("make", "shape"), MODELS.values(), ids=MODELS)
def test_models_match_the_cpu(make, shape):
    model, batch = make().double(), torch.randn(shape, dtype=torch.float64)
    actual = forward_and_backward(copy.deepcopy(model).cuda(1), batch.cuda(1))
    assert actual[0].device == torch.device("cuda:1")
    assert_close(actual, forward_and_backward(model, batch), check_device=False)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_optimisers_match_the_cpu(kind, options):
    def train(model, batch):
        optimiser = kind(model.parameters(), lr=0.1, **options)
        for _ in range(3):
            optimiser.zero_grad()
            forward_and_backward(model, batch)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
        return model.state_dict()

    model, batch = nn.Linear(4, 4), torch.randn(3, 4)
    actual = train(copy.deepcopy(model).cuda(), batch.cuda())
    assert_close(actual, train(model, batch), check_device=False)


def test_a_hugging_face_encoder_matches_the_cpu():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    model, tokens = transformers.BertModel(config).eval(), torch.randint(50, (3, 7))
    with torch.inference_mode():
        expected = model(tokens, tokens > 5).last_hidden_state
        actual = model.cuda()(tokens.cuda(), tokens.cuda() > 5).last_hidden_state
    assert_close(actual.cpu(), expected)


@torch.no_grad()
def test_an_encoder_with_a_padding_mask():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, batch = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, True, True]])
    expected = model.layers[0](batch, src_key_padding_mask=padding)
    actual = model.cuda()(batch.cuda(), src_key_padding_mask=padding.cuda())
    assert_close(actual.cpu()[~padding], expected[~padding])


def test_cholesky_and_triangular_solves():
    root = torch.randn(6, 6, dtype=torch.float64).tril() + 6 * torch.eye(6)
    matrix = (root @ root.T).cuda()
    factor = torch.linalg.cholesky(matrix)
    assert_close(factor.cpu(), root)
    assert_close(torch.linalg.solve_triangular(factor, matrix, upper=False).cpu(), root.T)
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.cholesky(-matrix)


def test_ctc_loss():
    scores, targets = torch.randn(6, 2, 4).log_softmax(2), torch.tensor([[1, 2], [3, 1]])
    expected = nn.functional.ctc_loss(scores, targets, [6, 6], [2, 2])
    actual = nn.functional.ctc_loss(scores.cuda(), targets.cuda(), [6, 6], [2, 2])
    assert_close(actual.cpu(), expected)


def test_autocast_casts_and_the_scaler_steps():
    model, batch = nn.Linear(4, 4).cuda(), torch.randn(3, 4, device="cuda")
    before = model.weight.detach().clone()
    with torch.autocast("cpu"):
        assert model(batch).dtype == torch.float32
    with torch.autocast("cuda"):
        output = model(batch)
        assert (output.dtype, output.softmax(1).dtype) == (torch.float16, torch.float32)
    scaler = torch.amp.GradScaler(init_scale=8)
    scaler.scale(output.sum()).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=1))
    assert_close(model.weight, before - batch.sum(0), atol=0.02, rtol=0)


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_softmax_widens_half_precision_and_narrows_its_gradient(softmax):
    def run(values):
        output = softmax(values.requires_grad_(), 1, dtype=torch.float32)
        return output, *torch.autograd.grad(output[:, 0].sum(), values)

    values = torch.randn(3, 5).half()
    assert_close(run(values.cuda()), run(values), check_device=False)


def test_each_device_has_its_own_generator():
    def draw(device):
        return nn.functional.dropout(torch.rand(64, device=device)).cpu()

    torch.manual_seed(7)
    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state(0)
    first = draw("cuda:0")
    assert torch.cuda.initial_seed() == 7
    assert torch.equal(torch.get_rng_state(), host_state)
    assert torch.equal(draw("cuda:1"), first)
    assert not torch.equal(draw("cuda:0"), first)
    assert not torch.equal(draw("cpu"), first)
    torch.cuda.set_rng_state(state, 0)
    assert torch.equal(draw("cuda:0"), first)


def test_explicit_generators():
    generator = torch.Generator("cuda").manual_seed(3)
    twin = pickle.loads(pickle.dumps(generator))
    draws = [torch.randperm(50, device="cuda", generator=source) for source in (generator, twin)]
    assert torch.equal(*draws)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.rand(1, device="cuda", generator=torch.Generator())


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize(
    "operation",
    [
        torch.add,
        torch.mm,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: b.mul_(a),
        lambda a, b: nn.functional.linear(b, a),
        lambda a, b: nn.functional.embedding(b.long(), a),
        lambda a, b: nn.functional.layer_norm(a, (2, 2), b),
    ],
)
def test_devices_cannot_be_mixed(operation, other):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        operation(torch.ones(2, 2, device="cuda:0"), torch.ones(2, 2, device=other))


def test_scalars_and_indices_may_come_from_the_host():
    values = torch.arange(4, device="cuda") * torch.tensor(2)
    values[torch.tensor([0])] = 9
    assert values[torch.tensor([0, 3])].tolist() == [9, 6]


def test_device_memory_is_not_the_hosts():
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        torch.ones(1, device="cuda").numpy()
    with pytest.raises(torch.AcceleratorError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:2")


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize(("source", "target"), [("cpu", 0), (0, "cpu"), (0, 1), (0, 0)])
def test_copies_convert_broadcast_and_follow_strides(source, target, non_blocking):
    values = torch.randn(4, 6, dtype=torch.complex64)
    for view in (torch.conj, lambda x: x.T.contiguous().T, lambda x: x[0], lambda x: x.real):
        result = torch.zeros(4, 12, dtype=torch.complex128, device=target)
        result[:, ::2].copy_(view(values.to(source)), non_blocking=non_blocking)
        assert_close(result.cpu()[:, ::2], view(values).expand(4, 6).to(torch.complex128))
        assert not result[:, 1::2].any()


def test_resizing_keeps_values_and_accounts():
    values = torch.arange(4.0, device="cuda:1").resize_(1024)
    assert values[:4].tolist() == [0, 1, 2, 3]
    result = torch.empty(0, dtype=torch.int64, device="cuda:1")
    torch.nonzero(values.fill_(1), out=result)
    assert result.flatten().tolist() == list(range(1024))
    assert torch.cuda.memory_allocated(1) == values.nbytes + result.nbytes
    assert values.set_().untyped_storage().device == torch.device("cuda:1")


def test_saving_and_copying_keep_devices_and_sharing():
    values = torch.arange(6.0, device="cuda:1")
    file = io.BytesIO()
    torch.save([values, values[2:]], file)
    file.seek(0)
    for whole, part in (torch.load(file), copy.deepcopy([values, values[2:]])):
        part.zero_()
        assert (whole.device.index, whole.tolist()) == (1, [0, 1, 0, 0, 0, 0])


def test_fake_tensors_can_trace_a_training_step():
    with FakeTensorMode():
        model = nn.Linear(10_000, 10_000, device="cuda")
        model(torch.ones(2, 10_000, device="cuda")).sum().backward()
    assert model.weight.grad.device == torch.device("cuda:0")


def test_a_custom_operator_runs_its_cpu_kernel():
    kept = torch.ones(3)
    with torch.library._scoped_library("emulator_test", "DEF") as library:
        library.define("constant(Tensor like) -> Tensor")
        library.impl("constant", lambda like: kept, "CPU")
        result = torch.ops.emulator_test.constant(torch.empty(3, device="cuda"))
    assert result.is_cuda
    assert (result.add_(1).tolist(), kept.tolist()) == ([2, 2, 2], [1, 1, 1])


def test_forward_mode_differentiation():
    x, weight = torch.randn(2, 8, 8)
    expected = torch.func.jacfwd(lambda x: x @ weight + weight)(x)
    got = torch.func.jacfwd(lambda x: x @ weight.cuda() + weight.cuda())(x.cuda())
    torch.testing.assert_close(got.cpu(), expected)
