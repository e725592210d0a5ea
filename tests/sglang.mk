# SGLang on the CPU: its tests, demo and benchmark.

.PHONY: test-sglang test-sglang-engines test-sglang-pools demo-sglang bench-sglang

SGLANG := build/sglang
$(SGLANG)/ready: scripts/install-sglang $(VLLM_VENV)/ready
	@scripts/install-packages g++ libssl-dev
	@scripts/install-sglang $(VLLM_VENV) $(@D)
	@touch $@

SGLANG_PATH := $(abspath $(SGLANG)):$(CURDIR)/tests/sglang_engine/stand_ins
WITH_SGLANG = $(WITH_BUILD):$(SGLANG_PATH):$(CURDIR)/bench PATH="$(abspath $(VLLM_VENV))/bin:$$PATH" \
	SGLANG_USE_CPU_ENGINE=1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 \
	DO_NOT_TRACK=1 scripts/on-loopback
# The model is fetched first, since the engine has no network.
FETCH_MODEL = PYTHONPATH=bench $(VLLM_VENV)/bin/python -m serving.models

test-sglang: $(SGLANG)/ready ## the connector with real SGLang on the CPU
	@scripts/install-packages iproute2 fuse3
	@$(MAKE) all
	@$(MAKE) -k -j2 --output-sync test-sglang-engines test-sglang-pools

# Side by side, since an engine's start leaves a core idle.
SGLANG_PYTEST = $(WITH_SGLANG) $(VLLM_VENV)/bin/python -m pytest -W ignore
SGLANG_ENGINE_TESTS := tests/sglang_engine/test_real_engine.py
test-sglang-engines:
	@$(SGLANG_PYTEST) $(SGLANG_ENGINE_TESTS)
test-sglang-pools:
	@$(SGLANG_PYTEST) tests/sglang_engine --ignore $(SGLANG_ENGINE_TESTS)

demo-sglang: $(SGLANG)/ready ## real SGLang on the CPU, across its restart and the sidecar's kill
	@scripts/install-packages iproute2
	@$(MAKE) all
	@$(FETCH_MODEL)
	@$(WITH_SGLANG) scripts/demo-sglang $(BUILD)/bin $(VLLM_VENV)/bin/python

bench-sglang: $(SGLANG)/ready ## SGLang's first token after a restart, and its pace when nothing hits
	@scripts/install-packages iproute2
	@$(MAKE) all
	@$(FETCH_MODEL)
	@$(WITH_SGLANG) scripts/with-sidecar $(BUILD)/bin $(VLLM_VENV)/bin/python -m sglang_connector \
		$(BENCH_FLAGS)
