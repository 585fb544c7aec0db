# Without PYTHON, the targets make and fill .venv. With it, they use that environment as it is:
#   make test PYTHON=/path/to/env/bin/python
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
WHEELS ?= .gpu-wheels
ifeq ($(PYTHON),)
PY := $(VENV)/bin/python
INSTALLED := $(VENV)/.installed
else
PY := $(PYTHON)
endif

.PHONY: help install demo test test-integration test-slow test-oldest lint settings plan launch bench bench-commands bench-peer gpu-compile gpu-check gpu-wheels reproduce

help:
	@echo "make demo         train a tiny DINOv3 on the shipped images [ARGS='key=value ...']"
	@echo "make test         run the quick tests"
	@echo "make test-integration  run whole commands, several ranks, signals and outages"
	@echo "make test-slow    run the tests that compile, install or need SLURM"
	@echo "make test-oldest  train, shard, save and resume on the lowest torch allowed, in $(OLDEST_VENV)"
	@echo "make lint         run ruff and mypy, and check that imports point one way"
	@echo "make settings     write docs/reference/settings.md anew from the dataclasses"
	@echo "make launch       submit to SLURM: RECIPE=... NODES=... [DATA=... CLUSTER=... CONF=... ARGS=... DRY=1 SMOKE=1 AFTER=<job>]"
	@echo "make plan         with the same variables, only show batch, memory and time"
	@echo "make bench        measure speed and memory [RECIPE=... SUITE=... GPUS=... NODES=... ARGS=...]; ARGS=--help lists the suites"
	@echo "make bench-commands  time each command, function and data source beside a plain program [ARGS=--help]"
	@echo "make reproduce    run the papers' claims as experiments [CLAIM=... SCALE=imagenet ARGS=--help]"
	@echo "make gpu-compile  compile the CUDA step for H100 and A100 with no GPU, and write gpu-compile.json [ARGS=--help]"
	@echo "make gpu-check    run the GPU tests and a short benchmark, and write gpu-check.json"
	@echo "make gpu-wheels   gather into $(WHEELS) what gpu-check needs on a node without a network"
	@echo "make install      only set up $(VENV); PYTHON=... uses an environment of your own instead"

$(VENV)/.installed: setup.cfg
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --editable ".[test,lint,float8]"
	touch $@

install: $(INSTALLED)

demo: $(INSTALLED)
	"$(PY)" -m dinotrain train recipe=demo $(ARGS)

test: $(INSTALLED)
	"$(PY)" -m pytest --numprocesses=2 --dist=loadfile -m "not slow" tests/unit $(ARGS)

test-integration: $(INSTALLED)
	"$(PY)" -m pytest --numprocesses=2 --dist=loadfile -m "not slow" tests/integration $(ARGS)

test-slow: $(INSTALLED)
	"$(PY)" -m pytest --numprocesses=2 --dist=load -m slow $(ARGS)

# The lower bounds of torch and torchvision in setup.cfg become pins.
$(OLDEST_VENV)/.installed: setup.cfg
	python3 -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --editable ".[test,float8]" \
		$$(sed -En 's/^ +(torch|torchvision)>=/\1==/p' setup.cfg)
	touch $@

OLDEST_TESTS = $(addprefix tests/unit/kernels/,test_kernels.py test_float8.py) tests/unit/train/test_reference.py \
	tests/unit/train/test_fast_path.py::test_compiled_on_the_cpu \
	tests/integration/benchmarks/test_gpu_compile.py::test_the_main_steps_compile_with_an_older_torch \
	$(addprefix tests/integration/train/,test_checkpoints.py test_distributed.py test_float8_path.py test_signals.py)
test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/python -m pytest --numprocesses=2 --dist=loadfile -k "not killed_at_random" \
		$(OLDEST_TESTS) $(ARGS)

lint: $(INSTALLED)
	"$(PY)" -m ruff check .
	"$(PY)" -m ruff format --check .
	"$(PY)" -m mypy
	"$(PY)" -c "from importlinter.cli import lint_imports_command; lint_imports_command()" --no-cache

settings: $(INSTALLED)
	"$(PY)" -c "from dinotrain.cli.listing import settings_page; print(settings_page(), end='')" > docs/reference/settings.md

# Paths reach the command through the environment and unexpanded, so that neither make nor the shell reads them.
unexport DATA CONF
plan launch bench: export JOB_DATA := $(value DATA)
plan launch bench: export JOB_CONF := $(value CONF)
is_set = $(filter-out 0 no false,$(1))
DRY_FLAG = $(if $(call is_set,$(DRY)),--dry)
DATA_OVERRIDE = $${JOB_DATA:+"data.path=$$JOB_DATA"}
CLUSTER_OVERRIDES = $(if $(CLUSTER),cluster=$(CLUSTER)) $(if $(NODES),cluster.nodes=$(NODES)) \
	$(if $(AFTER),cluster.after=$(AFTER)) $${JOB_CONF:+"--config-dir=$$JOB_CONF"}
plan launch: $(INSTALLED)
	@"$(PY)" -m dinotrain $@ $(if $(RECIPE),recipe=$(RECIPE)) $(CLUSTER_OVERRIDES) $(DATA_OVERRIDE) \
		$(if $(filter launch,$@),$(DRY_FLAG) $(if $(call is_set,$(SMOKE)),--smoke)) $(ARGS)

SUITE ?= throughput
BENCHMARK = $(if $(NODES),-m benchmarks.speed.scaling $(CLUSTER_OVERRIDES),$(if $(GPUS),-m torch.distributed.run \
	--nproc-per-node $(GPUS)) -m benchmarks --suite $(SUITE))
bench: $(INSTALLED)
	@"$(PY)" $(BENCHMARK) $(DRY_FLAG) recipe=$(or $(RECIPE),dinov3_vits16) $(DATA_OVERRIDE) $(ARGS)

bench-commands: $(INSTALLED)
	@"$(PY)" -m benchmarks.speed.commands $(ARGS)

# The peer is AGPL, so it gets an environment of its own.
.venv-peer/.installed:
	python3 -m venv .venv-peer
	.venv-peer/bin/python -m pip install "lightly-train==0.18.*"
	touch $@

bench-peer: .venv-peer/.installed
	$(MAKE) bench SUITE=peer

reproduce: $(INSTALLED)
	"$(PY)" -m benchmarks.quality.reproduce $(CLAIM) $(if $(SCALE),--scale $(SCALE)) $(ARGS)

gpu-compile: $(INSTALLED)
	"$(PY)" -m benchmarks.gpu.compile $(ARGS)

# Installs nothing, because GPU nodes often have no network: it takes PYTHON, else .venv if that exists, else python3.
ANY_PYTHON = $(or $(PYTHON),$(wildcard $(VENV)/bin/python),python3)
gpu-check:
	"$(ANY_PYTHON)" -m benchmarks.gpu.offline --wheels "$(WHEELS)" -- -m benchmarks.gpu.check $(ARGS)

# What a node with PyTorch usually lacks. Each wheel suits any Python that we allow.
# The folder may be the user's own; with --find-links, pip keeps a wheel there that it would otherwise build anew.
gpu-wheels:
	mkdir -p "$(WHEELS)"
	"$(ANY_PYTHON)" -m pip wheel --no-deps --wheel-dir "$(WHEELS)" --find-links "$(WHEELS)" \
		hydra-core==1.3.8 omegaconf==2.3.1 antlr4-python3-runtime==4.9.3 braceexpand "submitit>=1.5.4,<2" \
		cloudpickle psutil webdataset "torchao>=0.18" xformers==0.0.35 nvidia-cuda-runtime-cu12
