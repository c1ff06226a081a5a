"""Finds and deletes the responses that an engine stores for /v1/responses."""

from engines.vllm.client import EngineClient, EngineFault

# kvgate's --middleware for launched engines, which bounds vLLM's store and adds a DELETE route.
MIDDLEWARE = "kvgate_responses.BoundedResponses"
STORE_VARIABLE = "VLLM_ENABLE_RESPONSES_API_STORE"
ERASE_SECONDS = 60
_ERASED = "kvgate-erased-response"


async def has_response(client: EngineClient, response_id: str) -> bool:
    status, body = await client.call("GET", f"/v1/responses/{response_id}")
    # An erased response has this key in its metadata. Generated text can't imitate the key, since
    # JSON escapes its quotes.
    return status == 200 and f'"{_ERASED}":'.encode() not in body


async def delete_response(client: EngineClient, response_id: str, *, may_compute: bool) -> None:
    """Remove a response from the engine's memory, or raise EngineFault."""
    path = f"/v1/responses/{response_id}"
    status, _ = await client.call("DELETE", path)
    if status in (200, 204) or not await has_response(client, response_id):
        return
    # Plain vLLM can't delete a response, but it replaces one whose id is used again.
    if not may_compute:
        raise EngineFault("it must be awake to replace the response with a blank one")
    await client.call("POST", f"{path}/cancel")
    blank: dict[str, object] = {"input": ".", "max_output_tokens": 1, "metadata": {_ERASED: "true"}}
    blank["request_id"] = response_id
    status, _ = await client.call("POST", "/v1/responses", blank, ERASE_SECONDS)
    if status != 200:
        raise EngineFault(f"it answers {status} to a blank response in that one's place")
