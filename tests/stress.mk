# The simulator, the fuzzers and the soak test. The Makefile includes it.

.PHONY: sim fuzz fuzz-built soak kills jitter

# An archive, so that a test can link a faulty copy of any file in its place.
$(BUILD)/tests/libservers.a: $(filter-out %/main.o,$(SIDECAR_OBJECTS) $(META_SERVER_OBJECTS))
	@mkdir -p $(@D) && rm -f $@ && $(AR) qcs $@ $^

$(BUILD)/tests/sim: $(call objects,tests/sim/*.c) $(BUILD)/tests/libservers.a $(SHARED_PARTS)
	$(call link,$(SIDECAR_LIBS))

test-built: $(BUILD)/tests/sim

SEED ?= 1000
SEEDS ?= 2000
SIM_JOBS ?= $(shell nproc)
sim: ## SEEDS times 50,000 simulated events, from SEED on, on all cores
	@scripts/install-packages $(BUILD_PACKAGES)
	@$(MAKE) $(JOBS) $(BUILD)/tests/sim
	@tests/sim/run $(BUILD)/tests/sim $(SEED) $(SEEDS) $(SIM_JOBS)

FUZZERS := $(filter-out fuzz,$(basename $(notdir $(wildcard tests/fuzz/*.c))))
FUZZ_SECONDS ?= 600
FUZZ_FLAGS := -O1 -g -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all

$(FUZZERS:%=$(BUILD)/tests/fuzz-%): $(BUILD)/tests/fuzz-%: $(BUILD)/obj/tests/fuzz/%.o \
		$(call objects,tests/fuzz/fuzz.c bench/trace.c bench/lines.c bench/bench.c) \
		$(BUILD)/tests/libservers.a $(SHARED_PARTS)
	$(call link,-fsanitize=fuzzer $(SIDECAR_LIBS) -larchive -lm $(WRAPPED))

$(BUILD)/tests/fuzz-valkey: WRAPPED := -Wl,--wrap=address_connect

fuzz-built: $(FUZZERS:%=$(BUILD)/tests/fuzz-%)
	@:

fuzz: ## each of FUZZERS for FUZZ_SECONDS, after the inputs that once failed
	@scripts/install-packages $(BUILD_PACKAGES) clang libclang-rt-dev
	@$(MAKE) $(JOBS) fuzz-built BUILD=build/fuzz CC=clang CFLAGS='$(FUZZ_FLAGS)'
	@printf '%s\n' $(FUZZERS) | xargs -P $(or $(FUZZ_JOBS),$(shell nproc)) -n 1 tests/fuzz/run build/fuzz $(FUZZ_SECONDS)

$(BUILD)/tests/libjitter.so: $(BUILD)/obj/tests/jitter/jitter.o
	$(call link,-shared)

jitter: $(BUILD)/tests/libjitter.so ## the system tests, with every process's threads stalled at random
	@$(MAKE) test PYTEST_ENV='LD_PRELOAD=$(abspath $<)'

KILLS ?= 1000
soak: $(VENV)/ready ## a cluster with a 0.1 host under KILLS kills, resizes, erasures and drains
	@scripts/install-packages fuse3
	@$(MAKE) all
	$(WITH_BUILD) KILLS=$(KILLS) SEED=$(SEED) SOAK_MINUTES=$(SOAK_MINUTES) \
		$(VENV)/bin/python -m pytest -s -rs tests/soak/test_soak.py

kills: $(VENV)/ready ## kill a sidecar at random points of migrating, resizing and erasing
	@$(MAKE) all
	$(WITH_BUILD) KILLS=$(KILLS) SEED=$(SEED) $(VENV)/bin/python -m pytest -s tests/soak/test_kills.py
