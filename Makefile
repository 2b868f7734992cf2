PREFIX ?= /usr/local
# mount(8) looks for its helpers here and nowhere else.
HELPERDIR ?= /sbin
VERSION ?= 0.1.0
FUZZTIME ?= 30s

SOURCES := go.mod go.sum $(shell find cmd config fs heap internal job keyxchg rdma transport -name '*.go' -o -name '*.[ch]')
AS_ROOT := $(if $(filter 0,$(shell id -u)),,-exec 'sudo -E env PATH=$(PATH)')
UNITS = $(shell go list ./... | grep -v /integration)
NFPM := go run github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0

.PHONY: build demo unit test soak fuzz bench lint install uninstall package clean

build: bin/shmemfs bin/share

bin/shmemfs: $(SOURCES)
	@$(if $(filter 0,$(CGO_ENABLED)),:,packaging/needs build)
	go build -trimpath -ldflags '-s -X main.version=$(VERSION)' -o $@ ./cmd/shmemfs

bin/share: bin/shmemfs docs/commands.md docs/options.md
	mkdir -p $@/man/man1 $@/man/man8 $@/bash-completion/completions $@/zsh/site-functions $@/fish/vendor_completions.d
	packaging/man docs/commands.md shmemfs 1 > $@/man/man1/shmemfs.1
	packaging/man docs/options.md mount.shmemfs 8 > $@/man/man8/mount.shmemfs.8
	bin/shmemfs completion bash > $@/bash-completion/completions/shmemfs
	bin/shmemfs completion zsh > $@/zsh/site-functions/_shmemfs
	bin/shmemfs completion fish > $@/fish/vendor_completions.d/shmemfs.fish
	touch $@

demo: bin/shmemfs
	@packaging/needs run
	bin/shmemfs run -n 4 -- examples/ring.sh

# These need no root, no mount and no VM.
unit:
	@$(if $(filter 0,$(CGO_ENABLED)),:,packaging/needs build)
	go test $(UNITS)

# The tests install from the build and the packages, so those come first. The unit tests run
# twice, because the race detector allocates, and only without it can allocations be counted exactly.
test: build package unit
	@packaging/needs build run test
	go test -race $(UNITS)
	go test $(AS_ROOT) -count=1 -timeout 40m ./integration

soak:
	@packaging/needs build run test
	go test -count=1 -timeout 2h -v ./job/state/replica -run 'TestSimulation|TestMemory' -schedules 10000 -changes 1000000 -seed $$$$
	go test $(AS_ROOT) -count=1 -timeout 2h -v ./integration -run 'TestSuite|TestFaults|TestNames|TestInterruptions|TestNothingLeaks|TestVM' -faults 200 -ops 1000000 -soak -seed $$$$

fuzz:
	@packaging/needs build
	@for package in $(UNITS); do for target in $$(go test -list '^Fuzz' $$package | grep ^Fuzz); do \
		go test -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) $$package || exit; done; done

bench:
	@packaging/needs build run test bench
	go run $(AS_ROOT) ./integration/bench $(BENCH)

lint:
	test -z "$$(gofmt -l .)" || { gofmt -d .; exit 1; }
	go vet -tags vm ./...
	CGO_ENABLED=0 go vet ./...
	go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0 run

install: build
	install -D -m 755 bin/shmemfs $(DESTDIR)$(PREFIX)/bin/shmemfs
	cd bin && find share -type f -exec install -D -m 644 {} $(abspath $(DESTDIR)$(PREFIX))/{} \;
	mkdir -p $(DESTDIR)$(HELPERDIR)
	ln -sf $(PREFIX)/bin/shmemfs $(DESTDIR)$(HELPERDIR)/mount.shmemfs

uninstall: build
	cd bin && find share -type f -exec rm -f $(abspath $(DESTDIR)$(PREFIX))/{} \;
	rm -f $(DESTDIR)$(PREFIX)/bin/shmemfs $(DESTDIR)$(HELPERDIR)/mount.shmemfs

package: build
	rm -rf dist && mkdir dist
	for format in deb rpm; do VERSION=$(VERSION) GOARCH=$$(go env GOARCH) $(NFPM) package -f packaging/nfpm.yaml -p $$format -t dist || exit; done

clean:
	rm -rf bin dist
