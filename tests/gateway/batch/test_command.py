import json
import subprocess
from pathlib import Path

from tests.support.processes import BIN, LAUNCH, wait_for

FILES = ("-i", "in.jsonl", "-o", "out.jsonl")


def results():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def test_a_killed_job_goes_on_and_a_failed_line_sets_the_status():
    lines = [
        {"prompt": f"Question {n}", "model": "nobody" if n == 7 else "sim"} for n in range(120)
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = [BIN / "kvgate", "batch", *LAUNCH, *FILES, "--concurrency", "4", "--max-tokens", "3"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: Path("out.jsonl").exists() and Path("out.jsonl").stat().st_size > 5000)
        first.kill()
    assert len(results()) < 120
    second = subprocess.run(command, capture_output=True, text=True)
    assert (second.returncode, "were there already" in second.stderr) == (3, True)
    assert sorted(result["custom_id"] for result in results()) == sorted(
        f"line-{n + 1}" for n in range(120)
    )
    assert [result["custom_id"] for result in results() if result["error"]] == ["line-8"]

    third = subprocess.run(command, capture_output=True, text=True)
    assert (third.returncode, "worker" in third.stderr) == (3, False)
    other = subprocess.run([*command, "--seed", "1"], capture_output=True, text=True)
    assert (other.returncode, len(results())) == (1, 120)


def test_with_a_url_it_waits_out_a_full_gateway(kvgate):
    gateway = kvgate(*LAUNCH, "--workers", "1", "--max-requests", "4").ready()
    Path("in.jsonl").write_text("".join(f'"Question {n}"\n' for n in range(6)))
    assert (
        "does not serve" in gateway.command("batch", "other", *FILES, "--url", gateway.url).stderr
    )
    assert gateway.command("batch", "sim", *FILES, "--url", gateway.url).returncode == 0
    assert [result["response"]["status_code"] for result in results()] == [200] * 6
