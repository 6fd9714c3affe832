# Every target sets up .venv first. To use an existing environment instead: make test PYTHON=python3
ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
SETUP := .venv/installed
PEERS := .venv/peers
endif
WORKERS ?= 2
# Many tests start a process. Without cached bytecode, each one would compile torch from source.
unexport PYTHONDONTWRITEBYTECODE
LOCAL_BUILD := LOCAL_KERNELS="org/fused-activations=$(CURDIR)/build"

.PHONY: demo finetune wave plate build test test-oldest-gluon lint bench sanitize publish

demo: build
	$(LOCAL_BUILD) $(PYTHON) examples/fuse_llama.py

finetune: build
	$(LOCAL_BUILD) $(PYTHON) -m examples.finetune_lora $(ARGS)

wave: build
	$(LOCAL_BUILD) $(PYTHON) examples/solve_wave.py

plate: build
	$(LOCAL_BUILD) $(PYTHON) examples/solve_plate.py

build: $(SETUP)
	$(PYTHON) scripts/build.py

test: $(SETUP)
	$(PYTHON) -m pytest -q -n $(WORKERS) --dist worksteal $(ARGS)

# The Hopper kernel cannot be interpreted, so it is also compiled with the oldest Triton that runs it.
test-oldest-gluon: $(SETUP) .venv/oldest-gluon
	PYTHONPATH=$(CURDIR)/.venv/oldest-gluon $(PYTHON) -m pytest -q -n $(WORKERS) \
		tests/kernels/test_products_compile.py -k "hopper or gluon"

.venv/oldest-gluon: | $(SETUP)
	$(PYTHON) -m pip install --quiet --no-compile --no-deps --target $@ triton==3.6.0

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: build $(PEERS)
	$(LOCAL_BUILD) $(PYTHON) -m benchmarks $(ARGS)

# Unsloth and SonicMoE would each bring a torch and a transformers of their own choice.
.venv/peers: | $(SETUP)
	$(PYTHON) -m pip install --quiet --no-compile "jax[cuda13]" quack-kernels==0.6.5 "nvidia-cutlass-dsl[cu13]==4.7.0"
	$(PYTHON) -m pip install --quiet --no-compile --no-deps unsloth==2026.10.9 \
		"sonic-moe==0.1.2.post1; python_version >= '3.12'"
	touch $@

# Without torch's caching allocator, a stray access cannot land in a neighbouring tensor unseen.
# With the sanitizer's backtraces of the host, the tests that use torch.func fail inside torch.
SANITIZED = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
	--show-backtrace device $(PYTHON) -m pytest -q $(ARGS)
sanitize: $(SETUP)
	$(SANITIZED) -k triton tests/pointwise/test_layouts.py tests/pointwise/test_packed.py tests/jets \
		tests/mlp/test_gated_linear.py tests/quantized/test_gated_fp8.py \
		tests/quantized/test_block_formats.py tests/pointwise/test_rows_and_blocks.py \
		tests/quantized/test_four_bits.py
	$(SANITIZED) -k "ragged or adapters_are or every_activation or frozen or spares" tests/mlp/test_products.py \
		tests/experts/test_expert_kernels.py tests/fusing/test_lora_layers.py

publish: $(SETUP)
	$(PYTHON) -m scripts.publish $(ARGS)

.venv/installed: requirements-dev.txt requirements-test.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile -r requirements-dev.txt
	touch $@
