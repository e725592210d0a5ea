# Installing and packing. The Makefile includes it.

PREFIX ?= /usr/local
# Debian's zsh reads site-functions only under /usr/local.
ZSH_FOLDER ?= site-functions
ROOT = $(DESTDIR)$(PREFIX)
IMAGE ?= kvring:$(VERSION)
CONTAINER_TOOL ?= $(if $(shell command -v podman),podman,docker)
# The OCI format has no field for a health check.
IMAGE_FLAGS ?= $(if $(findstring podman,$(CONTAINER_TOOL)),--format docker)
MAN_PAGES := $(addprefix $(BUILD)/man/,kvringd.8 kvring-meta.8 ipcctl.1 kvring-bench.1)

.PHONY: install installed deb wheel image test-packages

$(MAN_PAGES): $(PROGRAMS) packaging/man/common.inc
	@mkdir -p $(@D)
	@help2man --no-info --section $(subst .,,$(suffix $@)) --version-string $(VERSION) \
		--name "$$($(BUILD)/bin/$(basename $(@F)) --help | sed -n '2{s/\. .*//;s/\.$$//;p}')" \
		--include packaging/man/common.inc --output $@ $(BUILD)/bin/$(basename $(@F))

install: ## install under PREFIX (/usr/local), below DESTDIR
	@scripts/install-packages $(BUILD_PACKAGES) help2man
	@$(MAKE) $(JOBS) installed

installed: $(PROGRAMS) $(LIBRARIES) $(MAN_PAGES)
	install -D -t "$(ROOT)/bin" $(PROGRAMS)
	install -D -m 644 -t "$(ROOT)/include" client/include/kvring.h
	install -D -m 644 -t "$(ROOT)/lib" $(BUILD)/lib/libkvring.a
	install -m 644 $(BUILD)/lib/libkvring.so "$(ROOT)/lib/libkvring.so.$(VERSION)"
	ln -sf libkvring.so.$(VERSION) "$(ROOT)/lib/$(SONAME)"
	ln -sf $(SONAME) "$(ROOT)/lib/libkvring.so"
	sed 's|@PREFIX@|$(PREFIX)|; s|@VERSION@|$(VERSION)|' client/kvring.pc.in | \
		install -D -m 644 /dev/stdin "$(ROOT)/lib/pkgconfig/kvring.pc"
	for unit in kvringd kvring-meta; do \
		sed 's|@BINDIR@|$(PREFIX)/bin|' packaging/systemd/$$unit.service.in | \
		install -D -m 644 /dev/stdin "$(ROOT)/lib/systemd/system/$$unit.service" || exit; done
	install -D -m 644 packaging/systemd/sysusers.conf "$(ROOT)/lib/sysusers.d/kvring.conf"
	install -D -m 644 packaging/systemd/tmpfiles.conf "$(ROOT)/lib/tmpfiles.d/kvring.conf"
	install -D -m 644 -t "$(ROOT)/share/man/man1" $(filter %.1,$(MAN_PAGES))
	install -D -m 644 -t "$(ROOT)/share/man/man3" packaging/man/libkvring.3
	install -D -m 644 -t "$(ROOT)/share/man/man8" $(filter %.8,$(MAN_PAGES))
	for program in $(notdir $(PROGRAMS)); do \
		$(BUILD)/bin/$$program --completion bash | \
		install -D -m 644 /dev/stdin "$(ROOT)/share/bash-completion/completions/$$program" && \
		$(BUILD)/bin/$$program --completion zsh | \
		install -D -m 644 /dev/stdin "$(ROOT)/share/zsh/$(ZSH_FOLDER)/_$$program" || exit; done
	install -D -m 644 -t "$(ROOT)/share/kvring" packaging/seccomp.json packaging/monitoring/*
	install -D -m 644 -t "$(ROOT)/share/doc/libkvring-dev/examples" client/examples/roundtrip.c
	@$(if $(CUDA_INCLUDE),:,echo 'This build is for host memory only: no cuda.h was found (see docs/gpu.md).')

# The test tools bring cuda.h.
deb: $(VENV)/ready ## Debian packages, in build/deb
	@scripts/install-packages build-essential debhelper
	@rm -rf $(BUILD)/deb
	@$(MAKE) -s install PREFIX=/usr ZSH_FOLDER=vendor-completions \
		DESTDIR=$(abspath $(BUILD))/deb/source/debian/tmp
	@MAKEFLAGS= packaging/build-debs $(VERSION) $(BUILD)/deb

wheel: $(VENV)/ready ## the Python package with its own libkvring, in build/wheel
	@rm -rf $(BUILD)/wheel build/setuptools
	$(VENV)/bin/pip wheel -q --no-deps --wheel-dir $(BUILD)/wheel .

image: ## the container image, with podman or docker
	$(CONTAINER_TOOL) build $(IMAGE_FLAGS) --file packaging/Containerfile --tag $(IMAGE) .

PACKAGE_TEST_PACKAGES := podman buildah runc mmdebstrap git man-db iproute2 nftables openssl \
	redis-server
PACKAGE_TOOLS := build/package-tools
# Only promtool is taken from its package, whose installation would start a server.
$(PACKAGE_TOOLS)/ready: tests/packages/requirements.txt $(VENV)/ready
	@rm -rf $(@D) && $(PYTHON) -m venv $(@D) && $(@D)/bin/pip install -q --no-compile -r $<
	@cd $(@D) && apt-get -qq -o APT::Sandbox::User=root download prometheus && dpkg-deb --fsys-tarfile prometheus_*.deb | \
		tar -x --strip-components 2 ./usr/bin/promtool && rm prometheus_*.deb
	@touch $@

KUBERNETES_TOOLS := build/kubernetes-tools
# Debian has none of these. Without micromamba, the tests that need them are skipped.
$(KUBERNETES_TOOLS)/ready: tests/packages/conda-packages.txt
	@if command -v micromamba >/dev/null; then \
		echo "Installing Helm, Kubernetes and etcd into $(@D)" && rm -rf $(@D) && \
		micromamba create -q -y -p $(abspath $(@D)) --override-channels -c conda-forge -f $< && \
		touch $@; fi

test-packages: ## the image, the Debian packages, the wheel and the Helm chart, each put to use
	@scripts/install-packages $(PACKAGE_TEST_PACKAGES)
	@$(MAKE) deb wheel $(PACKAGE_TOOLS)/ready $(KUBERNETES_TOOLS)/ready all
	$(WITH_BUILD) PATH="$$PATH:$(abspath $(PACKAGE_TOOLS))/bin" \
		$(VENV)/bin/python -m pytest -n 2 --dist loadgroup tests/packages
