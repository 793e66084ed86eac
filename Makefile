# Each target installs what it lacks: Debian's packages, and Python's in .venv.
PYTHON ?= python3
WERROR ?= OFF
PRECISION ?= fp32
FUZZ_SECONDS ?= 600
FUZZ_TARGETS := onnx lowering npz safetensors csv image tokenizer template
BIN := $(CURDIR)/.venv/bin
DEMO := build/demo
JOBS ?= $(shell nproc)
PIP_INSTALL := install --quiet --disable-pip-version-check --no-compile
PYTEST := $(BIN)/pytest -q -n $(JOBS) --dist worksteal
# The seven workloads are exported once, for the tests and the benchmarks.
EXPORTS := build/workloads
CXX_FILES = $(shell find include src plugins c cli python tests examples -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cuh')
export PYTHONPATH := $(CURDIR)/build/release/python
export PATH := $(CURDIR)/build/release:$(PATH)

.PHONY: build build-debug prepare environments bench-against demo pretrained test sanitize sanitize-threads fuzz build-fuzzer windows linux wheel dotnet test-windows bench-windows test-dotnet test-packages test-arm test-pytorch test-text test-keras test-stand-in stand-in-kernels stand-in-python stand-in-operators stand-in-all kit gpu gpu-kernels gpu-python build-gpu test-gpu bench-gpu bench generated lint format configure clean

build: configure
	cmake --build --preset release

build-debug: build
	cmake --preset debug --log-level=WARNING -DONNXGRAD_WERROR=$(WERROR)
	cmake --build --preset debug

# All that .ci/run installs or builds. Under -j2, the installing runs beside the building.
prepare: environments build build-debug
environments: configure
	scripts/install-packages clang-format clang-tidy dataset-fashion-mnist
	$(MAKE) -j1 .venv/pytorch.done .venv/templates.done .venv/lint.done .venv/keras/done $(EXPORTS)/done

demo: configure
	scripts/install-packages dataset-fashion-mnist
	cmake --build --preset release --target onnxgrad_cli
	$(BIN)/python examples/fashion_mnist.py prepare $(DEMO)
	onnxgrad train $(DEMO)/cnn.onnx --data $(DEMO)/train.npz --validation $(DEMO)/test.npz --precision $(PRECISION) --epochs 2 -o $(DEMO)/trained.onnx
	onnxgrad train $(DEMO)/trained.onnx --data $(DEMO)/train.npz --precision $(PRECISION) --lr 1e-4 -o $(DEMO)/trained.onnx
	onnxgrad eval $(DEMO)/trained.onnx --data $(DEMO)/test.npz --json | $(BIN)/python examples/fashion_mnist.py check $(DEMO)

pretrained: build .venv/pretrained.done
	scripts/install-packages dataset-fashion-mnist fortunes
	for name in minilm resnet18 distilgpt2; do $(BIN)/python examples/finetune_$$name.py build/pretrained || exit; done
	$(BIN)/python bench/defaults.py build/defaults

test: build
	ctest --preset release -j $(JOBS)
	$(PYTEST) tests/python

sanitize: build-debug
	TEST_SEEDS=40 ctest --preset debug -j $(JOBS)
	PATH="$(CURDIR)/build/debug:$$PATH" $(PYTEST) $(addprefix tests/python/test_,cli.py arrays.py images.py tables.py columns.py masks.py boxes.py predict.py report.py)

sanitize-threads: configure
	cmake --preset threads -DONNXGRAD_WERROR=$(WERROR)
	cmake --build build/threads --target onnxgrad_tests onnxgrad_cli
	setarch -R build/threads/onnxgrad_tests --gtest_brief=1
	PATH="$(CURDIR)/build/threads:$$PATH" setarch -R $(BIN)/pytest -q tests/python/test_images.py -k one_command

# Each target runs for FUZZ_SECONDS, and stops at its first finding, which it leaves in build/fuzz.
fuzz: $(FUZZ_TARGETS:%=fuzz-%)
fuzz-%: build-fuzzer
	cd build/fuzz && ONNXGRAD_FUZZ=$* ASAN_OPTIONS=allocator_may_return_null=1 tests/fuzz/onnxgrad_fuzz \
		-max_total_time=$(FUZZ_SECONDS) -max_len=4096 -timeout=60 -malloc_limit_mb=1024 -verbosity=0 -print_final_stats=1 corpus/$*

build-fuzzer: configure
	scripts/install-packages clang libclang-rt-dev
	cmake --preset fuzz
	cmake --build build/fuzz
	$(BIN)/python tests/fuzz/seeds.py build/fuzz/corpus

# What is made to be shared has no plug-ins, and links its libraries statically.
PORTABLE = -DONNXGRAD_WERROR=$(WERROR) -DONNXGRAD_CUDA=OFF -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON -DCMAKE_PREFIX_PATH=$(CURDIR)/build/libraries/$(1)
VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
DOTNET := $(CURDIR)/build/dotnet/sdk/lib/dotnet
export DOTNET_CLI_TELEMETRY_OPTOUT := 1
export DOTNET_NOLOGO := 1
export DOTNET_GENERATE_ASPNET_CERTIFICATE := false

build/windows/build.ninja: scripts/build-libraries cmake/windows.cmake
	rm -rf build/windows
	scripts/build-libraries windows
	cmake -B build/windows -G Ninja --log-level=WARNING --toolchain cmake/windows.cmake $(call PORTABLE,windows) -DONNXGRAD_TESTS=ON

windows: build/windows/build.ninja
	cmake --build build/windows --target onnxgrad_cli onnxgrad_shared
	rm -rf build/windows/package && mkdir -p dist build/windows/package/licenses
	cp build/windows/onnxgrad.exe build/windows/onnxgrad.dll include/onnxgrad/onnxgrad.h LICENSE build/windows/package
	cp build/libraries/windows/share/licenses/* build/windows/package/licenses
	cd build/windows/package && cmake -E tar cf $(CURDIR)/dist/onnxgrad-$(VERSION)-windows-x64.zip --format=zip *

linux:
	scripts/build-libraries linux
	cmake -B build/linux -G Ninja --log-level=WARNING $(call PORTABLE,linux) -DONNXGRAD_CLI=OFF -DCMAKE_SHARED_LINKER_FLAGS='-s -static-libstdc++'
	cmake --build build/linux

wheel: .venv/wheel.done
	scripts/build-libraries linux
	rm -rf build/wheel/raw
	CMAKE_ARGS="$(call PORTABLE,linux) -DONNXGRAD_LICENSES=$(CURDIR)/build/libraries/linux/share/licenses" \
		$(BIN)/pip --python $$(command -v $(PYTHON)) wheel --quiet --no-deps -C build-dir=build/wheel/cmake --wheel-dir build/wheel/raw .
	PATH="$(BIN):$$PATH" auditwheel repair --exclude libonnxgrad_engine.so --wheel-dir dist build/wheel/raw/*.whl

dotnet: linux windows $(DOTNET)/dotnet
	$(DOTNET)/dotnet pack dotnet --disable-build-servers --artifacts-path build/dotnet --output dist

$(DOTNET)/dotnet:
	micromamba create --quiet --yes --prefix build/dotnet/sdk --channel conda-forge dotnet-sdk=8

test-windows: build windows
	scripts/install-packages wine wine64 dataset-fashion-mnist
	cmake --build build/windows
	$(BIN)/pytest -q tests/windows

bench-windows: build windows $(EXPORTS)/done
	scripts/install-packages wine wine64
	$(BIN)/python bench/windows.py $(EXPORTS) $(WORKLOADS)

test-dotnet: build dotnet
	PATH="$(DOTNET):$$PATH" $(BIN)/pytest -q tests/dotnet

test-packages: .venv/test.done wheel
	scripts/install-packages mmdebstrap
	$(BIN)/pytest -q tests/packages

test-arm:
	scripts/test-arm

# One thread for each of PyTorch's processes, and an allocator that keeps its pages.
test-pytorch: build .venv/pytorch.done .venv/templates.done $(EXPORTS)/done
	scripts/install-packages dataset-fashion-mnist
	OMP_NUM_THREADS=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000 $(PYTEST) tests/pytorch

# Public text models, against the tools that export and run them.
test-text: build .venv/optimum/done
	scripts/install-packages fortunes
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv/optimum/bin/python -m pytest -q -rP tests/text

test-keras: build .venv/keras/done
	.venv/keras/bin/pytest -q tests/keras

# The CUDA plug-in, on a stand-in for the driver. All processes share one cache of compiled kernels.
STAND_IN := $(CURDIR)/build/release/stand_in
GPU_TESTS := --gtest_brief=1 --gtest_filter='*Gpu*:*KernelsMatch*:Primitives.Narrow*:Narrow.*:Scalar.*:OverflowCount.*'
GPU_PYTHON_TESTS := tests/gpu tests/python $(patsubst %,--ignore tests/python/test_%.py,docs examples replicas network max_memory)
test-stand-in: build .venv/pytorch.done $(EXPORTS)/done
	if [ -d $(STAND_IN) ]; then $(MAKE) -j2 --output-sync=target stand-in-kernels stand-in-python; \
	else echo "The CUDA plug-in is not built here, so it is not tested"; ! command -v nvcc; fi
stand-in-%: export LD_LIBRARY_PATH := $(STAND_IN)
stand-in-%: export ONNXGRAD_CACHE := $(STAND_IN)/cache
stand-in-%: export TEST_DEVICE := cuda
stand-in-kernels:
	onnxgrad_tests $(GPU_TESTS)
stand-in-python:
	$(PYTEST) tests/gpu tests/python/test_loss_scaling.py::test_what_is_tracked
stand-in-operators: build
	$(PYTEST) tests/python/test_backend.py tests/python/test_operators.py --deselect tests/python/test_backend.py::test_gradient
stand-in-all: build .venv/pytorch.done $(EXPORTS)/done
	$(PYTEST) $(GPU_PYTHON_TESTS)

# The targets for a GPU install nothing. They use $(PYTHON)'s packages, and what `make kit` has left in .kit.
kit:
	scripts/make-kit
KIT := $(CURDIR)/.kit/usr
ON_GPU := build-gpu test-gpu gpu-kernels gpu-python bench-gpu
$(ON_GPU): export PATH := $(CURDIR)/build/gpu:$(PATH)
$(ON_GPU): export PYTHONPATH := $(CURDIR)/build/gpu/python
$(ON_GPU): export CPATH := $(KIT)/include/$(shell uname -m)-linux-gnu
$(ON_GPU): export LD_LIBRARY_PATH := $(KIT)/lib/$(shell uname -m)-linux-gnu$(LD_LIBRARY_PATH:%=:%)
build-gpu:
	cmake --preset release -B build/gpu --log-level=WARNING -DCMAKE_PREFIX_PATH=$(KIT) -DONNXGRAD_PYTHON=ON -DPython_EXECUTABLE=$$(command -v $(PYTHON)) -DONNXGRAD_NVIDIA_PYTHON=$(PYTHON)
	cmake --build build/gpu --target onnxgrad_cuda all

# Each test has TEST_TIMEOUT seconds, and a process of its own or one that is replaced if it dies.
# A time-out ends that process, since a GPU that hangs never returns to Python.
TEST_TIMEOUT ?= 100
gpu-%: export TEST_DEVICE := cuda
test-gpu: build-gpu
	$(MAKE) --keep-going gpu-kernels gpu-python
gpu-kernels:
	onnxgrad_tests $(GPU_TESTS) --gtest_list_tests | awk '/^[^ ]/ { suite = $$1 } /^ / { split($$1, name, "/"); print suite name[1] "*" }' | uniq | \
		TEST_SEEDS=12 xargs -P $(JOBS) -I % sh -c 'timeout $(TEST_TIMEOUT) onnxgrad_tests --gtest_brief=1 --gtest_filter="%" || ! echo "FAILED: %"'
gpu-python:
	$(PYTHON) -m pytest -v -n $(JOBS) --dist worksteal --max-worker-restart 99 --tb short \
		-o faulthandler_timeout=$(TEST_TIMEOUT) -o faulthandler_exit_on_timeout=true $(GPU_PYTHON_TESTS)

SIDES ?= onnxgrad pytorch
bench-gpu: build-gpu
	status=0; for side in $(SIDES); do $(PYTHON) bench/gpu.py $(EXPORTS) $$side $(WORKLOADS) || status=1; done; exit $$status

gpu:
	PYTHON=$(PYTHON) scripts/try-gpu

bench: build .venv/bench.done $(EXPORTS)/done
	scripts/install-packages fortunes time
	$(BIN)/python bench/compare.py $(EXPORTS) $(WORKLOADS)
	$(BIN)/python bench/precisions.py $(EXPORTS) $(WORKLOADS)
	$(BIN)/python bench/scaling.py $(EXPORTS) $(WORKLOADS)
	$(BIN)/python bench/memory.py $(EXPORTS)
	$(BIN)/python bench/reading.py $(EXPORTS)
	$(BIN)/python bench/replicas.py $(EXPORTS)
	$(BIN)/python bench/unet.py $(EXPORTS)
	$(BIN)/python bench/tables.py
	$(BIN)/python bench/jobs.py $(EXPORTS)
	$(BIN)/python bench/large.py $(EXPORTS)

# Compares programs, bits and step times with those of the commit BASE.
BASE ?= HEAD
BASE_TREE = build/base/$(shell git rev-parse --short $(BASE))
bench-against: build $(EXPORTS)/done
	[ -d $(BASE_TREE) ] || { mkdir -p $(BASE_TREE) && git archive $(BASE) | tar -x -C $(BASE_TREE); }
	cmake -S $(BASE_TREE) -B $(BASE_TREE)/build -G Ninja --log-level=WARNING -DONNXGRAD_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python
	cmake --build $(BASE_TREE)/build --target _core
	$(BIN)/python bench/against.py $(EXPORTS) $(BASE_TREE)/build/python $(WORKLOADS)

# The C++ structs of optimizers and losses, Python's stub, C#'s imports and options, and the pages of reference.
generated: configure .venv/lint.done
	scripts/install-packages clang-format
	cmake --build --preset release --target _core
	$(BIN)/python scripts/generate.py
	$(BIN)/python scripts/list_operators.py > docs/operator_list.md

lint: build .venv/lint.done
	scripts/install-packages clang-format clang-tidy
	clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/python scripts/generate.py --check
	$(BIN)/mypy
	$(BIN)/python scripts/check_includes.py
	scripts/tidy build/release

format: .venv/lint.done
	scripts/install-packages clang-format
	clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

configure: .venv/test.done
	scripts/install-packages $$(cat cmake/debian-packages.txt) libopenmpi-dev openmpi-bin iproute2
	cmake --preset release --log-level=WARNING -DONNXGRAD_PYTHON=ON -DONNXGRAD_WERROR=$(WERROR) -DPython_EXECUTABLE=$(BIN)/python

.venv/%.done: requirements/%.txt | .venv/bin/pip
	$(BIN)/pip $(PIP_INSTALL) -r $<
	touch $@

.venv/templates.done: requirements/templates.txt | .venv/bin/pip
	$(BIN)/pip $(PIP_INSTALL) --no-deps -r $<
	touch $@

# TensorFlow's pins get an environment of their own.
.venv/keras/done: requirements/keras.txt | .venv/bin/pip
	$(PYTHON) -m venv .venv/keras
	.venv/keras/bin/pip $(PIP_INSTALL) -r $<
	touch $@

.venv/optimum/done: requirements/optimum.txt .venv/pytorch.done
	$(PYTHON) -m venv .venv/optimum
	echo $(CURDIR)/.venv/lib/*/site-packages > $$(echo .venv/optimum/lib/*/site-packages)/shared.pth
	.venv/optimum/bin/pip $(PIP_INSTALL) -r $<
	touch $@

$(EXPORTS)/done: bench/workloads.py .venv/pytorch.done
	$(BIN)/python -W ignore $< $(EXPORTS)
	touch $@

.venv/bin/pip:
	$(PYTHON) -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null \
		|| scripts/install-packages python3-venv python3-dev
	$(PYTHON) -m venv .venv

clean:
	rm -rf build
