PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0

#: The oldest and the newest Python and PyTorch that samebits is for.
MATRIX := python-3.10-torch-2.9.0 python-3.14-torch-2.14.1
CONDA ?= micromamba
#: Holds PyTorch, its libraries and the portable kernels to AVX2.
AVX2 := SAMEBITS_VECTORS=256 ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2

.PHONY: demo quick test test-cuda matrix sweep gpu bench docs reference lint chromium slurm

# The check exits with 1 when it finds a difference, which is what the demo is for.
demo: .venv/demo-installed
	$(BIN)/samebits check examples/digits.py; test $$? -eq 1

quick: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pytest -p suites -m quick -n 2 --dist worksteal

# The first four each leave a core idle for a while, so they run side by side.
test:
	$(MAKE) -j 4 chromium lint docs test-cuda
	$(BIN)/pytest -n 2 --dist worksteal

test-cuda: .venv/dev-installed
	$(BIN)/pytest -n 2 --dist worksteal tests/cuda

matrix: $(MATRIX:%=.matrix/%/installed)
	for each in $(MATRIX); do \
		.matrix/$$each/bin/python -m pip install --quiet --force-reinstall --no-deps . && \
		.matrix/$$each/bin/python -m pytest -p suites -m core -n 2 --dist worksteal || exit 1; \
	done

sweep: export PYTHON_WITH_TORCHVISION := $(CURDIR)/.matrix/vision/bin/python
sweep: .venv/dev-installed .matrix/vision/installed chromium slurm
	$(BIN)/pytest -n 2 --dist worksteal -m 'sweep or every_float'
	$(BIN)/pytest -n 2 --dist worksteal -m sweep tests/cuda

# It uses the Python at hand and installs nothing, so it needs no network.
gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(PYTHON) tools/on_gpu.py

# Start-up is timed with bytecode, as pip installs it, even where PYTHONDONTWRITEBYTECODE is set.
bench: .venv/dev-installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python benchmarks/check_cost.py
	$(BIN)/python benchmarks/search_cost.py
	$(BIN)/python benchmarks/op_cost.py
	$(BIN)/python benchmarks/compare_cost.py
	$(BIN)/python benchmarks/run_cost.py
	$(BIN)/python benchmarks/record_cost.py
	$(BIN)/python benchmarks/portable_speed.py
	$(AVX2) $(BIN)/python benchmarks/portable_speed.py matmul
	$(BIN)/python benchmarks/model_speed.py
	$(AVX2) $(BIN)/python benchmarks/model_speed.py llama convnext lstm gpt cnn mlp
	$(BIN)/python benchmarks/accuracy.py
	$(AVX2) $(BIN)/python benchmarks/accuracy.py
	$(BIN)/python benchmarks/training_speed.py
	$(BIN)/python benchmarks/sharded_speed.py
	$(BIN)/python benchmarks/sharded_traffic.py
	$(BIN)/python benchmarks/framework_speed.py
	$(BIN)/python benchmarks/llm_speed.py
	$(BIN)/python benchmarks/llm_agreement.py
	$(BIN)/python benchmarks/doctor_cost.py

# A broken link or anchor is a warning, and a warning fails the build. Open build/site/index.html.
docs: .venv/dev-installed
	rm -rf build/site
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs . build/site

# The pages that are written from the code. A test fails when one is stale.
reference: .venv/dev-installed
	$(BIN)/python tools/list_commands.py > docs/commands.md
	$(BIN)/python tools/list_names.py > docs/python.md
	$(BIN)/python tools/list_ops.py > docs/ops.md

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src

# For the tests of the HTML report.
chromium:
	command -v chromium || command -v chromium-browser || \
		(apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium fonts-dejavu-core > /dev/null)

slurm:
	command -v slurmctld || \
		(apt-get update -qq && apt-get install -qq --yes --no-install-recommends slurm-wlm munge > /dev/null)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# torchvision works only with the very PyTorch that it was built for.
.matrix/vision/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 '.[portable]' transformers timm diffusers peft scipy
	touch $@

.matrix/%/installed: pyproject.toml
	test -x $(@D)/bin/python || \
		$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=$(word 2,$(subst -, ,$*)) pip
	$(@D)/bin/python -m pip install --quiet torch==$(word 4,$(subst -, ,$*)) '.[portable]' \
		pytest pytest-xdist hypothesis safetensors
	touch $@

.venv/demo-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) scikit-learn --editable .
	touch $@

# pip would compile every file on one core. Some of PyTorch's are for a newer Python, so errors are ignored.
# torchao lies apart, since Transformers would import it in every test.
.venv/dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile $(TORCH) --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/apart torchao
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/|/transformers/models/(?!auto)\w+/' .venv/lib || true
	touch $@
