# Real routers in front of real engines. They listen on every address, so they get a network of
# their own.

.PHONY: test-routers demo-router

ROUTERS := build/routers
$(ROUTERS)/ready: scripts/install-routers $(VLLM_VENV)/ready
	@rm -rf $(@D)
	@scripts/install-routers $(@D) $(VLLM_VENV)/bin/pip
	@touch $@

WITH_ROUTERS = $(WITH_BUILD):$(abspath $(ROUTERS)):$(CURDIR)/tests:$(CURDIR)/bench

test-routers: $(ROUTERS)/ready ## Dynamo's indexer and vllm-router, in front of two real engines
	@scripts/install-packages iproute2
	@$(MAKE) all
	$(WITH_ROUTERS) scripts/on-loopback $(VLLM_VENV)/bin/pytest -rfEPs tests/routers

demo-router: $(ROUTERS)/ready ## chats through a router, which find their hosts after every restart
	@scripts/install-packages iproute2
	@$(MAKE) all
	@model=$$($(WITH_ROUTERS) $(VLLM_VENV)/bin/python -c 'import huggingface_hub as hub, harness.vllm_process as p; \
		print(hub.snapshot_download(p.MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))') && \
		$(WITH_ROUTERS) scripts/on-loopback $(VLLM_VENV)/bin/python tests/routers/demo.py "$$model"
