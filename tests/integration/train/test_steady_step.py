"""The step never waits for the device, compiles only once, and communicates no more than it must."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.speed.pretend import pretend_group, pretend_world
from dinotrain.data.batches import draw_batch, finish_batch
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.ranks import World
from dinotrain.optim.schedules import values_at
from dinotrain.train.infra.runtime import choose_runtime
from dinotrain.train.state import TrainState
from dinotrain.train.step import train_step
from tests.support.steps import batches_for
from tests.support.toy import toy_config

CPU = torch.device("cpu")
RECIPES = {
    "dino": ["dino_vits16"],
    "ibot": ["ibot_vits16"],
    "dinov2": ["dinov2_vitl16"],
    "resnet": ["dino_resnet50", "optim.name=adamw"],  # fused SGD has no kernel for fake tensors
    "dinov3": ["dinov3_7b", "schedule.gram_weight.peak=1", "gram.refresh_every=2", "schedule.local_weight.end=0.5"],
}
MOVING = [
    "schedule.freeze.steps=2",
    "schedule.lr.warmup.steps=3",
    "schedule.temperature={start:0.04,peak:0.07,warmup:{steps:5}}",
]


class Literals(TorchFunctionMode):
    """A tensor made from Python numbers is a blocking copy, and no operator shows it."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            self.waits.append(function.__name__)
        return function(*arguments, **(keywords or {}))


class Operators(TorchDispatchMode):
    """Counts operators, and lists those that move data to the host or make the host wait for a copy."""

    def __init__(self):
        super().__init__()
        self.counts, self.waits = Counter(), []

    def __enter__(self):
        self.literals = Literals(self.waits).__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.literals.__exit__(*error)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        self.counts[operator.name()] += 1
        tensors = [leaf for leaf in tree_leaves((arguments, result)) if isinstance(leaf, torch.Tensor)]
        crosses = len({tensor.device for tensor in tensors}) > 1
        is_upload = (keywords or {}).get("non_blocking") and result.device != CPU
        if (crosses and not is_upload) or operator.name() in ("aten::_local_scalar_dense", "aten::lift_fresh"):
            self.waits.append(operator.name())
        return result


def fake_steps(config, runtime, photos, count):
    """Steps on fake tensors, which have no values to read. Yields each step's results."""
    source, mode = open_source(str(photos), "data.path"), FakeTensorMode(allow_non_fake_inputs=True)
    state = TrainState(config, runtime)
    for step in range(count):
        raws = [draw_batch(config, source, step, micro) for micro in range(config.micro_batches // runtime.world.size)]
        raws = tree_map_only(torch.Tensor, mode.from_tensor, raws)

        def take_step(raws=raws, step=step):
            with mode:
                batches = [finish_batch(raw, config, runtime.device, runtime.dtype, runtime.compile) for raw in raws]
                return train_step(state, batches, values_at(config, step, 24))

        yield take_step


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_reads_nothing_back_from_the_device(name, photos):
    config = toy_config(*RECIPES[name], *MOVING)
    runtime = replace(choose_runtime(config, World(), None), device=torch.device("meta"))
    for take_step in fake_steps(config, runtime, photos, 3):
        with Operators() as seen:
            results = take_step()
        assert seen.counts["aten::_fused_adamw_"] and not seen.waits
        assert {(result.device.type, result.ndim) for result in results.values()} == {("meta", 0)}


def test_the_watcher_sees_each_kind_of_wait():
    with FakeTensorMode():
        on_device = torch.ones(3, device="meta")
        for wait in (on_device.cpu, lambda: torch.ones(3).to("meta"), lambda: torch.tensor([1.0], device="meta")):
            with Operators() as seen:
                wait()
            assert seen.waits
        with pytest.raises(RuntimeError):
            on_device.sum().item()


@pytest.mark.parametrize("name", ["ibot", "dinov3"])
def test_later_steps_and_deeper_blocks_compile_nothing(name, photos):
    """As a GPU runs it: compiled, in bf16, and as one rank of a sharded job."""
    overrides = "compute.compile=true", "compute.precision=bf16", "compute.recompute=selective", "model.depth=4"
    config, world = toy_config(*RECIPES[name], *MOVING, *overrides, "batch.size=16"), pretend_world(2)
    torch.compiler.reset()
    counters.clear()
    with pretend_group(world, CPU), torch.compiler.set_stance(force_backend="aot_eager"):
        graphs = []
        for take_step in fake_steps(config, choose_runtime(config, world, None), photos, 4):
            take_step()
            graphs.append(counters["stats"]["unique_graphs"])
    torch.compiler.reset()
    # Inner and last block for each network; colours for each crop size; the loss, and Sinkhorn's two, for each head.
    assert graphs == [{"ibot": 2 * 2 + 2 + 2, "dinov3": 2 * 3 + 3 + 2 * 3}[name]] * 4


@pytest.mark.parametrize(("keep_mib", "gathers_per_block"), [(1, 2), (0, 4 * 3)])
def test_collectives_of_a_step_with_four_micro_batches(photos, keep_mib, gathers_per_block):
    counts = []
    for depth in (2, 3):
        overrides = f"model.depth={depth}", f"compute.keep_weights_mib={keep_mib}", "batch.size=256"
        config, world = toy_config("dinov3_vitl16", *overrides), pretend_world(16)
        with pretend_group(world, CPU):
            state = TrainState(config, choose_runtime(config, world, None))
            state.initialise()
            batches = batches_for(state, photos, 0)
            with Operators() as seen:
                train_step(state, batches, values_at(config, 0, 24))
        counts.append(seen.counts)
    per_block = {name: count for name, count in (counts[1] - counts[0]).items() if name.startswith("c10d::")}
    # Shards reduce after each micro-batch; nodes only once.
    assert per_block == {
        "c10d::_allgather_base_": gathers_per_block,
        "c10d::_reduce_scatter_base_": 4,
        "c10d::allreduce_": 1,
    }
