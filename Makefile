# Needs only Python 3: uv goes into .uv, and builds .venv from the lock file.
UV := .uv/bin/uv
BIN := .venv/bin
# tests/conftest.py orders the files by duration; pytest-xdist would order them by test count.
PYTEST_OPTIONS := -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-lowest benchmarks gpu lint install install-dev install-benchmarks

demo: install
	$(BIN)/difftumor demo

test: lint
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_OPTIONS) -m "not slow"

# What does not fit into the 20 minutes of `make test`. Run it before a release.
test-slow: install-dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_OPTIONS) -m slow

# The tests again, on the oldest versions that pyproject.toml allows.
test-lowest: install-dev
	$(UV) venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(UV) pip install --quiet --python .venv-lowest --resolution lowest-direct --editable .[radiomics]
	$(UV) pip install --quiet --python .venv-lowest hypothesis ipykernel nbclient pytest-xdist salib
	OPENBLAS_NUM_THREADS=1 .venv-lowest/bin/pytest $(PYTEST_OPTIONS)

# Rewrites docs/benchmarks. Needs DIFFTUMOR_DATA, and the programs jags and chromium.
benchmarks: install-benchmarks
	$(BIN)/python -m benchmarks

gpu: $(UV)
	$(UV) sync --locked --inexact --extra cuda
	$(BIN)/python -c "import jax; assert jax.default_backend() == 'gpu', 'JAX finds no GPU'"
	DIFFTUMOR_TEST_OPTIMIZED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false $(MAKE) test test-slow benchmarks

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

install: $(UV)
	$(UV) sync --locked --inexact --compile-bytecode --no-default-groups

install-dev: $(UV)
	$(UV) sync --locked --inexact --compile-bytecode --extra radiomics

install-benchmarks: $(UV)
	$(UV) sync --locked --inexact --compile-bytecode --extra radiomics --group benchmarks

# Run from /, where .python-version cannot point pyenv at a version that it lacks.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv
