"""Code that takes a tensor's address, or allocates, without PyTorch's dispatcher."""

import ctypes

import pytest
import torch
import torch._dynamo
import torch.utils.cpp_extension
from cards import REAL, REHEARSAL, UNIT
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.dlpack import to_dlpack

import trimtab as tt
from trimtab import pager

pytestmark = pytest.mark.gpu
SIDE = 2880 if REAL else 512
not_emulated = pytest.mark.skipif(REHEARSAL, reason="the emulator lacks it")


def push_out():
    """Use more than the card holds, which evicts all that may be evicted."""
    for each in [torch.ones(2 * UNIT, dtype=torch.uint8, device="cuda") for _ in range(16)]:
        each += 1


def fetched(value):
    """A tensor that is on the card and has a host copy, which an unseen write would outdate."""
    tensor = torch.full((UNIT // 4,), value, device="cuda")
    pager.evict([tensor.untyped_storage()])
    assert tensor.sum().item() == value * tensor.numel()
    assert not pager.is_out(tensor.untyped_storage())
    return tensor


@pytest.fixture(autouse=True)
def small_card(repeatable):
    with tt.paging(gpu_memory=12 * UNIT):
        yield


def test_an_address_holds_its_page_for_as_long_as_it_is_kept():
    tensor = fetched(1.0)
    address = tensor.data_ptr() + 4
    push_out()
    assert address == tensor.data_ptr() + 4
    del address
    push_out()
    assert pager.is_out(tensor.untyped_storage())


@pytest.mark.emulator
def test_a_write_through_an_address_is_kept():
    tensor = fetched(1.0)
    ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)
    push_out()
    assert pager.is_out(tensor.untyped_storage()) and not tensor.any()


@pytest.mark.parametrize(
    "export",
    [lambda x: to_dlpack(x), lambda x: x.__dlpack__(), lambda x: x.__cuda_array_interface__],
    ids=["to_dlpack", "dlpack", "cuda_array_interface"],
)
def test_an_exported_tensor_never_moves(export):
    tensor = fetched(1.0)
    export(tensor)
    address = int(tensor.data_ptr())
    push_out()
    assert tensor.data_ptr() == address


def test_the_error_names_what_cannot_be_paged():
    exported = []
    with pytest.raises(torch.OutOfMemoryError) as caught:
        for _ in range(8):
            exported.append(to_dlpack(torch.ones(UNIT // 2, device="cuda")))
            torch.ones(UNIT // 4, device="cuda").cumsum(0)
    assert "by DLPack" in caught.value.__notes__[0]


def test_a_custom_operator():
    with torch.library._scoped_library("paging_test", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        tensors = [torch.full((UNIT,), float(i), device="cuda") for i in range(6)]
        doubled = [torch.ops.paging_test.twice(each) for each in tensors]
    assert [each.max().item() for each in doubled] == list(range(0, 12, 2))


def test_a_custom_operator_under_a_transform_and_a_mode():
    with torch.library._scoped_library("paging_test", "FRAGMENT") as library:
        library.define("thrice(Tensor x) -> Tensor")
        library.impl("thrice", lambda x: x * 3, "CompositeImplicitAutograd")
        tensors = [torch.full((UNIT,), float(i), device="cuda") for i in range(6)]

        def total(scale):
            return sum((torch.ops.paging_test.thrice(each) * scale).max() for each in tensors)

        scale = torch.ones((), device="cuda")
        assert torch.func.grad(total)(scale).item() == pytest.approx(45, rel=1e-2)
        assert make_fx(total)(scale)(scale).item() == 45


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.hardware, not_emulated])]
)
def test_torch_compile(backend):
    def train(model):
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        for _ in range(2):
            compiled(torch.ones(64, SIDE, device="cuda")).square().sum().backward()
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
        return [each.grad.cpu() for each in model.parameters()]

    def model():
        torch.manual_seed(0)
        return nn.Sequential(*(x for _ in range(10) for x in (nn.Linear(SIDE, SIDE), nn.GELU())))

    paged = train(model().cuda())
    plain = model()
    for _ in range(2):
        plain(torch.ones(64, SIDE)).square().sum().backward()
    for got, parameter in zip(paged, plain.parameters(), strict=True):
        torch.testing.assert_close(got, parameter.grad, rtol=1e-3, atol=1e-4)


def test_a_collective_keeps_its_operands_still(tmp_path):
    distributed = torch.distributed
    backend = "nccl" if REAL and not REHEARSAL else "gloo"
    distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        tensor, gathered = fetched(3.0), fetched(0.0)
        pager.evict([tensor.untyped_storage()])
        work = distributed.all_gather_into_tensor(gathered, tensor, async_op=True)
        push_out()
        work.wait()
        assert not pager.is_out(gathered.untyped_storage()) and gathered.min().item() == 3
        model = nn.Sequential(*(nn.Linear(SIDE // 2, SIDE // 2) for _ in range(8))).cuda()
        nn.parallel.DistributedDataParallel(model)(torch.ones(SIDE // 2).cuda()).sum().backward()
        push_out()
        assert model[-1].bias.grad.min().item() == 1
    finally:
        distributed.destroy_process_group()


@pytest.mark.hardware
@not_emulated
def test_a_cuda_graph_keeps_its_addresses():
    source, weight = fetched(1.0), fetched(2.0)
    pager.evict([weight.untyped_storage()])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = torch.nn.functional.dropout(source * weight, 1e-12)
    push_out()
    source.fill_(5)
    push_out()
    graph.replay()
    assert result.max().item() == 10


@pytest.mark.hardware
def test_cupy_shares_a_tensor():
    cupy = pytest.importorskip("cupy")
    tensor = fetched(1.0)
    shared = cupy.from_dlpack(tensor)
    push_out()
    shared += 1
    cupy.cuda.Device().synchronize()
    assert tensor.min().item() == 2


@pytest.mark.hardware
@not_emulated
def test_sparse_and_nested_tensors():
    dense = torch.eye(SIDE // 2, device="cuda") * 2
    sparse = [dense.to_sparse(), dense.to_sparse_csr()]
    nested = torch.nested.nested_tensor([dense, dense[1:]])
    push_out()
    assert all(torch.equal(each @ dense, dense * 2) for each in sparse)
    assert torch.equal((nested * 2)[0], dense * 2)


@pytest.mark.hardware
def test_a_convolution_keeps_its_algorithm_on_a_full_card():
    x, weight = torch.randn(32, 256, 32, 32, device="cuda"), torch.randn(256, 256, 5, 5).cuda()
    expected = nn.functional.conv2d(x, weight).cpu()
    for spare in range(0, 64, 8):
        torch.cuda.empty_cache()
        free = 12 * UNIT - torch.cuda.memory_reserved() - expected.nbytes - (spare << 20)
        with pager.never():
            filler = torch.empty(max(0, free - (40 << 20)), dtype=torch.uint8, device="cuda")
        assert torch.equal(nn.functional.conv2d(x, weight).cpu(), expected)
        del filler


EXTENSION = """
#include <ATen/ops/add.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/utils/pybind.h>

// Takes an address, allocates more than is free, and only then writes through the address.
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("clear_late", [](at::Tensor tensor, int64_t count) {
    float* address = tensor.data_ptr<float>();
    at::Tensor scratch = at::empty({count}, tensor.options());
    std::fill_n(address, tensor.numel(), 0.f);
  });
}
"""


@pytest.mark.emulator
def test_an_extension_keeps_its_arguments_still(tmp_path):
    extension = torch.utils.cpp_extension.load_inline(
        "paging_extension",
        EXTENSION,
        extra_cflags=["-O0"],
        build_directory=str(tmp_path),
        no_implicit_headers=True,
    )
    tensor = fetched(1.0)
    others = [torch.ones(UNIT // 4, device="cuda") for _ in range(8)]
    extension.clear_late(tensor, 10 * UNIT // 4)
    push_out()
    assert pager.is_out(tensor.untyped_storage()) and not tensor.any()
    assert all(each.all() for each in others)
