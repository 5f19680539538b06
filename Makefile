# Each target sets up the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
PYTEST = -m pytest -q -n 2
# Compiling whole packages doubles the time of an install. Python compiles what it imports, and must keep that.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench bench-t5 test-loggers test-versions test-oldest test-newest test-ecosystem

demo: $(VENV)/.package
	$(BIN)/nanguard demo

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python $(PYTEST)

# It runs on CUDA where there is one. `make bench ARGS="--device cpu"` overrides that.
bench: $(VENV)/.bench
	for name in steps loops interfaces parts memory device outcomes samples scanning dashboard; do $(BIN)/python -m benchmarks.$$name $(ARGS) || exit 1; done

bench-t5: $(VENV)/.test
	$(BIN)/python -m benchmarks.flan_t5 $(ARGS)

# Weights & Biases offline, and MLflow on files. They are heavy, so CI leaves them out.
test-loggers: $(VENV)/.test
	$(INSTALL) --upgrade --target .venvs/loggers wandb mlflow-skinny
	PYTHONPATH=.venvs/loggers $(BIN)/python -m pytest -q tests/adapters/lightning/test_loggers.py

# The ends of the ranges in pyproject.toml. They download gigabytes, so CI leaves them out.
test-versions: test-oldest test-newest

test-oldest: PINS = torch==2.6.0 lightning==2.5.0.post0 pytorch-lightning==2.5.0.post0 torchmetrics==1.6.0 \
	tensorboard==2.14.0 six "protobuf<5" "setuptools<81" werkzeug==2.2.0 fsspec==2024.6.0 numpy==1.24.0 psutil==5.9.4 pydantic==2.7.0 torchao==0.10.0 "jsonargparse<4.38" "rich<14" \
	transformers==4.47.0 accelerate==1.0.0 peft==0.14.0
test-newest: PINS = --upgrade torch lightning pytorch-lightning torchmetrics tensorboard transformers accelerate peft
test-oldest test-newest: test-%:
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/python -m pip install --quiet $(PINS) --editable ".[test]"
	.venvs/$*/bin/python $(PYTEST)

# Other libraries' models, trained through their own APIs. The environment takes 2 GB, so CI leaves it out.
test-ecosystem: .venvs/ecosystem/.installed
	.venvs/ecosystem/bin/python -m pytest -q -o addopts=--strict-markers ecosystem $(ARGS)

.venvs/ecosystem/.installed: ecosystem/requirements.txt pyproject.toml
	$(PYTHON) -m venv .venvs/ecosystem
	.venvs/ecosystem/bin/python -m pip install --quiet --disable-pip-version-check torch==2.13.0
	.venvs/ecosystem/bin/python -m pip install --quiet --disable-pip-version-check --requirement $< --editable .
	touch $@

$(VENV)/.package: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt torch==2.13.0
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

$(VENV)/.test: $(VENV)/.package
	$(INSTALL) --constraint constraints.txt --editable ".[test,lint]"
	touch $@

# arc-training is AGPL. It is installed to be measured, and nothing else uses it.
$(VENV)/.bench: $(VENV)/.test
	$(INSTALL) --constraint constraints.txt arc-training==5.2.0.post1 scikit-learn
	touch $@
