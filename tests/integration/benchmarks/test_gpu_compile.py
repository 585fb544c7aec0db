"""The CUDA step, compiled to machine code with no GPU, is held to its budgets."""

import json
import textwrap

import pytest
import torch

from benchmarks.gpu.compile.__main__ import report
from benchmarks.gpu.compile.cases import BUDGETS, CASES, IN_CI, problems
from benchmarks.gpu.compile.cost_model import Call, total
from tests.support.paths import ROOT

SMALL = "two_blocks/dino/1"
PLANTER = """
from benchmarks.gpu.compile import record
from dinotrain.models.vit import ViT

run_blocks = ViT._run_blocks

def planted(*arguments):
    x = run_blocks(*arguments)
{}
    return x

ViT._run_blocks = planted
record.main()
"""


def with_planted(*lines):
    return problems(SMALL, CASES[SMALL].run(["-c", PLANTER.format(textwrap.indent("\n".join(lines), "    "))]))


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_CI)
def test_two_blocks_keep_to_their_budgets(name):
    trace = CASES[name].run()
    assert name in BUDGETS and not problems(name, trace), report(name, trace, with_kernels=True)
    if CASES[name].embeds:
        assert trace["cubins"] > 10 and trace["parts"]["encoder's blocks: attention"]["launches"] == 2
    else:
        assert trace["cubins"] > 50 and trace["parts"]["student blocks, backward: attention"]["launches"]
        assert trace["diagnostics"]["launches"]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ >= "2.14", reason="the budgets cover this version")
@pytest.mark.parametrize("name", ["dinov3_vitl16/1", "dinov3_vitl16/8/float8", "dinov3_7b/256"])
def test_the_main_steps_compile_with_an_older_torch(name):
    assert not problems("unbudgeted", CASES[f"two_blocks/{name}"].run())


@pytest.mark.slow
def test_a_wait_between_the_batches_of_embed_is_found():
    program = "from benchmarks.gpu.compile import record; record.pipeline.BATCHES_AHEAD = 0; record.main()"
    (problem, *_) = problems("two_blocks/embed", CASES["two_blocks/embed"].run(["-c", program]))
    assert "the host waits for synchronize" in problem


@pytest.mark.slow
def test_a_planted_read_is_found():
    (problem,) = with_planted("x.sum().item()")
    assert "the step reads a value from the GPU" in problem


@pytest.mark.slow
def test_a_planted_copy_to_the_host_and_an_extra_pass_are_found():
    found = "\n".join(with_planted("x[0, 0].detach().cpu()", "arguments[1].detach().sum(-1)"))
    assert "the host waits for aten::_to_copy" in found
    assert "launches is" in found and "gb_outside_products is" in found


def test_the_committed_report_has_every_case_within_its_budget():
    cases = json.loads((ROOT / "benchmarks/results/gpu-compile.json").read_text())["cases"]
    assert list(cases) == list(CASES)
    assert not [problem for name, trace in cases.items() for problem in problems(name, trace)]


def test_only_spills_in_blocks_and_new_graphs_are_problems():
    spills = ["augmentation: blur", "student blocks, backward: norm"]
    trace = total([]) | {"peak_memory_mib": 0, "waits": [], "spills": spills, "new_graphs": 2}
    assert problems("unbudgeted", trace) == [
        "student blocks, backward: norm spills registers",
        "a step with known shapes compiled 2 new graphs",
    ]


def test_a_call_takes_as_long_as_its_slowest_resource():
    calls = [
        Call("", "aten::mm", 1, 10**6, 650 * 10**9, ""),  # 1 ms of arithmetic
        Call("", "triton_add", 1, 52 * 10**8, 0, ""),  # 2 ms of memory
        Call("", "aten::_foreach_add_", 2000, 0, 0, ""),  # 4 ms of launching
        Call("", "c10d::allreduce_", 1, 10**12, 0, ""),
    ]
    assert total(calls) == {"launches": 2003, "gb_outside_products": 5.2, "tflop": 0.65, "modelled_ms": 7.0}
