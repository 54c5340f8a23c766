export PATH := $(HOME)/.cargo/bin:$(PATH):/usr/sbin:/sbin

# Namespaces and VMs need root. Only the programs run as root; cargo does not.
AS_ROOT := $(if $(filter 0,$(shell id -u)),env,sudo -E env) PATH=$(PATH)
RUNNER := CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='$(AS_ROOT)'
CARGO_TEST := $(RUNNER) cargo test --locked --workspace
PEERS := target/peers
BENCH := *
MINUTES := 30

.PHONY: bench build deb dist install demo fixtures lint soak test test-full test-setup

build:
	tools/packages build run
	cargo build --locked --release

install: build
	$(AS_ROOT) install target/release/postern /usr/local/bin/
	if [ -e /etc/apparmor.d/abi/4.0 ] && aa-enabled --quiet; then \
		$(AS_ROOT) install -m644 tools/packaging/apparmor /etc/apparmor.d/postern && \
		$(AS_ROOT) apparmor_parser --replace /etc/apparmor.d/postern; \
	fi

deb:
	tools/packages build run
	cargo build --locked --profile dist
	tools/deb target/dist/postern target

dist: deb
	tools/tarball target/dist/postern target

demo: build
	tools/packages demo
	$(AS_ROOT) python3 -B tools/demo/demo.py target/release/postern

test: lint test-setup
	$(CARGO_TEST)

test-full: lint test-setup
	tools/packages full
	tools/test-tools
	tools/build-release
	$(CARGO_TEST) --no-fail-fast -- --include-ignored

bench: build
	tools/packages bench
	tools/lab-qemu
	test -x $(PEERS)/bin/mitmdump || { python3 -m venv $(PEERS) && $(PEERS)/bin/pip install -q mitmproxy; }
	$(AS_ROOT) target/release/postern prepare
	$(RUNNER) cargo bench --locked --bench '$(BENCH)'

soak: test-setup
	POSTERN_SOAK_MINUTES=$(MINUTES) $(CARGO_TEST) --test e2e soak:: -- --ignored --nocapture

fixtures: test-setup
	tools/build-release
	$(CARGO_TEST) --test e2e upgrade::fixtures::the_release_writes -- --ignored
	cp target/tmp/released/*.tar.gz tests/e2e/fixtures/released/

test-setup:
	tools/packages build run test
	tools/lab-qemu
	tools/test-clients
	$(CARGO_TEST) --no-run
	$(AS_ROOT) target/debug/postern prepare base code-interpreter

lint:
	tools/packages build test
	tools/test-clients
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	tools/lint-scripts
