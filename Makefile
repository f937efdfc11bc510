# Every target sets up what it needs in .venv, and rebuilds only what changed.
PYTHON ?= python3
VENV ?= .venv
# Extra arguments, as in: make test ARGS='-k softmax'
ARGS ?=

PY := $(VENV)/bin/python
LOCK := requirements/lock.txt
# By variable, because a flag does not reach the environments in which pip builds an sdist.
LOCKED := PIP_CONSTRAINT=$(LOCK) PIP_BUILD_CONSTRAINT=$(LOCK)
INSTALL := $(LOCKED) $(PY) -m pip install --quiet
# The lists that some target installs.
LISTS := base test models integrations nvrtc lint bench openvino timm plot wheel docs locker
CYTHON_FILES := $(shell find fastattn -name '*.pyx' -o -name '*.px[di]')
CXX_FILES := $(shell find fastattn/csrc -name '*.h' -o -name '*.cpp')
CXX_FILES += $(wildcard fastattn/cuda/*.cu fastattn/cuda/*.cuh tests/emulator/*.h)

DOCUMENTED := fastattn $(addprefix fastattn.,models integrations.torch integrations.transformers)

# Each worker collects every test and starts its own threads, so more than four gain little.
PARALLEL := --numprocesses=auto --maxprocesses=4 --dist=worksteal

SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED = PYTHONPATH=build/sanitize/lib LD_PRELOAD="$(shell g++ -print-file-name=libasan.so) $(shell g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
SANITIZED_TESTS := $(addprefix tests/,band cache core fused layers sequence)

# The Debian packages and the newest Python that test-release needs.
RELEASE_TOOLS := git clang libomp-dev qemu-user g++-aarch64-linux-gnu wine wine64
NEWEST_PYTHON := $(abspath build/python3.14t)

# As in: make wheel-windows WINDOWS_PYTHON=3.13
WINDOWS_PYTHON ?= 3.11
WINDOWS := VENV=$(VENV) WINDOWS_PYTHON=$(WINDOWS_PYTHON) tools/windows
WINDOWS_TESTS := $(addprefix tests/,band cache cli core fused layers models release runtime sequence)
WINDOWS_TESTS += $(addprefix tests/integrations/test_accelerate_,release.py saving.py)

GPU_TESTS := $(addprefix tests/,band cuda sequence)
ON_GPU := cuda and not emulated
WATCHED := kaldi or paddle or tensors or large_batches and float32

.PHONY: demo test test-cuda test-install test-integrations test-sanitize test-windows test-release
.PHONY: bench scaling gpu docs lint format build wheel wheel-windows lock test-packages release-tools clean
.NOTPARALLEL:

demo: build
	$(PY) examples/demo.py $(ARGS)

# Without cached bytecode, each of the many interpreters that the tests start compiles fastattn.
test: build $(VENV)/test.installed $(VENV)/models.installed
	PYTHONDONTWRITEBYTECODE= $(PY) -m pytest $(PARALLEL) $(ARGS)

test-cuda: build $(VENV)/test.installed $(VENV)/nvrtc.installed
	$(PY) -m pytest tests/nvrtc $(ARGS)

test-install: build $(VENV)/test.installed $(VENV)/wheel.installed
	$(PY) -m pytest tests/install -m 'not release' $(ARGS)

test-integrations: build $(patsubst %,$(VENV)/%.installed,test models integrations timm plot)
	PYTHONDONTWRITEBYTECODE= $(PY) -m pytest $(PARALLEL) tests/integrations $(ARGS)

# The Windows wheel under Wine. The emulated GPU needs a POSIX compiler, so its tests are left out.
test-windows: wheel-windows $(VENV)/locker.installed
	$(WINDOWS) packages
	$(WINDOWS) install
	$(WINDOWS) python -W error tests/install/smoke.py
	FASTATTN_TEST_STRICT=1 $(WINDOWS) python -m pytest $(PARALLEL) $(WINDOWS_TESTS) \
		-k 'not emulated' $(ARGS)

# Run before a release, and after any change to the build or to a target. The stress tests run
# alone, since they need the cores and the memory.
test-release: release-tools build $(patsubst %,$(VENV)/%.installed,test wheel integrations timm)
	FASTATTN_TEST_STRICT=1 $(PY) -m pytest tests/stress
	FASTATTN_TEST_STRICT=1 PATH="$$PATH:$(NEWEST_PYTHON)/bin" \
		$(PY) -m pytest $(PARALLEL) --dist=loadfile tests/install $(ARGS)
	$(PY) tests/integrations/accelerate_sweep.py
	$(MAKE) test-windows ARGS=

# The kernels' tests, on a separate build. `python -m pytest` would import the checkout instead.
# The emulated GPU's kernels are not instrumented, so their tests would only repeat `make test`.
test-sanitize: $(VENV)/base.installed $(VENV)/test.installed
	CXXFLAGS="$(SANITIZE) -DFASTATTN_EMULATE_VNNI" LDFLAGS="$(SANITIZE)" CXX=g++ $(PY) setup.py --quiet \
		build --build-base build/sanitize --build-lib build/sanitize/lib
	PYTHONDONTWRITEBYTECODE= $(SANITIZED) \
		$(VENV)/bin/pytest --capture=sys $(PARALLEL) $(SANITIZED_TESTS) -k 'not emulated' $(ARGS)

bench: build $(VENV)/bench.installed $(VENV)/openvino.installed
	$(PY) -m benches $(ARGS)

scaling: build $(VENV)/plot.installed
	$(PY) -m benches --scaling $(ARGS)

# In $(PYTHON) as it is, since CuPy and PyTorch must suit the machine's driver: see CONTRIBUTING.md.
gpu:
	$(PYTHON) -c 'import cupy, torch; print(torch.cuda.get_device_name()); cupy.ones(1).sum().get()'
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pytest $(GPU_TESTS) $(PARALLEL) -k '$(ON_GPU)'
	$(PYTHON) -m benches gpu --json build/gpu.json $(ARGS)
	for tool in $(if $(shell command -v compute-sanitizer),memcheck racecheck); do \
		compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(PYTHON) -m pytest $(GPU_TESTS) -k '$(ON_GPU) and ($(WATCHED))' || exit; \
	done

# A function that is re-exported keeps its annotations as they were written, which pdoc warns of.
docs: build $(VENV)/docs.installed $(VENV)/models.installed $(VENV)/integrations.installed
	$(PY) -W "ignore:Error parsing type annotation" -m pdoc --docformat google --no-show-source \
		--output-directory build/api $(DOCUMENTED)

lint: $(VENV)/base.installed $(VENV)/lint.installed
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	PATH="$(abspath $(VENV))/bin:$$PATH" cython-lint $(CYTHON_FILES)
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(PY) -m mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/lint.installed
	$(PY) -m ruff check --fix-only .
	$(PY) -m ruff format .
	$(VENV)/bin/clang-format -i $(CXX_FILES)

build: $(VENV)/base.installed
	$(PY) setup.py --quiet build_ext --inplace

# From the sdist, with the OpenMP run time copied in.
wheel: $(VENV)/wheel.installed
	rm -rf build/wheel
	$(LOCKED) $(PY) -m build --outdir build/wheel
	PATH="$(abspath $(VENV))/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

wheel-windows: $(VENV)/base.installed $(VENV)/wheel.installed
	$(WINDOWS) wheel

# What the test targets install. With all of it there, `make test` covers the adapters too.
test-packages: $(patsubst %,$(VENV)/%.installed,base test models integrations timm nvrtc plot)

# Fetches what it can. A tool that is still missing fails the tests that need it, by name.
release-tools:
	if command -v apt-get >/dev/null && [ "$$(id -u)" = 0 ] \
			&& ! dpkg -s $(RELEASE_TOOLS) >/dev/null 2>&1; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
			apt-get install -qq --no-install-recommends $(RELEASE_TOOLS); \
	fi
	if ! python3.14t -c '' 2>/dev/null && [ ! -x "$(NEWEST_PYTHON)/bin/python3.14t" ] \
			&& command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(NEWEST_PYTHON)" --channel conda-forge \
			python=3.14 python-freethreading; \
	fi

# Moves every package to its newest release. UPGRADE= moves only what the lists now demand.
UPGRADE ?= --upgrade
lock: $(VENV)/locker.installed
	$(VENV)/bin/uv pip compile --quiet --universal --python-version 3.10 --no-annotate $(UPGRADE) \
		--custom-compile-command 'make lock' --constraint requirements/constraints.txt \
		--output-file $(LOCK) $(LISTS:%=requirements/%.txt)

clean:
	rm -rf build dist *.egg-info fastattn/*.so .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find benches examples fastattn tests -name __pycache__ -prune -exec rm -rf {} +

# The .pth file puts the checkout on the path. `pip install -e` would, but it compiles afresh.
$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	pwd > "$$($(PY) -c 'import site; print(site.getsitepackages()[0])')/fastattn-checkout.pth"
	touch $@

$(VENV)/%.installed: requirements/%.txt $(LOCK) $(VENV)/created
	$(INSTALL) --requirement $<
	touch $@

$(VENV)/openvino.installed: requirements/openvino.txt $(LOCK) $(VENV)/created
	$(INSTALL) --no-deps --requirement $<
	touch $@

$(VENV)/timm.installed: requirements/timm.txt $(LOCK) $(VENV)/created
	rm -rf $(VENV)/timm
	$(INSTALL) --no-deps --target $(VENV)/timm --requirement $<
	touch $@
