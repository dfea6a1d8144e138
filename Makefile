PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST = $(VENV)/oldest
XLA = $(VENV)/xla
HUB_TESTS = tests/common/test_commands.py tests/test_prepare.py

.PHONY: quickstart chat test test-oldest test-xla setup-test

quickstart: $(VENV)/.requirements
	$(BIN)/python train.py configs/quickstart.py

# chat.py reads MINUTES, CORPUS and the rest from the environment, where make puts them.
chat: $(VENV)/.requirements
	@exec $(BIN)/python chat.py

test: setup-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

# The oracles need a newer huggingface_hub than the product does, so the tests that use it without them run first.
test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet -r tests/requirements-oldest.txt
	$(OLDEST)/bin/pip install --quiet --no-deps --upgrade --target $(OLDEST)/hub huggingface_hub==0.34.0
	PYTHONPATH=$(abspath $(OLDEST)/hub) $(OLDEST)/bin/pytest -q -n 2 $(HUB_TESTS)
	$(OLDEST)/bin/pytest -q -n 2

# On four of XLA's CPU devices. torch_xla needs an older torch, and has to be told where libpython is.
test-xla:
	$(PYTHON) -m venv $(XLA)
	grep -Ev '^(torch|matplotlib|gguf)==' requirements.txt | $(XLA)/bin/pip install --quiet $(INSTALL_FLAGS) -r tests/requirements-xla.txt -r /dev/stdin
	LD_LIBRARY_PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')" \
	  PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 TPU_SKIP_MDS_QUERY=1 $(XLA)/bin/pytest -q -n 2 tests/devices/test_xla.py

setup-test: $(VENV)/.requirements-test

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

vpath requirements-test.txt tests
$(VENV)/.%: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(INSTALL_FLAGS) -r $<
	touch $@
