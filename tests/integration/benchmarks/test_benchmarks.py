"""That the benchmarks run and count correctly. No test asserts a speed."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu import check as gpu_check
from benchmarks.speed.request import Request, run_python
from dinotrain.resolve.training import load_config
from dinotrain.train.infra.flops import flops_per_image, patch_tokens
from tests.support.paths import ROOT
from tests.support.processes import torchrun
from tests.support.toy import toy_overrides


@pytest.mark.parametrize(
    ("overrides", "tflop"),
    [
        (["recipe=dinov3_vits16", "model.registers=0"], 3.65),
        (["recipe=dinov3_vitl16"], 74),
        (["recipe=dinov3_7b"], 486),
    ],
)
def test_flops_of_a_micro_batch_are_those_counted_for_the_official_step(overrides, tflop):
    config = load_config(overrides)
    assert flops_per_image(config) * config.batch.micro / 1e12 == pytest.approx(tflop, rel=0.01)


def test_patch_tokens_of_a_7b_step():
    assert patch_tokens(load_config(["recipe=dinov3_7b"])) * 4096 == 3_702_784


def test_a_rank_gets_one_micro_batch_unless_the_batch_is_given():
    sizes = [
        Request(["recipe=dinov3_vitl16", *overrides]).config(2).batch.size
        for overrides in ([], ["batch.micro=24"], ["batch.size=256"])
    ]
    assert sizes == [128, 48, 256]


def test_a_process_that_hangs_is_stopped():
    assert "ran out of time" in run_python(["-c", "import time; time.sleep(600)"], 0.2)


def test_outcomes_survive_a_later_crash(tmp_path, monkeypatch):
    source = "import os\ndef test_a(): assert 1\ndef test_b(): assert 6 == 7\ndef test_c(): os._exit(3)\n"
    (tmp_path / "test_three.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    results = gpu_check.run_tests([str(tmp_path / "test_three.py")], tmp_path / "log", 600)
    assert [result["outcome"] for result in results.values()] == ["unfinished", "passed", "failed"]
    assert "6 == 7" in results["test_three.py::test_b"]["detail"]


@pytest.mark.slow
def test_gpu_check_goes_on_past_a_failure(photos, tmp_path):
    passing, missing = (
        "tests/unit/eval/test_knn.py::test_held_out_images_do_not_vote",
        "tests/unit/eval/test_knn.py::test_absent",
    )
    assert passing in gpu_check.collect_tests(["tests/unit/eval/test_knn.py"])
    overrides = toy_overrides("dinov3_vits16", "compute.compile=false")
    requests = {"bad": Request([*overrides, "data.path=nowhere"]), "good": Request([*overrides, f"data.path={photos}"])}
    parts = gpu_check.plan_parts(gpu_check.split_tests([missing, passing]), requests, tmp_path)
    results = gpu_check.check(parts, 900, lambda results: None)
    assert results["tests"][passing]["outcome"] == "passed"
    assert [problem.split(": ")[0] for problem in gpu_check.problems(results)] == [missing, "bad"]
    good = results["measurements"]["good"]
    assert good["images_per_s"] * good["step_s"] == pytest.approx(8)
    assert list(good["phase_s"]) == ["data", "colour", "teacher", "student", "update"]


def test_gpu_check_runs_cheap_tests_first_and_sharding_before_training(tmp_path):
    compiled, demo = (
        "tests/integration/train/test_tuned_path.py::test_the_kernels_compiled",
        "tests/integration/train/test_demo.py::test_it",
    )
    sharded, kernel = (
        "tests/integration/train/test_sharded_on_device.py::test_it",
        "tests/unit/kernels/test_kernels.py::test_a_float8_layer",
    )
    tests = gpu_check.split_tests([compiled, demo, sharded, kernel])
    assert list(tests.values()) == [[kernel], [sharded], [demo, compiled]]
    assert list(gpu_check.plan_parts(tests, gpu_check.MEASUREMENTS, tmp_path)) == [*tests, *gpu_check.MEASUREMENTS]


def test_gpu_check_caps_each_part_and_has_written_the_earlier_ones_when_it_is_killed():
    limits, written = [], []

    def hang(seconds):
        limits.append(seconds)
        return {"measurements": {"hung": {"error": run_python(["-c", "import time; time.sleep(600)"], seconds)}}}

    def interrupt(seconds):
        raise KeyboardInterrupt

    parts = {"hung": gpu_check.Part(0.001, hang), "killed": gpu_check.Part(1, interrupt)}
    with pytest.raises(KeyboardInterrupt):
        gpu_check.check(parts, 100, lambda results: written.append(gpu_check.problems(results)))
    assert limits == [pytest.approx(0.1)]
    assert written == [
        ["hung: has not run", "killed: has not run"],
        ["hung: ran out of time after 0 s", "killed: has not run"],
    ]


def test_gpu_check_without_a_gpu_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "benchmarks.gpu.check", "--out", tmp_path / "report.json"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["card"] is None and report["versions"]["torch"]
    assert "no CUDA device" in report["problems"][0]


def bench(tmp_path, suite, *overrides):
    out = tmp_path / "bench.json"
    overrides = [
        override for override in toy_overrides("dinov3_vits16", *overrides) if not override.startswith("batch.size")
    ]
    return ["-m", "benchmarks", "--suite", suite, "--steps", "1", "--out", str(out), *overrides], out


def bench_rows(tmp_path, suite, *overrides):
    arguments, out = bench(tmp_path, suite, *overrides)
    assert run_python(arguments, 900) is None
    return json.loads(out.read_text())["rows"]


def test_the_loader_suite_compares_with_bare_decoding(tmp_path, photos):
    rows = bench_rows(tmp_path, "loader", f"data.path={photos}")
    assert list(rows) == ["bare decoding", "dinotrain's worker", "plain worker"]
    assert rows["bare decoding"]["times_decoding"] == 1


@pytest.mark.slow
def test_the_rank_suite_is_labelled_and_reports_its_fake_collectives(tmp_path):
    ((label, row),) = bench_rows(tmp_path, "rank").items()
    assert label == "1 rank of 256, no communication"
    assert (row["ranks"], row["images_per_rank"]) == (256, 4) and row["stand_in_s"] > 0


@pytest.mark.slow
def test_the_plain_baseline_trains(tmp_path):
    assert [row["timed_steps"] for row in bench_rows(tmp_path, "baseline").values()] == [1, 1]


@pytest.mark.slow
def test_throughput_under_torchrun(tmp_path):
    arguments, out = bench(tmp_path, "throughput")
    assert torchrun(2, *arguments).count("images/s") == 1
    assert json.loads(out.read_text())["rows"]["default"]["ranks"] == 2


def test_targets_are_reported_as_far_as_they_were_measured():
    rows = {"dinov3_vitl16": {"images_per_s": 300}, "dinov3_vitl16_plain": {"images_per_s": 120}}
    rows |= {"ibot_vits16": {"images_per_s": 900}, "ibot_vits16_plain": {"error": "out of memory"}}
    assert list(gpu_check.targets(rows).values()) == [300, 2.5]
