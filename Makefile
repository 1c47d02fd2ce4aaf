# Everything is installed under .venv. The kernels are built in build/ and land in jaxkern/.
PYTHON ?= python3
BIN := .venv/main/bin
BUILD_BIN := .venv/build/bin

GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 -o '^GPU')
ifdef GPU
  export JAXKERN_CUDA ?= ON
endif
# fallback, local-nvcc or pypi-nvcc
BUILD := $(shell JAXKERN_CUDA=$(JAXKERN_CUDA) $(PYTHON) build_backend.py)
ifndef BUILD
  $(error $(PYTHON) build_backend.py failed)
endif
KERNELS := $(if $(filter fallback,$(BUILD)),,kernels)
RUN_ENV := .venv/main/run$(if $(GPU),-cuda).stamp

.PHONY: run test sanitize notebooks lint bench kernels clean

run: $(RUN_ENV) $(if $(GPU),$(KERNELS))
	$(BIN)/python -m jaxkern $(ARGS)

test: .venv/main/dev.stamp $(KERNELS)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(if $(KERNELS),--require-kernels) $(ARGS)

# Without XLA's pool, a buffer ends where its allocation does. XLA's matmul tuner crashes under the
# sanitizer. docs/architecture.md says what initcheck leaves out, and why.
SANITIZE := compute-sanitizer --error-exitcode 1 --tool
CALLS := $(BIN)/python -m pytest --require-kernels tests/test_every_kernel.py -k
sanitize: export XLA_FLAGS := --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false
sanitize: export XLA_PYTHON_CLIENT_ALLOCATOR := platform
sanitize: .venv/main/dev.stamp $(KERNELS)
	$(SANITIZE) memcheck $(CALLS) values_of
	$(SANITIZE) racecheck $(CALLS) values_of
	$(SANITIZE) initcheck --check-api-memory-access no $(CALLS) 'values_of and not stack-padded'

# The copies with fresh outputs land in build/notebooks.
notebooks: .venv/main/notebooks.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter nbconvert --to notebook --execute \
	  --ExecutePreprocessor.record_timing=False --output-dir build/notebooks notebooks/*.ipynb

lint: .venv/main/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find ffi -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh' \
	  | xargs $(BIN)/clang-format --dry-run --Werror

bench: $(RUN_ENV) $(if $(GPU),$(KERNELS))
	$(BIN)/python -m benchmarks $(ARGS)

# An environment that stays, unlike pip's own, lets a rebuild compile only what changed.
kernels: .venv/build/$(BUILD).stamp
	@test $(BUILD) != fallback || { echo "No CUDA 13 nvcc: set JAXKERN_CUDA=ON to fetch one"; exit 1; }
	rm -rf build/installed
	PATH="$(CURDIR)/$(BUILD_BIN):$$PATH" $(BUILD_BIN)/python -m pip install $(PIP_FLAGS) \
	  --no-build-isolation --no-deps --target build/installed .
	rm -f jaxkern/_ffi*.so
	cp build/installed/jaxkern/_ffi*.so jaxkern/

clean:
	rm -rf .venv build jaxkern/_ffi*.so

$(RUN_ENV): pyproject.toml
	$(PYTHON) -m venv .venv/main
	JAXKERN_CUDA=OFF $(BIN)/python -m pip install -q -e '.[models]' $(if $(GPU),'jax[cuda13]')
	touch $@

.venv/main/dev.stamp .venv/main/notebooks.stamp: .venv/main/%.stamp: $(RUN_ENV)
	JAXKERN_CUDA=OFF $(BIN)/python -m pip install -q -e '.[$*]'
	touch $@

.venv/build/%.stamp: pyproject.toml
	$(PYTHON) -m venv .venv/build
	$(BUILD_BIN)/python -m pip install -q -U scikit-build-core
	$(BUILD_BIN)/python -c 'import build_backend as b; print(*b.get_requires_for_build_wheel(), sep="\n")' \
	  > .venv/build/requirements.txt
	$(BUILD_BIN)/python -m pip install -q -r .venv/build/requirements.txt
	touch $@
