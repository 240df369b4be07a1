# Each command has a virtual environment of its own under .venv, made from pinned versions.
PYTHON ?= python3
PROGRAMS ?= 2000
GPU_PROGRAMS ?= 100
SEED ?= 0
PARALLEL = -q -n auto --maxprocesses 8 --dist worksteal
PYTEST = .venv/dev/bin/pytest $(PARALLEL)
export NO_MKDOCS_2_WARNING = 1
# Many tests start Python, which would compile every module again each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint style types manual quick conformance matrix arm apple7 large fuzz fuzz-gpu bench bench-gpu docs clean
.PRECIOUS: .venv/%/ready

# make demo PHOTO=path/to/picture.jpg
demo: .venv/demo/ready
	.venv/demo/bin/python tutorials/quickstart.py $(if $(PHOTO),"$(PHOTO)")

# The linters come first, since a test reuses mypy's cache.
test:
	$(MAKE) --jobs 2 lint
	$(MAKE) quick

lint: types manual style

types: .venv/dev/ready
	.venv/dev/bin/mypy --strict

manual: .venv/dev/ready
	.venv/dev/bin/mkdocs build --strict --quiet

style: .venv/dev/ready
	.venv/dev/bin/ruff check .
	.venv/dev/bin/ruff format --check .
	PYTHONPATH=. .venv/dev/bin/lint-imports

quick: .venv/dev/ready .venv/wheels/ready
	$(PYTEST) -m 'not sweep' $(OPTIONS)

# The slow tests: conformance on every GPU interpreter and on jax, the fuzzers' long runs, planted
# bugs, the vendors' toolchains, the service, a Dask cluster, the pretrained models, and the package
# as others install it. `conformance` samples the slowest interpreters' cases; `matrix` runs all.
# With as many units as a small GPU, PoCL gets the same plans on any host, and tiles that it
# compiles sooner.
conformance: SAMPLE = --sample
conformance matrix: .venv/dev/ready .venv/oldest-nvrtc/ready
	POCL_MAX_PTHREAD_COUNT=16 $(PYTEST) -m sweep --ignore tests/large $(SAMPLE) $(OPTIONS)

# `llvm`'s conformance on 64-bit Arm, under QEMU. It needs Debian.
# make arm OPTIONS='-k sorting'
arm: .venv/arm/ready
	.venv/arm/python -m pytest $(PARALLEL) gpudsl/testing/conformance --gpudsl llvm $(OPTIONS)

# Writes the Metal text for the M1's family to build/apple7, and compiles it. It needs Xcode.
apple7: .venv/dev/ready
	.venv/dev/bin/python -m tests.apple7 build/apple7

large: .venv/dev/ready
	.venv/dev/bin/pytest -q -m sweep tests/large

# Each test runs that many programs, or a twentieth of them if it transforms them.
fuzz: .venv/dev/ready
	$(PYTEST) -k 'agree and not short_run' tests/fuzz tests/compiler/test_random_programs.py \
		--ignore tests/fuzz/test_transforms.py --gpudsl cpu,llvm --programs $(PROGRAMS) --first-seed $(SEED)
	$(PYTEST) -k 'agree and not short_run' tests/fuzz/test_transforms.py \
		--gpudsl cpu,llvm --programs $$(( ($(PROGRAMS) + 19) / 20 )) --first-seed $(SEED)

fuzz-gpu: .venv/dev/ready
	$(PYTEST) -k agree tests/fuzz tests/compiler/test_random_gpu_programs.py \
		--gpudsl cuda-sim,metal-sim,opencl,jax --programs $(GPU_PROGRAMS) --first-seed $(SEED)

# Copy its chart to docs/performance.svg when that page's figures are renewed.
bench: .venv/bench/ready
	rm -f build/ratios.json
	for each in "" .layers .gradients .loops .kernels .numerics .simulation .resnet .embeddings .language; do \
		.venv/bench/bin/python -m benchmarks$$each --ratios build/ratios.json && echo || exit; \
	done
	.venv/bench/bin/python -m benchmarks.chart build/ratios.json build/performance.svg
	.venv/bench/bin/python -m benchmarks.latency
	echo && .venv/bench/bin/python -m benchmarks.scaling
	echo && .venv/bench/bin/python -m benchmarks.pipelines
	echo && .venv/bench/bin/python -m benchmarks.to_jax

# make bench-gpu OPTIONS='timings --scale 0.1 --only softmax'
bench-gpu: .venv/bench-gpu/ready
	.venv/bench-gpu/bin/python -m benchmarks.gpu_check $(OPTIONS)

docs: .venv/dev/ready
	.venv/dev/bin/mkdocs serve

clean:
	rm -rf .venv site build *.egg-info

# torch pins NVIDIA's libraries itself.
.venv/bench/ready .venv/bench-gpu/ready: UNPINNED = -e '/^cuda-/d' -e '/^nvidia-/d'

.venv/%/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpudsl needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv --clear .venv/$*
	sed -e '/^#/d' $(UNPINNED) constraints.txt > .venv/$*/pins.txt
	.venv/$*/bin/python -m pip install --quiet --constraint .venv/$*/pins.txt --editable '.[$*]'
	touch $@

# The tests read pyobjc's description of Metal from its macOS wheel, on any system. pip takes a wheel
# for this macOS or any older one, and each Python has its own oldest.
.venv/wheels/ready: .venv/dev/ready
	rm -rf $(@D)
	.venv/dev/bin/python -m pip download --quiet --constraint constraints.txt --no-deps \
		--platform macosx_15_0_universal2 --only-binary=:all: --dest $(@D) pyobjc-framework-Metal
	touch $@

# The tests compile the benchmarks with it too. It has no wheel for macOS or Arm, where they skip.
.venv/oldest-nvrtc/ready: .venv/dev/ready
	rm -rf $(@D) && mkdir $(@D)
	.venv/dev/bin/python -m pip install --quiet --constraint constraints.txt --no-deps \
		--only-binary=:all: --target $(@D) \
		'nvidia-cuda-nvrtc-cu12; sys_platform == "linux" and platform_machine == "x86_64"'
	touch $@

.venv/arm/ready: .ci/arm-python constraints.txt
	rm -rf $(@D)
	$(PYTHON) -m venv $(@D)/host
	.ci/arm-python $(@D) $(@D)/host/bin/python -m pip
	touch $@
