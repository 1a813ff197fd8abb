# The guest's default userland: u-root's core commands and our sh and env,
# linked into two busybox binaries. guest/userland is a module of its own, so that
# the library's users do not inherit u-root's dependencies; the tool lines of its
# go.mod are the list of commands.
#
# gobusybox never builds incrementally, so the archive is cached under a hash of
# its sources and of the Go release, and outlives `make clean`.

BUILD ?= build
USERLAND_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/torpor/userland

userland_sources := guest/userland/go.mod guest/userland/go.sum mk/guest.mk \
	$(filter-out %_test.go,$(wildcard guest/userland/*/*.go))
userland_commands = ./sh ./env $(shell grep -o 'github.com/u-root/u-root/cmds/.*' guest/userland/go.mod)
# Every command pays at each start for the packages linked beside it. These bring
# TLS, HTTP and a probe of the CPU whose every step is an exit from the guest.
userland_network = $(filter %/ip %/netcat %/ping %/wget,$(userland_commands))
userland_core = $(filter-out $(userland_network),$(userland_commands))
# These flags also let the build share the compiled standard library with ours.
makebb = go tool makebb -go-enable-inlining -go-no-trimpath

$(BUILD)/share/torpor/userland.cpio: $(userland_sources)
	@mkdir -p $(@D) '$(USERLAND_CACHE)'
	@set -e; \
	cached='$(USERLAND_CACHE)'/$$({ go env GOVERSION; cat $(userland_sources); } | sha256sum | cut -c1-16).cpio; \
	if [ ! -s "$$cached" ]; then \
		echo 'Building the guest userland (once; a minute or two)' >&2; \
		work=$$(mktemp -d '$(USERLAND_CACHE)'/build.XXXXXX); trap 'rm -rf "$$work"' EXIT; \
		(cd guest/userland && export CGO_ENABLED=0 GOWORK=off && go mod download && \
			$(makebb) -o "$$work/bb" $(userland_core) >"$$work/log" 2>&1 && \
			$(makebb) -o "$$work/bb-net" $(userland_network) >"$$work/log" 2>&1 && \
			go run ./pack "$$work/bb" '$(notdir $(userland_core))' "$$work/bb-net" '$(notdir $(userland_network))' >"$$work/cpio" \
		) || { cat "$$work/log" >&2; exit 1; }; \
		mv "$$work/cpio" "$$cached"; \
	fi; \
	cp "$$cached" $@.tmp && mv $@.tmp $@

.PHONY: test-userland
test-userland:
	cd guest/userland && export CGO_ENABLED=0 && go vet ./... && go test ./...
