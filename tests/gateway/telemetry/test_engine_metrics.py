from prometheus_client.parser import text_string_to_metric_families

from gateway.telemetry.engine_metrics import merge

PAGE = """# HELP process_open_fds Number of open file descriptors.
process_open_fds 40.0
# HELP vllm:latency_seconds A histogram.
# TYPE vllm:latency_seconds histogram
vllm:latency_seconds_bucket{le="+Inf",model_name="a} b"} 2.0
vllm:latency_seconds_count{model_name="a} b"} 2.0
lmcache:untyped 7.0
vllm:cut_off{
"""


def test_each_metric_is_in_one_piece_with_a_sample_from_each_worker():
    families = text_string_to_metric_families(merge({"w0": PAGE, "down": "", "w1": PAGE}))
    histogram, *untyped = families
    assert (histogram.name, histogram.type) == ("vllm:latency_seconds", "histogram")
    assert [sample.labels["worker"] for sample in histogram.samples] == ["w0", "w0", "w1", "w1"]
    assert histogram.samples[1].labels == {"worker": "w0", "model_name": "a} b"}
    assert [(s.name, s.labels, s.value) for family in untyped for s in family.samples] == [
        ("lmcache:untyped", {"worker": name}, 7) for name in ("w0", "w1")
    ]
