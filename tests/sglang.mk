# SGLang on the CPU: its tests, demo and benchmark.

.PHONY: test-sglang demo-sglang bench-sglang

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
	@$(WITH_SGLANG) $(VLLM_VENV)/bin/python -m pytest -W ignore tests/sglang_engine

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
