# Every target sets up what it needs; tools/with_tools.py tells how and where.
#
#   make run        train a small network through convgrad, and time a large layer beside PyTorch
#   make build      the library, the Python package (in build/python) and the C tests
#   make test       all tests; test-c and test-python run one half
#   make dist       an sdist, and a manylinux wheel from it, in DIST
#   make test-wheel those, and the main job from that wheel in a new environment
#   make test-git   the same job after pip install git+file://... of the last commit
#   make sanitize   the C tests under AddressSanitizer and UndefinedBehaviorSanitizer
#   make sanitize-gpu  every family of GPU kernels under compute-sanitizer, which must be on the PATH
#   make test-arm   the C tests for AArch64, under qemu; needs gcc-aarch64-linux-gnu and qemu-user
#   make soak       20,000 seeded random problems on the CPU, each kernel family forced in turn
#   make soak-gpu   2,000 of them on a GPU; pass the options of tests/c/soak.py in ARGS
#   make fuzz       libFuzzer for FUZZ_SECONDS on one core; needs clang and its runtime (libclang-rt-dev)
#   make bench      the benchmark; pass its options in ARGS
#   make fit        refits the GPU's forecasts to the benchmark's files in ARGS; see tools/fit.py
#   make lint       formatters, clang-tidy, ruff, mypy, and the stubs against the extension;
#                   with ARGS=--deep, clang's analyzer follows more paths
#   make format     reformat the sources
#   make clean      remove the build

PYTHON ?= python3
BUILD ?= build
DIST ?= dist
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_ARGS ?=
ARGS ?=
SEED ?= 100
FUZZ_SECONDS ?= 600

# $(call with,EXTRAS) COMMAND
with = $(PYTHON) tools/with_tools.py $(1) --
use_package = PYTHONPATH="$(abspath $(BUILD))/python$${PYTHONPATH:+:$$PYTHONPATH}"
ctest = $(call with) ctest --parallel $(JOBS) --output-on-failure --no-tests=error
compile = $(call with) cmake --build $(1) --parallel $(JOBS)

# $(call configure,EXTRAS). They are installed first, as some tests use NVIDIA's wheels if CMake finds them.
configure = $(call with,$(1)) cmake -S . -G Ninja --log-level=WARNING -DCONVGRAD_TESTS=ON $(CMAKE_ARGS)

FORMATTED = $(shell find include src python tests examples tools \
	-name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: build package configure dist run test test-c test-python test-wheel test-git test-arm sanitize soak soak-gpu sanitize-gpu fuzz bench fit lint format clean
.NOTPARALLEL:

build: configure
	@$(call compile,$(BUILD))

package: configure
	@$(call compile,$(BUILD)) --target _core

configure:
	@$(call configure,examples) -B $(BUILD) -DCONVGRAD_PYTHON=ON \
		-DPython_EXECUTABLE="$$($(call with) python -c 'import sys; print(sys.executable)')"

dist:
	$(call with,release) python -m build --outdir $(DIST)
	$(call with,release) sh -ec 'auditwheel repair -w $(DIST) $(DIST)/*-linux_*.whl; rm $(DIST)/*-linux_*.whl'

run: package
	@$(use_package) $(call with,examples) python examples/digits.py $(ARGS)

bench: package
	@$(use_package) $(call with,examples) python -m convgrad.bench $(ARGS)

fit: build
	@$(use_package) $(call with,examples) python tools/fit.py $(BUILD) $(ARGS)

test: test-c test-python

test-c: build
	$(ctest) --test-dir $(BUILD)

# Few workers, as they share one GPU's memory. They also share the cores, so idle threads must not spin.
test-python: build
	OMP_WAIT_POLICY=passive $(use_package) $(call with,test) python -m pytest -n auto --maxprocesses 4 $(ARGS)

test-wheel test-git: test-%:
	$(call with,release) python -m pytest tests/install/check_package.py -k $* $(ARGS)

# It looks at no Python package, so those can be installed meanwhile.
sanitize:
	@$(call configure) -B $(BUILD)/sanitize -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS="-O1 -w $(SANITIZERS)" \
		-DCMAKE_C_FLAGS_DEBUG=-g1 -DCMAKE_DISABLE_FIND_PACKAGE_Python=ON
	@$(call compile,$(BUILD)/sanitize)
	ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1 \
		$(ctest) --test-dir $(BUILD)/sanitize --label-regex '^c$$'

sanitize-gpu: configure
	@$(call compile,$(BUILD)) --target tests/c/all
	sh tests/c/sanitize_gpu.sh $(BUILD)/tests/c

soak soak-gpu: configure
	@$(call compile,$(BUILD)) --target test_random
	$(PYTHON) tests/c/soak.py $(BUILD)/tests/c/test_random --device $(if $(findstring gpu,$@),cuda,cpu) --seed $(SEED) $(ARGS)

# A finding is left in $(BUILD)/fuzz; give its file to fuzz_conv to repeat it.
fuzz:
	@$(call configure) -B $(BUILD)/fuzz -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=Debug \
		-DCMAKE_C_FLAGS="-O1 -w $(SANITIZERS) -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp"
	@$(call compile,$(BUILD)/fuzz) --target fuzz_conv
	@mkdir -p $(BUILD)/fuzz/corpus
	cd $(BUILD)/fuzz && OMP_THREAD_LIMIT=1 UBSAN_OPTIONS=print_stacktrace=1 tests/fuzz/fuzz_conv corpus \
		-max_total_time=$(FUZZ_SECONDS) -max_len=128 -len_control=0 -timeout=20 -print_final_stats=1 $(ARGS)

# qemu keeps a record for each page of the terabytes that test_extremes reserves, and would run out of memory.
test-arm:
	@$(call configure) -B $(BUILD)/arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		"-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64;-L;/usr/aarch64-linux-gnu"
	@$(call compile,$(BUILD)/arm) --target tests/c/all
	$(ctest) --test-dir $(BUILD)/arm --label-regex '^c$$' --exclude-regex 'avx|cuda|extremes'

lint: build
	@$(call with,lint) clang-format --dry-run --Werror $(FORMATTED)
	$(call with,lint) python -m ruff check
	$(call with,lint) python -m ruff format --check
	$(call with,lint) python -m mypy
	$(use_package) $(call with,lint) python -m mypy.stubtest --mypy-config-file pyproject.toml convgrad._core
	$(call with,lint) python tools/tidy.py $(BUILD) $(ARGS)

format:
	@$(call with,lint) clang-format -i $(FORMATTED)
	$(call with,lint) python -m ruff check --select I --fix
	$(call with,lint) python -m ruff format

clean:
	rm -rf $(BUILD)
