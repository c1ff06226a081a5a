"""Reads vLLM's log to tell which stage a start has reached, and why a start failed."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from engines.errors import StartError, UnreadableGpuUuid

_STAGES = {
    r"Resolved architecture": "read the model's config",
    r"Starting to load model": "fetching and loading weights",
    # The percentage is rounded down to tens, so that a model of many shards does not fill the log.
    r"Loading \w+ checkpoint shards: +(\d*)\d%": "loading weights, {}0%",
    r"Loading weights took|Model loading took": "loaded weights; sizing the KV cache",
    r"Dynamo bytecode transform|Compiling a graph": "compiling (--enforce-eager skips this)",
    r"KV cache size: ([\d,]+) tokens": "warming up; the KV cache holds {} tokens",
    r"Capturing CUDA graphs": "capturing CUDA graphs (--enforce-eager skips this)",
    r"Starting vLLM (?:API )?server": "opening its socket",
}


def stage(line: str) -> str | None:
    """Describe the start-up stage that a log line announces, or return None for other lines."""
    for pattern, text in _STAGES.items():
        if match := re.search(pattern, line):
            return text.format(*match.groups())
    return None


@dataclass(frozen=True)
class _Symptom:
    """A known failure, the log line that shows it, and how many starts are worth trying."""

    pattern: str
    cause: str
    hint: str
    attempts: int = 1
    error: type[StartError] = StartError


# The first symptom that matches is reported, so a root cause comes before the errors it leads to.
_SYMPTOMS = (
    _Symptom(
        r"No space left on device|Disk quota exceeded",
        "A disk or quota is full.",
        "set HF_HOME and XDG_CACHE_HOME to a folder with room; see `du -sh ~/.cache/*`.",
    ),
    _Symptom(
        r"error: (unrecognized arguments|argument |ambiguous option)",
        "vLLM refused a flag.",
        "correct or remove it; `vllm serve --help=all` lists this version's flags.",
    ),
    _Symptom(
        r"GatedRepoError|access a gated repo",
        "The model is gated.",
        "accept its licence on its Hugging Face page, then run `hf auth login` or set HF_TOKEN.",
    ),
    _Symptom(
        r"RepositoryNotFoundError|is not a local folder and is not a valid model"
        r"|Invalid repository ID or local directory|Repo id must|Can't load the configuration of",
        "There is no such model.",
        "check the name or path; a private model needs `hf auth login` or HF_TOKEN.",
    ),
    _Symptom(
        r"LocalEntryNotFoundError: |OSError: We couldn't connect to",
        "The model is not in the local cache, and Hugging Face did not supply it.",
        "check the name and the network; without a network, `hf download` it into HF_HOME first.",
    ),
    _Symptom(
        r"are not supported for now|Transformers does not recognize this architecture",
        "This vLLM does not support the model's architecture.",
        "install a newer vLLM, and name it with --engine-command.",
    ),
    _Symptom(
        r"Could not find nvcc",
        "vLLM needs the CUDA compiler, nvcc, and did not find it.",
        "load it (`module load CUDA`), or set CUDA_HOME to a CUDA toolkit.",
    ),
    _Symptom(
        r"Failed to find C compiler",
        "vLLM needs a C compiler for its Triton kernels, and did not find one.",
        "install or load gcc (`module load gcc`), or set CC to a compiler.",
    ),
    _Symptom(
        r"User-specified max_model_len",
        "--max-model-len is more than the model supports.",
        "lower it, or leave it out.",
    ),
    _Symptom(
        r"is less than desired (GPU|CPU) memory utilization|is less than requested memory for kv",
        "Something else is using the memory that this worker needs.",
        "end it (`nvidia-smi` lists what holds a GPU), or lower --gpu-memory-utilization.",
    ),
    _Symptom(
        r"CUDA out of memory|No available memory for the cache blocks"
        r"|To serve at least one request with the model|larger than the maximum number of tokens",
        "The model and its KV cache do not fit in memory.",
        "lower --max-model-len; or use more GPUs with --tensor-parallel-size; or a quantized "
        "checkpoint, or --kv-cache-dtype fp8; or lower --max-num-seqs.",
    ),
    _Symptom(
        r"is larger than the number of available GPUs|must be divisible by tensor parallel size",
        "The parallel sizes do not match the number of GPUs or the model's attention heads.",
        "choose a --tensor-parallel-size that divides the model's attention heads (1, 2, 4 or 8), "
        "and ask for that many GPUs for each worker.",
    ),
    _Symptom(
        r"is not divisible by weight quantization block_[nk]|not aligned with the quantized weight",
        "The model's quantized weights can't be split over that many GPUs.",
        "lower --tensor-parallel-size; or, for a mixture of experts, add --enable-expert-parallel.",
    ),
    _Symptom(
        r"exceeds available Mamba cache",
        "The cache has too few recurrent states for --max-num-seqs.",
        "lower --max-num-seqs to the number that vLLM names.",
    ),
    _Symptom(
        r"(?i)(error|failed).*custom_all_reduce\.cuh|(Error|Exception): .*custom_all_reduce",
        "vLLM's custom all-reduce failed between the GPUs.",
        "unset PYTORCH_CUDA_ALLOC_CONF, or add --disable-custom-all-reduce.",
    ),
    _Symptom(
        r"invalid literal for int\(\) with base 10: 'MIG-",
        "This vLLM can't use a MIG slice, which has a UUID but no index.",
        "install a newer vLLM, or ask for a whole GPU.",
    ),
    _Symptom(
        r"invalid literal for int\(\) with base 10: 'GPU-",
        "This vLLM can't read a GPU's UUID in CUDA_VISIBLE_DEVICES.",
        "list the GPUs by index, or install a newer vLLM.",
        attempts=2,
        error=UnreadableGpuUuid,
    ),
    _Symptom(
        r"Failed to infer device type|No CUDA GPUs are available|NVIDIA driver .* is too old",
        "This vLLM build does not suit the machine.",
        "check `nvidia-smi`; on a machine without a GPU, --install-engine installs a CPU build.",
    ),
    _Symptom(
        r"cannot load library 'libsndfile",
        "vLLM's audio package, soundfile, lacks its C library.",
        "install libsndfile, which Debian and Ubuntu call libsndfile1.",
    ),
    _Symptom(
        r"^Cannot run |^(ModuleNotFoundError|importlib\.metadata\.PackageNotFoundError): ",
        "The vLLM installation is broken.",
        "reinstall it, or use --install-engine.",
    ),
    _Symptom(
        r"(?i)address already in use",
        "A port that vLLM uses internally was taken.",
        "stop any earlier server of yours, and give workers no fixed ports.",
        attempts=3,
    ),
    _Symptom(
        r"Error in memory profiling",
        "Another process changed its use of the GPU while vLLM measured it.",
        "start when the GPU is quiet, or set --kv-cache-memory-bytes.",
        attempts=3,
    ),
    _Symptom(
        r"ValidationError: \d+ validation errors? for ",
        "vLLM refused a setting.",
        "change the flag that it names; `vllm serve --help=all` describes each.",
    ),
)

_PREFIX = re.compile(r"^(\([^)]*pid=\d+\) )?([A-Z]+ \d\d-\d\d [\d:]+ \[[^\]]+\] )?")
_BELOW_ERROR_LEVEL = re.compile(r"^(\([^)]*pid=\d+\) +)?(INFO|WARNING|DEBUG)\b")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)\b.*: ")
# These errors only say that start-up failed. An earlier line of the log names the cause.
_WRAPPER = re.compile(r"(Engine core|WorkerProc) initialization failed|failed to be inspected")
# This matches Pydantic's report of a bad setting, whose lines are joined into one. The end, which
# quotes the input, is left out.
_VALIDATION_ERROR = re.compile(r"(ValidationError: .*)\n(?:(\S+)\n)?  (.*?) \[type=.*")
_MAX_EVIDENCE_CHARS = 400


def diagnose(tail: Sequence[str], status: int) -> StartError:
    """Explain a failed start, given the last lines of the log and the exit status."""
    lines = [_PREFIX.sub("", line) for line in tail if not _BELOW_ERROR_LEVEL.match(line)]
    # A traceback's indented lines quote source code, which may name errors that never happened.
    text = "\n".join(line for line in lines if not line.startswith("    "))
    messages = _VALIDATION_ERROR.sub(
        lambda error: ": ".join(filter(None, error.groups())), text
    ).split("\n")
    unwrapped = [line for line in messages if not _WRAPPER.search(line)]
    for symptom in _SYMPTOMS:
        if matches := [line for line in unwrapped if re.search(symptom.pattern, line)]:
            return symptom.error(
                symptom.cause,
                symptom.hint,
                evidence=matches[-1].strip()[:_MAX_EVIDENCE_CHARS],
                attempts=symptom.attempts,
                is_public=True,
            )
    if status == 128 + signal.SIGKILL:
        return StartError(
            "It was killed, which usually means that RAM ran out.",
            "allow at least the size of the weights in RAM for each worker (Slurm: --mem).",
            attempts=2,
            is_public=True,
        )
    exceptions = [line for line in unwrapped if _EXCEPTION.match(line)]
    return StartError(
        f"It {describe_exit(status)}, for a reason that kvgate does not know.",
        "read the first error in its log.",
        evidence=(exceptions or messages)[-1].strip()[:_MAX_EVIDENCE_CHARS],
        attempts=2,
        is_public=True,
    )


def too_slow(seconds: float, last_stage: str) -> StartError:
    return StartError(
        f"It was not ready after {seconds:g} s; its last step was: {last_stage}.",
        "a large model may need a longer --start-timeout, or --enforce-eager. If it hangs on "
        "several GPUs, check their number against the parallel sizes, and try "
        "--disable-custom-all-reduce.",
        is_public=True,
    )


def describe_exit(status: int) -> str:
    if status - 128 in set(signal.Signals):
        return f"was ended by {signal.Signals(status - 128).name}"
    return f"exited with status {status}"


def hint_for(refusal: bytes) -> str | None:
    """Return advice for the operator about an engine's 400 response, if there is any."""
    if b"--tool-call-parser" in refusal[:2000]:
        return (
            "A request has tools, as Open WebUI's chats do, and vLLM has no parser for them. Add "
            "--enable-auto-tool-choice --tool-call-parser NAME to kvgate serve (hermes suits Qwen)."
        )
    return None
