# Each target installs what it lacks: Debian's packages, and Python's in .venv.
PYTHON ?= python3
WERROR ?= OFF
PRECISION ?= fp32
FUZZ_SECONDS ?= 600
FUZZ_TARGETS := onnx lowering npz safetensors csv image
BIN := $(CURDIR)/.venv/bin
DEMO := build/demo
CXX_FILES = $(shell find include src plugins c cli python tests examples -name '*.[ch]pp' -o -name '*.[ch]')
export PYTHONPATH := $(CURDIR)/build/release/python
export PATH := $(CURDIR)/build/release:$(PATH)

.PHONY: build demo pretrained test sanitize sanitize-threads fuzz build-fuzzer test-packages test-arm test-pytorch test-keras bench lint format configure clean

build: configure
	cmake --build --preset release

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

test: build
	ctest --preset release
	$(BIN)/pytest -q tests/python

sanitize: configure
	cmake --preset debug -DONNXGRAD_WERROR=$(WERROR)
	cmake --build --preset debug
	ctest --preset debug
	PATH="$(CURDIR)/build/debug:$$PATH" $(BIN)/pytest -q $(addprefix tests/python/test_,cli.py arrays.py images.py tables.py report.py)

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

test-packages: .venv/test.done
	$(BIN)/pytest -q tests/packages

test-arm:
	scripts/test-arm

test-pytorch: build .venv/pytorch.done
	$(BIN)/pytest -q tests/pytorch

# TensorFlow's pins get an environment of their own.
test-keras: build
	$(PYTHON) -m venv .venv/keras
	.venv/keras/bin/pip install --quiet --disable-pip-version-check -r requirements/keras.txt
	.venv/keras/bin/pytest -q tests/keras

bench: build .venv/pytorch.done
	$(BIN)/python bench/compare.py build/bench $(WORKLOADS)
	$(BIN)/python bench/precisions.py build/bench $(WORKLOADS)
	$(BIN)/python bench/scaling.py build/bench $(WORKLOADS)
	$(BIN)/python bench/memory.py build/bench
	$(BIN)/python bench/reading.py build/bench
	$(BIN)/python bench/replicas.py build/bench
	$(BIN)/python bench/unet.py build/bench

lint: configure .venv/lint.done
	scripts/install-packages clang-format clang-tidy
	clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python scripts/check_includes.py
	scripts/tidy build/release

format: .venv/lint.done
	scripts/install-packages clang-format
	clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

configure: .venv/test.done
	scripts/install-packages $$(cat cmake/debian-packages.txt) libopenmpi-dev openmpi-bin
	cmake --preset release --log-level=WARNING -DONNXGRAD_PYTHON=ON -DONNXGRAD_WERROR=$(WERROR) -DPython_EXECUTABLE=$(BIN)/python

.venv/%.done: requirements/%.txt | .venv/bin/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -r $<
	touch $@

.venv/bin/pip:
	$(PYTHON) -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null \
		|| scripts/install-packages python3-venv python3-dev
	$(PYTHON) -m venv .venv

clean:
	rm -rf build
