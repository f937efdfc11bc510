# Every target sets up what it needs in .venv, and rebuilds only what changed.
PYTHON ?= python3
VENV ?= .venv
# Extra arguments, as in: make test ARGS='-k softmax'
ARGS ?=

PY := $(VENV)/bin/python
INSTALL := $(PY) -m pip install --quiet --constraint requirements/constraints.txt
CYTHON_FILES := $(shell find fastattn -name '*.pyx' -o -name '*.px[di]')
CXX_FILES := $(shell find fastattn/csrc -name '*.h' -o -name '*.cpp')
CXX_FILES += $(wildcard fastattn/cuda/*.cu fastattn/cuda/*.cuh tests/emulator/*.h)

SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED = PYTHONPATH=build/sanitize/lib LD_PRELOAD="$(shell g++ -print-file-name=libasan.so) $(shell g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
SANITIZED_TESTS := $(addprefix tests/test_,$(addsuffix .py,attention_properties attention_backward \
	dropout banded restricted sequence padding linear layers cache fuzz guard_pages inputs))

.PHONY: demo test test-cuda test-install test-integrations test-sanitize test-stress
.PHONY: bench lint format build clean
.NOTPARALLEL:

demo: build
	$(PY) examples/demo.py $(ARGS)

test: build $(VENV)/test.installed $(VENV)/models.installed
	$(PY) -m pytest $(ARGS)

test-cuda: build $(VENV)/test.installed $(VENV)/nvrtc.installed
	$(PY) -m pytest tests/nvrtc $(ARGS)

test-install: build $(VENV)/test.installed
	$(PY) -m pytest tests/install $(ARGS)

test-integrations: build $(VENV)/test.installed $(VENV)/models.installed $(VENV)/integrations.installed
	$(PY) -m pytest tests/integrations $(ARGS)

test-stress: build $(VENV)/test.installed
	$(PY) -m pytest tests/stress $(ARGS)

# The kernels' tests, on a separate build. `python -m pytest` would import the checkout instead.
test-sanitize: $(VENV)/base.installed $(VENV)/test.installed
	CXXFLAGS="$(SANITIZE)" LDFLAGS="$(SANITIZE)" CXX=g++ $(PY) setup.py --quiet \
		build --build-base build/sanitize --build-lib build/sanitize/lib
	$(SANITIZED) $(VENV)/bin/pytest --capture=sys $(SANITIZED_TESTS) $(ARGS)

bench: build $(VENV)/bench.installed $(VENV)/openvino.installed
	$(PY) -m benches $(ARGS)

lint: $(VENV)/base.installed $(VENV)/lint.installed
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	PATH="$(abspath $(VENV))/bin:$$PATH" cython-lint $(CYTHON_FILES)
	$(PY) -m mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/lint.installed
	$(PY) -m ruff check --fix-only .
	$(PY) -m ruff format .
	$(VENV)/bin/clang-format -i $(CXX_FILES)

build: $(VENV)/base.installed
	$(PY) setup.py --quiet build_ext --inplace

clean:
	rm -rf build dist *.egg-info fastattn/*.so .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find benches examples fastattn tests -name __pycache__ -prune -exec rm -rf {} +

# The .pth file puts the checkout on the path. `pip install -e` would, but it compiles afresh.
$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	pwd > "$$($(PY) -c 'import site; print(site.getsitepackages()[0])')/fastattn-checkout.pth"
	touch $@

$(VENV)/%.installed: requirements/%.txt requirements/constraints.txt $(VENV)/created
	$(INSTALL) --requirement $<
	touch $@

# Without its dependencies, to leave out the telemetry package. NumPy is all that it needs.
$(VENV)/openvino.installed: $(VENV)/created
	$(INSTALL) --no-deps openvino
	touch $@
