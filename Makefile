# `make help` lists the targets. Programs go to build/bin and libraries to build/lib.

BUILD ?= build
CFLAGS ?= -O2 -g
PYTHON ?= python3
OBJCOPY ?= objcopy

VERSION := $(shell sed -n 's/.*KVRING_VERSION "\(.*\)"/\1/p' base/version.h)
SONAME := libkvring.so.0
JOBS := $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))
MAKEFLAGS += --no-print-directory
.DELETE_ON_ERROR:

BUILD_PACKAGES := gcc libc6-dev pkg-config libxxhash-dev libsodium-dev libjansson-dev \
	libnuma-dev libhiredis-dev liburing-dev liburcu-dev libibverbs-dev libmicrohttpd-dev \
	libncurses-dev libarchive-dev libssl-dev libuv1-dev python3 \
	$(if $(shell command -v gnuplot),,gnuplot-nox)
TEST_PACKAGES := check python3-venv fuse3 redis-server tmux spin bzip2 xz-utils zstd openssl zsh
RDMA_PACKAGES := qemu-system-x86 busybox-static cpio kmod xz-utils iproute2 ibverbs-providers
LINT_PACKAGES := clang-format clang-tidy

WARNINGS := -Wall -Wextra -Wconversion -Wshadow -Wformat=2 -Wstrict-prototypes \
	-Wmissing-prototypes -Wno-missing-field-initializers
