"""Runs in vLLM's Python. RAM poses as a GPU, so the plugin's uploads run on the real PyTorch."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import kvgate_upload
import torch

empty = torch.empty
torch.empty = lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs)
torch.Tensor.is_cuda = True
torch.cuda.Event = lambda: fetched
fetched = Mock()
kvgate_upload.BUFFER_BYTES, kvgate_upload.SMALL_BYTES, kvgate_upload.THREADS = 1000, 8, 3


def is_taken_over(target, source):
    expected = target.clone().copy_(source)
    fetched.reset_mock()
    with ThreadPoolExecutor(3) as threads, kvgate_upload.Uploads(threads):
        assert target.copy_(source) is target
    assert torch.equal(target, expected)
    return fetched.record.called


rng = random.Random(0)
for _ in range(200):
    rows, columns = rng.randint(2, 60), rng.randint(4, 60)
    dtype = rng.choice([torch.bfloat16, torch.float32, torch.int8])
    source = (100 * torch.rand(rows + 1, columns)).to(dtype)[1:]
    # vLLM loads Q, K and V into parts of one tensor, and the others must stay as they are.
    fused = torch.zeros(3 * rows, columns, dtype=dtype)
    assert is_taken_over(fused[rows : 2 * rows], source)
    assert not fused[:rows].any()
    assert not fused[2 * rows :].any()

source = torch.rand(40, 40)
assert not is_taken_over(torch.zeros(40, 40), source.T)
assert not is_taken_over(torch.zeros(40, 40).T, source)
assert not is_taken_over(torch.zeros(40, 40, dtype=torch.int32), source)
assert not is_taken_over(torch.zeros(2, 40, 40), source)
assert not is_taken_over(torch.zeros(1), torch.ones(1))
