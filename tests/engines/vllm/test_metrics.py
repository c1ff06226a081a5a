from hypothesis import given
from hypothesis import strategies as st

from engines.vllm.metrics import EngineMetrics


def test_stats_are_read_from_vllms_page():
    page = """# HELP vllm:num_requests_running Number of requests.
process_start_time_seconds 1.79818209298e+09
vllm:num_requests_running{engine="0",model_name="a} b"} 2.0
vllm:num_requests_running{engine="1",model_name="a} b"} 3.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 9.0
vllm:kv_cache_usage_perc{engine="0"} NaN
vllm:generation_tokens_total{engine="0"} 8.0
vllm:cache_config_info{block_size="128",kv_cache_size_tokens="None",num_gpu_blocks="91"} 1.0
"""
    assert EngineMetrics.parse(page) == EngineMetrics(
        1798182092.98,
        engines=2,
        running=5,
        tokens_done=8,
        generated_tokens=8,
        kv_tokens=11648,
        block_tokens=128,
    )


@given(st.text(), st.sampled_from(["1e999", "-1", "x", "1e300"]))
def test_a_strange_page_reports_nothing(noise, value):
    assert EngineMetrics.parse(f"{noise}\nvllm:num_requests_running {value}\n") == EngineMetrics()


def test_tokens_are_counted_once_although_a_waiting_request_is_queried_many_times():
    stats = EngineMetrics.parse("""
vllm:prefix_cache_queries_total{engine="0"} 6000.0
vllm:prefix_cache_hits_total{engine="0"} 900.0
vllm:external_prefix_cache_hits_total{engine="0"} 200.0
vllm:prompt_tokens_by_source_total{engine="0",source="local_compute"} 1250.0
vllm:prompt_tokens_by_source_total{engine="0",source="local_cache_hit"} 850.0
vllm:prompt_tokens_by_source_total{engine="0",source="external_kv_transfer"} 200.0
""")
    assert (stats.prompt_tokens, stats.gpu_hits, stats.external_hits) == (2300, 850, 200)
