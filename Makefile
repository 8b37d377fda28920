# Each target sets up what it needs, in .venv or .envs.
PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
PYTEST := -m pytest -n 2 --dist worksteal
# torch:python, for `make versions`. `make test` covers torch 2.13 on the Python that made .venv.
VERSIONS := 2.8:3.13 2.14:3.13
# These test the probe's own structure, which no release of torch changes. `make test` runs them.
SAME_ON_ANY_TORCH := --ignore tests/core/test_architecture.py \
  --deselect tests/core/test_harmless.py::test_a_fault_anywhere_in_capture_becomes_one_note

.PHONY: demo test lint versions torch-tests pretrained deepspeed bench picture

demo: .venv/demo
	$(BIN)/python examples/demo.py
	@echo; echo '3. `autograd-probe fix` tries each repair on a script, and shows those that hold:'; echo
	$(BIN)/autograd-probe fix examples/two_losses.py

test: .venv/test
	$(BIN)/python $(PYTEST)
	$(BIN)/python $(PYTEST) -q tests/device

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --exclude tests/cases .
	$(BIN)/mypy

versions:
	set -e; for pair in $(VERSIONS); do \
	  env=.envs/torch-$${pair%:*}; \
	  test -d $$env || micromamba create -q -y -p $(CURDIR)/$$env -c conda-forge \
	    python=$${pair#*:} pytorch-cpu=$${pair%:*} numpy networkx pytest pytest-xdist; \
	  PYTHONPATH=$(CURDIR) $$env/bin/python $(PYTEST) -q tests/core $(SAME_ON_ANY_TORCH); \
	done

# PyTorch's own test_autograd.py, plain and under the probe. TESTS="test_a TestB" runs only those.
torch-tests: .envs/torch-tests/ready
	OMP_NUM_THREADS=1 .envs/torch-tests/bin/python tests/torch_suite/run.py $(TESTS)

# Downloads two models from the Hugging Face Hub. timm needs a torchvision that matches its torch.
pretrained:
	test -d .envs/pretrained || { $(PYTHON) -m venv .envs/pretrained && \
	  .envs/pretrained/bin/pip install -q torch==2.14.1 torchvision==0.29.1 transformers timm pytest; }
	.envs/pretrained/bin/python -m pytest tests/pretrained

# The first run compiles DeepSpeed's operators for the CPU, which needs g++ and a few minutes.
deepspeed:
	test -d .envs/deepspeed || { $(PYTHON) -m venv .envs/deepspeed && .envs/deepspeed/bin/pip install -q $(TORCH) numpy && \
	  DS_ACCELERATOR=cpu .envs/deepspeed/bin/pip install -q $(TORCH) deepspeed==0.20.4 pytest; }
	.envs/deepspeed/bin/python -m pytest tests/jobs/test_job_deepspeed.py

bench: .venv/test
	status=0; for name in overhead scale page; do $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

picture: .venv/demo
	$(BIN)/python examples/readme_picture.py

.venv/demo: setup.cfg setup.py
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q $(TORCH) numpy -e '.[draw]'
	touch $@

.venv/test: .venv/demo
	$(BIN)/pip install -q $(TORCH) -e '.[test,frameworks,lint]'
	touch $@

# This build of torch ships its tests. They import expecttest, which is pure Python and comes from .venv.
.envs/torch-tests/ready: | .venv/test
	test -d $(@D) || micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge \
	  pytorch=2.8.0=cpu_mkl_py312_hc2aea08_100 numpy networkx pytest
	cp -r $(BIN)/../lib/python3*/site-packages/expecttest $(@D)/lib/python3.12/site-packages/
	touch $@
