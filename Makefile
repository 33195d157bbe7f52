PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := triton,audio,benchmark,bitsandbytes,datasets,gpus,grammar,lm-eval,math,peft,slurm,trl,vision,wandb,wer,dev
# The models are small, so a process for each core does more than threads would.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 8 --dist worksteal

.PHONY: run test test-all lint install

run: install
	$(BIN)/python run.py decoding=beam_hf $(ARGS)

# In both targets, a -m in ARGS replaces the selection.
test: install
	$(PYTEST) -m 'not extended and not slow' $(ARGS)

test-all: $(VENV)/torchao
	$(PYTEST) -m 'not slow' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p decodelab

install: $(VENV)/installed

# Apart from the other extras: transformers imports it whenever it is there, which takes a second and prints warnings.
$(VENV)/torchao: $(VENV)/installed
	$(BIN)/python -m pip install $(PIP_OPTIONS) --constraint constraints.txt torchao
	touch $@

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' \
		|| { echo 'decodelab needs Python 3.11 to 3.13; choose one, as in make PYTHON=python3.12'; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(PIP_OPTIONS) --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@
