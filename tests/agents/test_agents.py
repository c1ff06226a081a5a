"""Real coding agents, set up only by `kvgate connect`, take a turn with a tool on real vLLM.

The gateway and the agents run in a network namespace that has only loopback. Each agent has an
empty home and a clean environment.
"""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from engines.versions import CPU_SET
from engines.vllm.install import default_root, install
from tests.real.conftest import MODEL, START_SECONDS
from tests.support.cluster import named_key
from tests.support.processes import BIN, Kvgate, require

pytestmark = [pytest.mark.agents, pytest.mark.timeout(1800)]

HERE = Path(__file__).parent
QUESTION = "'What does note.txt say?'"
TURNS = {
    "claude-code": f"""
        eval "$(kvgate connect claude-code --url $URL)"
        claude --print {QUESTION} --allowedTools Bash
    """,
    "codex": f"""
        mkdir ~/.codex; kvgate connect codex --url $URL > ~/.codex/config.toml
        codex exec --skip-git-repo-check --sandbox danger-full-access {QUESTION}
    """,
    "opencode": f"""
        mkdir -p ~/.config/opencode
        kvgate connect opencode --url $URL > ~/.config/opencode/opencode.json
        opencode run {QUESTION}
    """,
    # aider sends no tools. It reads the file itself, and applies the model's edit.
    "aider": f"""
        eval "$(kvgate connect aider --url $URL)"
        export AIDER_CHECK_UPDATE=false AIDER_ANALYTICS=false
        aider --no-git --yes-always --read note.txt answer.txt --message {QUESTION} >&2
        cat answer.txt
    """,
}
PROGRAMS = ("claude", "codex", "opencode", "aider", "node")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    install(CPU_SET, default_root(), print)
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"])
    folder = tmp_path_factory.mktemp("agents")
    config = {"keys": [named_key(name) for name in TURNS], "data_dir": str(folder)}
    (folder / "kvgate.yaml").write_text(json.dumps(config))
    shape = {"num_hidden_layers": 1, "max_position_embeddings": 65536}
    flags = (
        *("--install-engine", "--workers", "1", "--config", "kvgate.yaml"),
        *("--served-model-name", "smol", "--max-model-len", "65536"),
        *("--load-format", "dummy", "--hf-overrides", json.dumps(shape)),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--chat-template", HERE / "template.jinja"),
        *("--logits-processors", "scripted_model:Scripted"),
    )
    loopback_only = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    require("ip")
    program = (
        require("unshare"),
        "--map-root-user",
        "--net",
        *loopback_only,
        BIN / "kvgate",
        "serve",
    )
    env = {"XDG_STATE_HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    with ExitStack() as stack:
        yield Kvgate.start(stack, folder, model, *flags, program=program, env=env).ready(
            START_SECONDS
        )


def beside(gateway, script, key):
    """Run a shell script in the gateway's network namespace, and return what it prints."""
    folders = [BIN, *(Path(require(name)).parent for name in PROGRAMS), "/usr/bin", "/bin"]
    clean = {"PATH": os.pathsep.join(map(str, folders)), "HOME": str(Path("home").absolute())}
    enter = (
        "nsenter",
        "--target",
        str(gateway.process.pid),
        "--user",
        "--net",
        "--preserve-credentials",
    )
    done = subprocess.run(
        [*enter, "bash", "-ec", script],
        env=clean | {"URL": gateway.url, "KVGATE_API_KEY": key},
        cwd="project",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr + gateway.output
    assert "no tool parser" not in done.stderr
    return done.stdout


@pytest.mark.parametrize("agent", TURNS)
def test_an_agent_reads_a_file_for_the_model(gateway, agent):
    word = f"password-{secrets.token_hex(4)}"
    Path("home").mkdir()
    Path("project").mkdir()
    Path("project/note.txt").write_text(word)
    assert f"The note says {word}" in beside(gateway, TURNS[agent], agent)

    [used] = json.loads(beside(gateway, "kvgate usage --json --url $URL", agent))["rows"]
    assert (used["key"], used["output_tokens"] > 10) == (agent, True)
    lines = [line for line in gateway.output.splitlines() if f"key={agent} " in line]
    assert [line for line in lines if " 200 " not in line] == []
    print(*lines, used, sep="\n")
