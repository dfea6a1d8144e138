PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST = $(VENV)/oldest
XLA = $(VENV)/xla
HUB_TESTS = tests/common/test_commands.py tests/test_prepare.py

.PHONY: quickstart test test-oldest test-xla setup-test

quickstart: $(VENV)/.requirements $(VENV)/.old-names
	$(BIN)/python train.py configs/quickstart.py

test: setup-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

# The oracles need a newer huggingface_hub than the product does, so the tests that use it without them run first.
test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet -r requirements-oldest.txt
	$(OLDEST)/bin/pip install --quiet --no-deps --upgrade --target $(OLDEST)/hub huggingface_hub==0.34.0
	PYTHONPATH=$(abspath $(OLDEST)/hub) $(OLDEST)/bin/pytest -q -n 2 $(HUB_TESTS)
	$(OLDEST)/bin/pytest -q -n 2

# On four of XLA's CPU devices. torch_xla needs an older torch, and has to be told where libpython is.
test-xla:
	$(PYTHON) -m venv $(XLA)
	grep -v ^torch== requirements.txt | $(XLA)/bin/pip install --quiet -r requirements-xla.txt -r /dev/stdin
	LD_LIBRARY_PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')" \
	  PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 TPU_SKIP_MDS_QUERY=1 $(XLA)/bin/pytest -q -n 2 tests/runtime/test_xla.py

setup-test: $(VENV)/.requirements-test $(VENV)/.old-names

# So that a script whose first import is a module that has moved still finds it. See common/moved.py.
$(VENV)/.old-names: Makefile | $(BIN)/python
	echo "import os, runpy, sys; hook = os.path.join(sys.prefix, 'moved.py'); os.path.exists(hook) and runpy.run_path(hook)" \
	  > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/nanospark_old_names.pth"
	ln -sf "$(CURDIR)/common/moved.py" $(VENV)/moved.py
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	touch $@
