PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Open WebUI attaches tools to every chat, which vLLM refuses unless it has a parser.
TOOLS ?= --enable-auto-tool-choice --tool-call-parser hermes
ARGS ?=
FUZZ_SECONDS ?= 600
AGENTS ?= @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5

BIN := .venv/bin
WITH_TOOLS := PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.tools/bin"
SIDE_BY_SIDE := -n auto --maxprocesses 8 --dist worksteal

.PHONY: serve test test-real test-browser test-deploy test-agents test-slurm lint bench soak fuzz
.PHONY: test-open-webui redis minio deploy-tools cpu-engine

serve: .venv/installed
	$(BIN)/kvgate serve $(MODEL) --install-engine $(TOOLS) $(ARGS)

test: .venv/installed-dev redis
	$(WITH_TOOLS) pytest $(SIDE_BY_SIDE) $(ARGS)

# The tests of a file share their engines. Three files run at once, in up to 20 GB of RAM.
test-real: cpu-engine redis minio
	$(WITH_TOOLS) pytest -m real -o testpaths=tests/real -n 3 --dist loadfile $(ARGS)

test-browser: cpu-engine
	$(WITH_TOOLS) pytest -m browser -o testpaths=tests/browser $(SIDE_BY_SIDE) --maxprocesses 3 $(ARGS)

test-deploy: .venv/installed-dev deploy-tools
	$(WITH_TOOLS) pytest -m deploy $(SIDE_BY_SIDE) --maxprocesses 3 $(ARGS)

test-agents: .venv/installed-dev .tools/bin/aider
	npm install --silent --prefix .tools/agents $(AGENTS)
	PATH="$$PATH:$(CURDIR)/.tools/agents/node_modules/.bin"; $(WITH_TOOLS) pytest -m agents $(ARGS)

# Open WebUI takes 7 GB, so this is no part of .ci/run. It runs in a network that has only loopback.
test-open-webui: cpu-engine .tools/bin/open-webui
	$(BIN)/hf download HuggingFaceTB/SmolLM2-135M-Instruct --exclude 'onnx/*' --exclude 'runs/*' --quiet
	$(WITH_TOOLS) HF_HUB_OFFLINE=1 unshare --map-root-user --net sh -c \
		'ip link set lo up && exec pytest -m open_webui -o testpaths=tests/open_webui -s $(ARGS)'

# This needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. Slurm listens on
# every address, so the tests run in a network of their own that has only loopback. There, Slurm
# resolves no name unless loopback has a second address.
test-slurm: .venv/installed-dev
	$(WITH_TOOLS) unshare --net sh -c \
		'ip link set lo up && ip address add 127.0.0.2 dev lo && exec pytest -m slurm $(ARGS)'

soak: .venv/installed-dev redis
	$(WITH_TOOLS) python -m loadtests.soak $(ARGS)

fuzz: .venv/installed-dev redis
	$(BIN)/pip install --quiet atheris==3.0.0
	for target in http_reply event_stream json_splice form; do \
		$(BIN)/python -m tests.fuzz $$target $(FUZZ_SECONDS) || exit 1; \
	done
	$(WITH_TOOLS) pytest $(SIDE_BY_SIDE) -m hypothesis --hypothesis-profile thorough --timeout 0

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: .venv/installed-dev .tools/bin/vllm-router .tools/bin/smg
	$(WITH_TOOLS) python -m loadtests.peers --plot docs/ttft.png $(ARGS)
	$(WITH_TOOLS) python -m loadtests.overhead

# Each router that `make bench` compares with kvgate gets its own virtual environment.
.tools/bin/vllm-router: VERSION := 0.1.17
.tools/bin/smg: VERSION := 1.13.0
.tools/bin/vllm-router .tools/bin/smg: .tools/bin/%:
	$(PYTHON) -m venv .tools/$*
	.tools/$*/bin/pip install --quiet $*==$(VERSION)
	mkdir -p .tools/bin && ln -sf ../$*/bin/$* $@

.tools/bin/open-webui:
	$(PYTHON) -m venv .tools/open-webui
	.tools/open-webui/bin/pip install --quiet open-webui==0.12.4
	mkdir -p .tools/bin && ln -sf ../open-webui/bin/open-webui $@

.tools/bin/aider:
	$(PYTHON) -m venv .tools/aider
	.tools/aider/bin/pip install --quiet aider-chat==0.86.2
	mkdir -p .tools/bin && ln -sf ../aider/bin/aider $@

redis:
	@scripts/fetch-program.sh redis-server redis-server redis-server

minio:
	@scripts/fetch-program.sh minio minio-server

deploy-tools:
	@scripts/fetch-program.sh shellcheck shellcheck shellcheck
	@scripts/fetch-program.sh etcd etcd
	@scripts/fetch-program.sh kube-apiserver kubernetes-server
	@scripts/fetch-program.sh kubectl kubernetes-client
	@scripts/fetch-program.sh helm kubernetes-helm
	@scripts/fetch-program.sh docker-compose docker-compose
	@scripts/fetch-program.sh prometheus prometheus
	@scripts/fetch-program.sh promtool prometheus prometheus
	@scripts/fetch-program.sh nginx nginx
	@scripts/fetch-program.sh caddy caddy

cpu-engine: .venv/installed-dev
	@$(BIN)/python -m tests.real.install

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kvgate needs Python 3.11 or newer. Name one: make PYTHON=python3.12 ...")'
	if [ -x $(BIN)/python ]; then $(BIN)/python -m ensurepip --default-pip; else $(PYTHON) -m venv .venv; fi

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
