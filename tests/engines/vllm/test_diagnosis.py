import traceback

import pytest
from pydantic import BaseModel, ValidationError, model_validator

from engines.vllm.diagnosis import diagnose, stage

PREFIX = "(EngineCore pid=7) ERROR 12-25 07:14:18 [core.py:1510] "
NOISE = [
    "(APIServer pid=6) INFO 12-25 07:14:00 [utils.py:1] config: disable_custom_all_reduce=False",
    "(APIServer pid=6) WARNING 12-25 07:14:00 [utils.py:2] Address already in use, trying another",
    PREFIX + "    raise LocalEntryNotFoundError('No space left on device')",
]
WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above."


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "--max-model-len"),
        ("ValueError: No available memory for the cache blocks.", "--tensor-parallel-size"),
        ("ValueError: To serve at least one request with the model's max seq len", "fp8"),
        ("ValueError: The model's max seq len is larger than the maximum number of tokens", "fp8"),
        ("ValueError: Free memory is less than desired GPU memory utilization", "nvidia-smi"),
        ("RuntimeError: Could not find nvcc and default cuda_home", "module load CUDA"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC", "gcc"),
        ("OSError: cannot load library 'libsndfile.so': cannot open", "libsndfile1"),
        ("OSError: [Errno 122] Disk quota exceeded", "HF_HOME"),
        ("OSError: [Errno 28] No space left on device", "HF_HOME"),
        ("OSError: [Errno 98] Address already in use", "earlier server"),
        ("  Value error, Model architectures ['X'] are not supported for now.", "newer vLLM"),
        ("  Value error, User-specified max_model_len (999999) is greater than", "lower it"),
        ("ValueError: World size (4) is larger than the number of available GPUs", "ask for"),
        ("ValueError: heads (9) must be divisible by tensor parallel size (2)", "divides"),
        ("Failed: Cuda error /csrc/custom_all_reduce.cuh:453 'invalid argument'", "ALLOC_CONF"),
        ("OSError: You are trying to access a gated repo.", "hf auth login"),
        (
            "OSError: a/b is not a local folder and is not a valid model identifier",
            "check the name",
        ),
        ("OSError: Repo id must be in the form 'repo_name' or", "check the name or path"),
        ("OSError: We couldn't connect to 'https://huggingface.co' to load", "hf download"),
        ("vllm: error: unrecognized arguments: --disable-log-requests", "--help=all"),
        ("ValueError: invalid literal for int() with base 10: 'MIG-1'", "whole GPU"),
        ("ValueError: invalid literal for int() with base 10: 'GPU-1'", "by index"),
        ("KeyError: 'something new'", "first error in its log"),
    ],
)
def test_each_failure_gets_its_mend_and_quotes_the_engine(line, hint):
    error = diagnose([*NOISE, PREFIX + line, WRAPPER], 1)
    assert hint in error.hint
    assert error.evidence == line.strip()


def pydantic_lines(**fields):
    """Return the lines in which the real pydantic reports a bad setting, as vLLM's log has them."""

    class ModelConfig(BaseModel):
        seed: int = 0
        problem: str = ""

        @model_validator(mode="after")
        def refuse(self):
            raise ValueError(self.problem)

    with pytest.raises(ValidationError) as raised:
        ModelConfig(hf_token="secret", **fields)
    return "".join(traceback.format_exception_only(raised.value)).splitlines()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"problem": "Unknown dtype"}, "ModelConfig: Value error, Unknown dtype"),
        ({"seed": []}, "ModelConfig: seed: Input should be a valid integer"),
    ],
)
def test_a_refused_setting_is_quoted_with_its_reason_and_without_the_input(fields, reason):
    error = diagnose(pydantic_lines(**fields), 1)
    assert (error.cause, error.attempts) == ("vLLM refused a setting.", 1)
    assert error.evidence.endswith(reason)


def test_a_model_that_fails_to_be_inspected_is_explained_by_the_error_before():
    cause = "ImportError: libGL.so.1: cannot open shared object file"
    wrapper = pydantic_lines(problem="Model architectures ['X'] failed to be inspected.")
    assert diagnose([PREFIX + cause, *wrapper], 1).evidence == cause


def test_a_kill_points_at_memory_and_silence_at_the_status():
    assert "--mem" in diagnose(NOISE, 137).hint
    assert "SIGILL" in diagnose([], 132).cause


def test_many_shards_make_a_stage_for_each_tenth():
    lines = [f"Loading safetensors checkpoint shards: {n:3}% Completed" for n in range(101)]
    assert [*map(stage, lines)] == [f"loading weights, {n // 10 * 10}%" for n in range(101)]


def test_stages():
    assert "--enforce-eager" in stage("Capturing CUDA graphs (decode, FULL):   0%")
    assert stage("anything else") is None
