"""`make gpu-check` on a node that has PyTorch and the usual libraries, but not ours."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from benchmarks.gpu import check as gpu_check
from tests.support.paths import ROOT

LACKING = ("hydra", "omegaconf", "antlr4", "braceexpand", "submitit", "webdataset", "torchao", "xformers")
LACKING += ("nvidia_cuda_runtime_cu12", "faiss", "imagecodecs", "wandb", "psutil", "dinotrain", "__editable__")
LACKING += ("matplotlib", "sklearn", "scikit_learn")


def run(*command):
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "MAKEFLAGS")}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    return subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture
def python(tmp_path):
    """An environment with links to this one's packages, apart from those that such a node lacks."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "node"], check=True)
    (site,) = (tmp_path / "node").glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(LACKING):
            (site / entry.name).symlink_to(entry)
    return tmp_path / "node/bin/python"


def write_wheel(folder, name, version, *modules):
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
        for module in modules:
            archive.writestr(f"{name}/{module}.py", f"version = {version!r}")
    return path


def test_of_several_wheels_of_a_package_only_the_newest_is_unpacked(tmp_path):
    write_wheel(tmp_path, "small", "0.9", "kept", "dropped")
    write_wheel(tmp_path, "small", "0.10", "kept")
    code = "import pkgutil, small.kept; print(small.kept.version, len(list(pkgutil.iter_modules(small.__path__))))"
    assert (
        run(sys.executable, "-m", "benchmarks.gpu.offline", "--wheels", tmp_path, "--", "-c", code).stdout == "0.10 1\n"
    )


def test_without_the_wheels_it_names_what_is_missing_and_the_cure(python, tmp_path):
    shown = run("make", "gpu-check", f"PYTHON={python}", f"WHEELS={tmp_path / 'wheels'}").stderr
    assert "lacks hydra-core, omegaconf, antlr4-python3-runtime, braceexpand. Run `make gpu-wheels`" in shown
    assert "Traceback" not in shown


@pytest.mark.slow
def test_with_the_wheels_it_runs_and_installs_nothing(python, tmp_path):
    wheels, report = tmp_path / "wheels", tmp_path / "report.json"
    wheels.mkdir()
    own = write_wheel(wheels, "mine", "1.0", "module")
    gathered = run("make", "gpu-wheels", f"PYTHON={sys.executable}", f"WHEELS={wheels}")
    assert gathered.returncode == 0, gathered.stderr
    assert own.exists()
    written = {path: path.stat().st_mtime_ns for path in wheels.iterdir()}
    assert run("make", "gpu-wheels", f"PYTHON={sys.executable}", f"WHEELS={wheels}").returncode == 0
    assert {path: path.stat().st_mtime_ns for path in wheels.iterdir()} == written
    assert {path.stem.split("-")[-2] for path in wheels.iterdir()} <= {"none", "abi3"}  # they suit any Python
    run("make", "gpu-check", f"PYTHON={python}", f"WHEELS={wheels}", f"ARGS=--out {report}")
    assert json.loads(report.read_text())["versions"]["xformers"] == "0.0.35"

    offline = python, "-m", "benchmarks.gpu.offline", "--wheels", wheels, "--"
    code = "from benchmarks.gpu.check import *; print(uncollected(['-m', 'gpu']), len(collect_tests(['-m', 'gpu'])))"
    assert run(*offline, "-c", code).stdout == f"[] {len(gpu_check.collect_tests(['-m', 'gpu']))}\n"
    files = "tests/integration/test_on_device.py", "tests/unit/kernels/test_attention.py"
    done = run(*offline, "-m", "pytest", "-m", "not gpu", "-k", "takes_up_gram or xformers", *files)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
    assert run(*offline, "-c", "import psutil").returncode == 0  # jobs on several nodes need it
    assert "No module named 'hydra'" in run(python, "-c", "import hydra").stderr


def test_a_file_of_gpu_tests_that_does_not_import_is_a_problem(tmp_path, monkeypatch):
    (tmp_path / "test_a.py").write_text("import absent\ndef test_it(photos, device): ...\n")
    (tmp_path / "test_b.py").write_text("import absent\ndef test_it(): ...\n")
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    found = gpu_check.uncollected([str(tmp_path)])
    assert found == ["test_a.py was not checked: ModuleNotFoundError: No module named 'absent'"]
