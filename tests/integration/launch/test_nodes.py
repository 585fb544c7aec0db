"""What a rank needs from its node: a reachable address, enough open files, and workers that free their garbage."""

import gc
import io
import os
import resource
import subprocess
import sys
import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import tifffile

from dinotrain.cli.entry import main
from dinotrain.data.decode.images import decode
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.loader import Workers, prefetch
from dinotrain.resolve.training import load_config
from dinotrain.train.monitor.monitor import with_synchronised_gc
from dinotrain.train.setup import run_training
from dinotrain.utils.parallel import in_processes
from tests.support.paths import ROOT
from tests.support.processes import torchrun, wait_until
from tests.support.run_outputs import losses
from tests.support.slurm_cluster import obstacle

ALL_REDUCE = """
import torch
from dinotrain.distributed.calls import on_all_ranks
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World, background_group
with process_group(world := World.from_environment(), torch.device("cpu"), timeout_s=0):
    print(on_all_ranks(lambda: world.rank), on_all_ranks(lambda: world.rank, background_group()))
"""


@pytest.mark.slow
def test_nodes_whose_own_names_resolve_to_loopback_connect(tmp_path):
    """Each is a namespace with Debian's /etc/hosts, a link to the other, and an interface that leads nowhere."""
    if reason := obstacle():
        pytest.skip(reason)
    with ExitStack() as held:

        def start(*command, **options):
            process = held.enter_context(subprocess.Popen(list(map(str, command)), text=True, **options))
            held.callback(process.kill)
            return process

        holders = [start("unshare", "--net", "--uts", "--mount", "sleep", "infinity").pid for _ in range(2)]
        wait_until(lambda: all(Path(f"/proc/{pid}/comm").read_text() == "sleep\n" for pid in holders), "namespaces")
        enter = [["nsenter", f"--target={pid}", "--net", "--uts", "--mount", f"--wd={ROOT}"] for pid in holders]
        for number in range(2):
            (hosts := tmp_path / f"hosts{number}").write_text(
                f"127.0.0.1 localhost\n127.0.1.1 node{number}\n10.0.0.{2 - number} node{1 - number}\n"
            )
            script = f"""
                hostname node{number}; mount --bind {hosts} /etc/hosts; ip link set lo up
                ip link add name idle type veth peer name end; ip address add 10.9.{number}.1/24 dev idle
                ip link set idle up; ip link set end up
                {f"ip link add name link0 type veth peer name link1 netns {holders[1]}" * (number == 0)}
                ip address add 10.0.0.{1 + number}/24 dev link{number}; ip link set link{number} up
            """
            subprocess.run([*enter[number], "sh", "-ec", script], check=True)
        common = {key: value for key, value in os.environ.items() if key != "GLOO_SOCKET_IFNAME"}
        common |= {"MASTER_ADDR": "node0", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        ranks = [
            start(*into, sys.executable, "-c", ALL_REDUCE, env=common | {"RANK": str(rank)}, stdout=subprocess.PIPE)
            for rank, into in enumerate(enter)
        ]
        assert [rank.communicate(timeout=200)[0].splitlines()[-1:] for rank in ranks] == [["[0, 1] [0, 1]"]] * 2


def test_an_interface_that_the_user_names_wins(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    assert "absent0" in torchrun(2, "--no-python", sys.executable, "-c", ALL_REDUCE, fails=True)


@pytest.fixture
def shards_and_few_free_files(photos, tmp_path):
    """24 shards, for a process whose sockets have used up nearly all of its soft limit."""
    assert main(["pack", f"data.path={photos}", f"out={tmp_path / 'shards'}", "images_per_shard=1", "workers=1"]) == 0
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as held:
        held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        highest = max(int(path.name) for path in Path("/proc/self/fd").iterdir())
        while (last := held.enter_context(Path(os.devnull).open()).fileno()) < highest:
            pass
        resource.setrlimit(resource.RLIMIT_NOFILE, (last + 16, limits[1]))
        yield tmp_path / "shards"


def test_a_command_is_not_held_to_the_soft_limit_on_open_files(shards_and_few_free_files, capsys):
    assert main(["stats", f"data.path={shards_and_few_free_files}", "workers=1"]) == 0
    assert "Too many open files" not in capsys.readouterr().err


def test_a_launched_rank_is_not_held_to_it_either(shards_and_few_free_files, overrides_for, tmp_path):
    run_training(load_config(overrides_for("run", f"data.path={shards_and_few_free_files}", "data.workers=1")))
    assert len(losses(tmp_path / "run")) == 6


def tiffs_left_in_memory(number):
    tifffile.imwrite(file := io.BytesIO(), np.zeros((8, 8), np.uint16))
    for _ in range(300):
        decode(file.getvalue(), Decoding(3))
    return sum(type(one) is tifffile.TiffFile for one in gc.get_objects())


@pytest.mark.parametrize("workers", [0, 1])
def test_decoded_tiffs_are_freed_between_the_collections_of_a_job(workers):
    (left,) = with_synchronised_gc(prefetch(tiffs_left_in_memory, [0], Workers(workers)))
    assert left < 150


@pytest.mark.parametrize(
    "in_workers",
    [lambda work: prefetch(work, [0, 1], Workers(1)), lambda work: in_processes(work, [0, 1], 2)],
    ids=["loader", "pool"],
)
def test_a_worker_frees_its_own_garbage_and_not_its_parents(in_workers):
    def cycle():
        pass

    def work(number):
        was_on = gc.isenabled()
        gc.collect()
        return was_on, inherited() is not None

    gc.disable()
    try:
        cycle.itself, inherited = cycle, weakref.ref(cycle)
        del cycle
        assert list(in_workers(work)) == [(True, True)] * 2
    finally:
        gc.enable()
