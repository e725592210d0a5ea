# Hosts in network namespaces, joined only to each other. Without root the tests are skipped.

.PHONY: test-network bench-network

NETWORK_PACKAGES := iproute2 nftables util-linux

test-network: $(VENV)/ready ## clusters under delay, loss, caps and partitions, and their upgrade
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(NETWORK_PACKAGES)
	@$(MAKE) $(JOBS) test-built
	$(WITH_BUILD) $(PYTEST_ENV) $(VENV)/bin/python -m pytest -n $(TEST_JOBS) tests/network

bench-network: $(VENV)/ready ## fetches over capped flows, and beside a slow owner; needs root
	@scripts/install-packages $(NETWORK_PACKAGES)
	@$(MAKE) all
	@$(WITH_BUILD):$(CURDIR)/bench PATH="$(abspath $(BUILD))/bin:$$PATH" \
		$(VENV)/bin/python -m netlab $(BENCH_FLAGS)