# The folder with cuda.h, 12.8 or later: a toolkit's, or that of NVIDIA's wheel in the test tools.
ifeq ($(origin CUDA_INCLUDE),undefined)
CUDA_INCLUDE := $(patsubst %/,%,$(dir $(firstword $(shell grep -sl cuMemcpyBatchAsync_v12080 \
	$(addsuffix /include/cudaTypedefs.h,$(CUDA_HOME) /usr/local/cuda /usr) \
	build/venv/lib/*/site-packages/nvidia/cuda_runtime/include/cudaTypedefs.h))))
endif
GPU := $(if $(CUDA_INCLUDE),cuda,no_cuda)
CUDA_FLAGS := $(if $(CUDA_INCLUDE),-DKVRING_CUDA -isystem $(CUDA_INCLUDE))
LANGUAGE := -std=gnu11 -D_GNU_SOURCE -I. -Iclient/include $(CUDA_FLAGS)
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) -fPIC -fno-semantic-interposition -pthread $(CPPFLAGS) $(CFLAGS)
LINK = $(CC) -pthread $(CFLAGS) $(LDFLAGS)

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard $(1)))
SHARED_PARTS := $(BUILD)/obj/libparts.a
LIBRARY_OBJECTS := $(call objects,client/*.c client/$(GPU)/*.c)
DIRECTORY_OBJECTS := $(call objects,meta/*.c meta/valkey/*.c)
META_SERVER_OBJECTS := $(call objects,meta/server/*.c)
SIDECAR_OBJECTS := $(DIRECTORY_OBJECTS) \
	$(call objects,sidecar/*.c sidecar/*/*.c sidecar/*/$(GPU)/*.c sidecar/peer/*/*.c \
	sidecar/store/*/*.c)
TLS_LIBS := -lssl -lcrypto
SIDECAR_LIBS := -lsodium -ljansson -lnuma -lxxhash -luring -lurcu-cds -lurcu-memb -lurcu-common \
	-lhiredis -libverbs -lmicrohttpd -luv $(TLS_LIBS) -lm
PROGRAMS := $(addprefix $(BUILD)/bin/,kvringd kvring-meta ipcctl kvring-bench)
LIBRARIES := $(addprefix $(BUILD)/lib/,libkvring.so libkvring.a pkgconfig/kvring.pc)
PYTHON_PACKAGE := $(BUILD)/python/kvring/libkvring.so

.PHONY: all built help clean demo demo-cluster demo-vllm test test-built test-long test-rdma test-vllm \
	test-vllm-engines test-vllm-scheduler test-vllm-older \
	bench bench-queue bench-serving bench-vllm test-gpu gpu-bundle test-sanitizers \
	lint lint-installed format

all: ## build the programs, the library and the Python package
	@scripts/install-packages $(BUILD_PACKAGES)
	@$(MAKE) $(JOBS) built

built: $(PROGRAMS) $(LIBRARIES) $(PYTHON_PACKAGE)
	@$(if $(CUDA_INCLUDE),:,echo 'This build is for host memory only: no cuda.h was found (see docs/gpu.md).')

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' $(filter-out %.d,$(MAKEFILE_LIST)) | awk -F'|' '{printf "%-16s %s\n", $$1, $$2}'

clean: ## remove everything that was built
	rm -rf $(BUILD)

# ---- Building ----

# Its name changes with the header's folder, so that finding CUDA later rebuilds everything.
CUDA_STAMP := $(BUILD)/obj/cuda$(subst /,-,$(CUDA_INCLUDE)).stamp
$(CUDA_STAMP):
	@mkdir -p $(@D) && rm -f $(@D)/cuda*.stamp && touch $@

$(BUILD)/obj/%.o: %.c Makefile $(CUDA_STAMP)
	@mkdir -p $(@D)
	@echo "  CC    $<"
	@$(COMPILE) -MMD -MP -c $< -o $@

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)

# An archive, so that each program takes only what it calls, and libkvring needs libc alone.
$(SHARED_PARTS): $(call objects,base/*.c base/net/*.c base/$(GPU)/*.c shmipc/*.c)
	@rm -f $@ && $(AR) rcs $@ $^

define link
	@mkdir -p $(@D)
	@echo "  LINK  $@"
	@$(LINK) $(filter %.o %.a,$^) $(1) -o $@
endef

$(BUILD)/bin/kvringd: $(SIDECAR_OBJECTS) $(SHARED_PARTS)
	$(call link,$(SIDECAR_LIBS))

$(BUILD)/bin/kvring-meta: $(META_SERVER_OBJECTS) $(call objects,meta/directory.c meta/erasures.c meta/planner.c) \
		$(SHARED_PARTS)
	$(call link,-lsodium -ljansson -lmicrohttpd $(TLS_LIBS))

$(BUILD)/bin/ipcctl: $(call objects,shmipc/ipcctl/*.c) $(SHARED_PARTS)
	$(call link,-ljansson -lncursesw -ltinfo)

BENCH_SOURCES := bench/*.c sidecar/store/*/*.c sidecar/sizing/bare*.c sidecar/copy/stream.c \
	$(if $(CUDA_INCLUDE),bench/cuda/*.c sidecar/copy/plan.c sidecar/copy/cuda/issue.c)
$(BUILD)/bin/kvring-bench: $(call objects,$(BENCH_SOURCES)) $(LIBRARY_OBJECTS) $(DIRECTORY_OBJECTS) \
		$(SHARED_PARTS)
	$(call link,-ljansson -lhiredis -lsodium -lxxhash -larchive $(TLS_LIBS) -lm)

# Never unloaded: it has threads and fork handlers.
SHARED_FLAGS := -shared -Wl,-soname,$(SONAME),--version-script=client/libkvring.map,-z,nodelete
$(BUILD)/lib/libkvring.so: $(LIBRARY_OBJECTS) $(SHARED_PARTS) client/libkvring.map
	$(call link,$(SHARED_FLAGS))
	@ln -sf libkvring.so $(@D)/$(SONAME)

# One object in which only kvr_* is global, so that our inner names cannot clash with a user's.
$(BUILD)/lib/libkvring.a: $(LIBRARY_OBJECTS) $(SHARED_PARTS)
	@mkdir -p $(@D)
	@$(CC) -r -nostdlib $^ -o $(BUILD)/obj/kvring.o
	@$(OBJCOPY) --wildcard --keep-global-symbol='kvr_*' $(BUILD)/obj/kvring.o
	@rm -f $@ && $(AR) rcs $@ $(BUILD)/obj/kvring.o

# The build folder is itself a prefix: PKG_CONFIG_PATH=build/lib/pkgconfig works as it stands.
$(BUILD)/lib/pkgconfig/kvring.pc: client/kvring.pc.in client/include/kvring.h base/version.h
	@install -D -m 644 client/include/kvring.h $(BUILD)/include/kvring.h
	@mkdir -p $(@D)
	@sed 's|@PREFIX@|$(abspath $(BUILD))|; s|@VERSION@|$(VERSION)|' $< >$@

# With the entry point that pip would install, by which vLLM's workers load the plugin.
PYTHON_METADATA := $(BUILD)/python/kvring-$(VERSION).dist-info
$(PYTHON_PACKAGE): $(BUILD)/lib/libkvring.so $(shell find client/python/kvring -name '*.py')
	@rm -rf $(BUILD)/python && mkdir -p $(PYTHON_METADATA) && cp -r client/python/kvring $(@D)
	@printf 'Metadata-Version: 2.1\nName: kvring\nVersion: $(VERSION)\n' >$(PYTHON_METADATA)/METADATA
	@printf '[vllm.general_plugins]\nkvring = kvring.vllm:register\n' >$(PYTHON_METADATA)/entry_points.txt
	@cp $< $@

# ---- Python environments ----

VENV := build/venv
VLLM_VENV := build/venv-vllm
# vLLM is compiled to bytecode on first use; without that, every start takes twice as long.
unexport PYTHONDONTWRITEBYTECODE
WITH_BUILD := TEST_BUILD=$(abspath $(BUILD)) PYTHONPATH=$(abspath $(BUILD))/python

$(VENV)/ready: tests/requirements.txt
	@scripts/install-packages python3-venv
	@echo "Installing the Python test tools into $(VENV)"
	@rm -rf $(VENV) && $(PYTHON) -m venv $(VENV) && $(VENV)/bin/pip install -q -r $<
	@touch $@

$(VLLM_VENV)/ready: scripts/install-vllm
	@scripts/install-packages python3-venv g++
	@PYTHON=$(PYTHON) scripts/install-vllm $(VLLM_VENV)
	@touch $@

# ---- Demos ----

demo: ## a multi-turn workload that is restarted and finds its blocks again
	@$(MAKE) all
	@$(WITH_BUILD) scripts/with-sidecar $(BUILD)/bin scripts/demo $(PYTHON)

demo-cluster: ## chats that move between two sidecars, and hit in each other's RAM and SSD
	@$(MAKE) all
	@$(WITH_BUILD) scripts/demo-cluster $(BUILD)/bin $(PYTHON)

demo-vllm: $(VLLM_VENV)/ready ## the same with real vLLM on the CPU
	@$(MAKE) all
	@$(WITH_BUILD) scripts/with-sidecar $(BUILD)/bin scripts/demo-vllm $(VLLM_VENV)/bin/python

# ---- Tests ----

$(BUILD)/tests/unit: $(call objects,tests/unit/*.c) $(LIBRARY_OBJECTS) \
		$(filter-out %/main.o,$(SIDECAR_OBJECTS) $(META_SERVER_OBJECTS)) $(SHARED_PARTS)
	$(call link,$(SIDECAR_LIBS) $(shell pkg-config --libs check))

STAND_IN_FLAGS := -shared -Wl,-soname,libcuda.so.1,-Bsymbolic
$(BUILD)/tests/stand-in/libcuda.so.1: $(call objects,tests/cuda/*.c)
	$(call link,$(STAND_IN_FLAGS))

# So that Python can put both back ends through one suite.
$(BUILD)/tests/libdirectory.so: $(DIRECTORY_OBJECTS) $(SHARED_PARTS)
	$(call link,-shared -lhiredis -lsodium -ljansson $(TLS_LIBS))

test-built: $(BUILD)/tests/libdirectory.so
test-built: built $(BUILD)/tests/unit $(if $(CUDA_INCLUDE),$(BUILD)/tests/stand-in/libcuda.so.1)
	@:

SYSTEM_TESTS := tests/system
# The tests mostly wait, for processes and timeouts.
TEST_JOBS ?= 3
test: $(VENV)/ready ## the Check and Python suites
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)
	@$(MAKE) $(JOBS) test-built
	$(WITH_BUILD) $(BUILD)/tests/unit
	$(WITH_BUILD) $(PYTEST_ENV) $(VENV)/bin/python -m pytest -n $(TEST_JOBS) -m 'not long' $(SYSTEM_TESTS)

test-long: $(VENV)/ready ## the system tests that build, replay or kill for a long time
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)
	@$(MAKE) $(JOBS) test-built
	$(WITH_BUILD) $(PYTEST_ENV) $(VENV)/bin/python -m pytest -n $(TEST_JOBS) -m long $(SYSTEM_TESTS)

# Soft-RoCE now and then panics the guest's kernel. Only that is tried again, never a failed test.
test-rdma: $(VENV)/ready ## real libibverbs over Soft-RoCE, in an emulated guest
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(RDMA_PACKAGES)
	@$(MAKE) $(JOBS) test-built
	for try in 1 2 3; do \
		RXE_TIMEOUT=900 tests/rdma/rxe-guest.sh env $(WITH_BUILD) \
			tests/rdma/run env $(PYTEST_ENV) $(VENV)/bin/python; \
		status=$$?; [ $$status = 123 ] || break; \
	done; exit $$status

test-vllm: $(VLLM_VENV)/ready ## the connector with real vLLM on the CPU
	@scripts/install-packages curl
	@$(MAKE) all
	@$(MAKE) -k -j2 --output-sync test-vllm-engines test-vllm-scheduler

# Side by side, since each uses one core.
test-vllm-engines:
	@$(WITH_BUILD) $(VLLM_VENV)/bin/pytest -rfEPs tests/engine --ignore-glob '*/test_scheduler_*'
test-vllm-scheduler:
	@$(WITH_BUILD) $(VLLM_VENV)/bin/pytest tests/engine/test_scheduler_*.py

# It has the same torch, so it is laid over the newer one's environment.
OLDER_VLLM := build/vllm-0.30.0
$(OLDER_VLLM)/ready: $(VLLM_VENV)/ready
	@rm -rf $(@D)
	$(VLLM_VENV)/bin/pip install -q --no-deps --no-compile --target $(@D) $(subst -,-cpu==,$(notdir $(@D)))
	@touch $@

test-vllm-older: $(OLDER_VLLM)/ready ## the real scheduler, and a real hybrid, on an older vLLM
	@$(MAKE) all
	$(WITH_BUILD):$(abspath $(OLDER_VLLM)) $(VLLM_VENV)/bin/pytest tests/engine -k 'scheduler or sliding'

PEERS := build/peers
$(PEERS)/ready: bench/report/requirements.txt $(VLLM_VENV)/ready
	@rm -rf $(@D)
	$(VLLM_VENV)/bin/pip install -q --no-deps --no-compile --target $(@D) -r $<
	@chmod +x $(@D)/mooncake/mooncake_master $(@D)/mooncake/mooncake_client
	@touch $@

WITH_PEERS = $(WITH_BUILD):$(CURDIR)/bench:$(abspath $(PEERS)) PATH="$(abspath $(BUILD))/bin:$$PATH"
BENCH_ARGUMENTS = $(if $(TRACE),--trace '$(TRACE)') $(BENCH_FLAGS)

bench: $(PEERS)/ready ## measure beside the limits and the peers, and rewrite docs/performance.md
	@scripts/install-packages redis-server iproute2 fio
	@$(MAKE) all
	@$(WITH_PEERS) scripts/on-loopback $(VLLM_VENV)/bin/python -m report $(BENCH_ARGUMENTS) \
		$(addprefix --trace ,$(TRACES))
	@$(if $(filter --only% --docs%,$(BENCH_FLAGS)),:,$(MAKE) bench-queue BENCH_FLAGS=)

bench-queue: $(VLLM_VENV)/ready ## the first token of an SSD hit that has waited in vLLM's queue
	@scripts/install-packages iproute2
	@$(MAKE) all
	@$(WITH_PEERS) scripts/on-loopback $(VLLM_VENV)/bin/python -m serving.queued \
		--output $(BUILD)/serving/queued $(BENCH_FLAGS)

# The model is fetched first, since the benchmark has no network.
bench-serving: $(PEERS)/ready ## vllm serve under HTTP load, with kvring, the peers and no connector
	@scripts/install-packages iproute2
	@$(MAKE) all
	@$(WITH_PEERS) $(VLLM_VENV)/bin/python -m serving.models
	@$(WITH_PEERS) scripts/on-loopback $(VLLM_VENV)/bin/python -m serving \
		--output $(BUILD)/serving $(BENCH_ARGUMENTS)

bench-vllm: $(VLLM_VENV)/ready ## the time of the scheduler's calls into the connector
	@$(MAKE) all
	@$(WITH_BUILD) scripts/with-sidecar $(BUILD)/bin $(VLLM_VENV)/bin/python bench/vllm_connector.py

test-gpu: $(VENV)/ready ## the GPU suite and benchmark on a real GPU
	@$(MAKE) all
	$(VENV)/bin/pip install -q torch transformers
	@$(WITH_BUILD) scripts/gpu-check $(VENV)/bin/python

gpu-bundle: $(VENV)/ready ## pack those for a GPU host with no network
	@$(MAKE) all
	@scripts/gpu-bundle $(BUILD) $(VENV)/bin/pip

# Python is not built with a sanitizer, so it is given the runtime. Only kvringd is leak-checked.
ASAN_FLAGS := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all
TSAN_FLAGS := -O1 -g -fsanitize=thread -Wno-tsan
THREADED_TESTS := $(patsubst %,tests/system/test_%.py,client failures disk_faults gpu gpu_methods \
	gpu_staged cluster cluster_faults tenants monitoring pool_contents pool_damage ssd_changes \
	erase cluster_erase drain sizing subscriptions encryption directory_queries sources)
test-sanitizers: ## the same suites under ASan with UBSan, and the threaded ones under TSan
	@$(MAKE) test BUILD=build/asan CFLAGS='$(ASAN_FLAGS)' PYTEST_ENV='\
		ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD=$(shell $(CC) -print-file-name=libasan.so)'
	@TSAN_OPTIONS='halt_on_error=1 report_thread_leaks=0 suppressions=$(CURDIR)/tests/tsan.supp' \
		CK_INCLUDE_TAGS=threaded $(MAKE) test BUILD=build/tsan CFLAGS='$(TSAN_FLAGS)' \
		SYSTEM_TESTS='$(THREADED_TESTS)' \
		PYTEST_ENV='LD_PRELOAD=$(shell $(CC) -print-file-name=libtsan.so)'

include packaging/install.mk
# The image is built without the tests.
-include tests/stress.mk tests/routers.mk tests/sglang.mk tests/network.mk

# ---- Linters ----

C_FILES = $(shell find base shmipc client meta sidecar bench tests -name '*.[ch]')

lint: $(VENV)/ready ## clang-format, clang-tidy, ruff and mypy; warnings are errors
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(LINT_PACKAGES)
	@$(MAKE) lint-installed

# In a make of its own, which sees the cuda.h that came with the test tools.
lint-installed:
	@clang-format --dry-run --Werror $(C_FILES)
	@echo $(filter %.c,$(C_FILES)) | xargs -n 1 | \
		xargs -P $(shell nproc) -I {} clang-tidy --quiet {} -- $(LANGUAGE) $(WARNINGS) \
		-fno-caret-diagnostics
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

format: $(VENV)/ready ## rewrite the sources in the project's style
	@clang-format -i $(C_FILES)
	@$(VENV)/bin/ruff format -q .
