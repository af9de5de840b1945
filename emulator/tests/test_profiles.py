"""Imitating a card from its saved figures."""

import json

import pytest
from test_command import assert_one_line, emulate, script

PROFILE = {
    "format": 1,
    "name": "A card",
    "memory": 1 << 31,
    "context_memory": 1 << 20,
    "bandwidth": 1e6,
    "registering_rate": 1e6,
    "copy_latency": 0.05,
    "kernel_latency": 0.04,
    "allocation_latency": 0,
    "pinning_latency": 0,
    "errors": {
        "out_of_memory": "Full. Tried to allocate 4096.00 GiB. Sorry.",
        "not_implemented": "No such kernel",
        "configuration": "Too wide",
    },
}


def test_its_figures_and_texts(tmp_path):
    (path := tmp_path / "card.json").write_text(json.dumps(PROFILE), encoding="utf-8-sig")
    program = script("""
        import time, pytest, torch, trimtab_emulator as emulator

        def seconds(work):
            start = time.monotonic()
            work()
            torch.cuda.synchronize()
            return time.monotonic() - start

        assert torch.cuda.get_device_properties(0).total_memory == 1 << 30
        x = torch.ones(30_000, dtype=torch.uint8)
        there = x.cuda()
        assert seconds(there.neg_) >= 0.04 and seconds(x.cuda) >= 0.08
        register = torch.cuda.cudart().cudaHostRegister
        assert seconds(lambda: register(x.data_ptr(), x.nbytes, 0)) >= 0.03
        with pytest.raises(torch.OutOfMemoryError, match="Full. Tried to allocate 4.00 GiB. Sorry"):
            torch.empty(1 << 30, device="cuda")
        for kind, text in [("not_implemented", "No such kernel"), ("configuration", "Too wide")]:
            emulator.fail_kernels(0, kind)
            with pytest.raises(RuntimeError, match=text):
                there.neg_()
    """)
    result = emulate("--like", str(path), "--memory", "1GiB", *program)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 2}, "no profile of format 1"),
        ({"memory": "much"}, "memory must be a number"),
        ({"copy_latency": float("nan")}, "copy_latency must be a number"),
        ({"bandwidth": 0}, "at least one byte"),
        ({"colour": 1}, "colour"),
        ({"errors": {"odd": ""}}, "errors must give texts"),
        ({"errors": []}, "errors must give texts"),
    ],
)
def test_a_bad_file_is_refused(change, words, tmp_path):
    (path := tmp_path / "card.json").write_text(json.dumps(PROFILE | change))
    assert_one_line(emulate("--like", str(path), "--", "true"), 2, words)
