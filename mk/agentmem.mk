.PHONY: test-python test-backends bench-agentmem

venv := $(abspath $(BUILD))/venv

$(venv)/installed: sdk/python/pyproject.toml
	@python3 -c 'import ensurepip' 2>/dev/null || scripts/need python3-venv
	python3 -m venv --clear $(venv)
	$(venv)/bin/pip install --quiet --disable-pip-version-check --editable 'sdk/python[test]'
	@touch $@

test-python: $(venv)/installed $(BUILD)/bin/agentmem ## Lint and test the Python SDK
	cd sdk/python && $(venv)/bin/ruff check && $(venv)/bin/ruff format --check
	cd sdk/python && $(venv)/bin/mypy && $(venv)/bin/pytest -q

test-backends: ## Test team memory on real PostgreSQL and Valkey servers
	tools=$$(scripts/need-conda pgvector valkey-server) && \
	PATH=$$tools:$$PATH go test -count=1 -tags backends $(TESTFLAGS) ./internal/hostmem

bench-agentmem: $(BUILD)/bin/agentmem ## Measure agentmem; LOCOMO=FILE adds the recall evaluation
	go run ./agentmem/internal/bench -program $(BUILD)/bin/agentmem -locomo '$(LOCOMO)'
