PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

.PHONY: install demo test lint

install: .venv/.installed

# make demo FOLDER=~/pictures LABELS=cat,dog SHAPE=polygon
demo: install
	@exec $(BIN)/boxloop demo $${FOLDER:+"$$FOLDER"} $${LABELS:+--labels "$$LABELS"} $${SHAPE:+--shape "$$SHAPE"}

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PyPI's PyTorch for Linux includes CUDA. With `auto`, uv takes the build for this machine from PyTorch's own index.
.venv/.created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	@echo "Installing PyTorch and boxloop. This takes a few minutes, once."
	@$(UV_INSTALL) --torch-backend auto torch torchvision \
		|| echo "PyTorch's own index failed, so its build from PyPI is installed. On Linux, that adds 4 GB for CUDA."
	@touch $@

.venv/.installed: pyproject.toml | .venv/.created
	$(UV_INSTALL) --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | .venv/.created
	$(UV_INSTALL) --editable '.[dev]'
	@touch $@ .venv/.installed
