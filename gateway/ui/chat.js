// The chat box, which shows for each answer its worker and how much of its prompt was cached.

import { call, request, wasCancelled } from "./api.js";
import { $, formatCount, formatDuration, make, setText } from "./dom.js";

const MAX_OUTPUT_TOKENS = 1024;

const contextTokens = new Map();
let messages = [];
// While an answer is coming, this can stop it.
let answering = null;

export async function refreshModels() {
  const { data } = await call("GET", "v1/models");
  const select = $("chat-model");
  const chosen = select.value;
  data.forEach((card) => contextTokens.set(card.id, card.max_model_len));
  if (data.map((card) => card.id).join("\n") === [...select.options].map((option) => option.value).join("\n")) return;
  select.replaceChildren(...data.map((card) => new Option(card.id, card.id, false, card.id === chosen)));
}

export function clearChat() {
  answering?.abort();
  messages = [];
  $("chat-turns").replaceChildren();
}

async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Streams an answer into the elements, and returns the facts about it.
async function answer(conversation, { reasoning, text }) {
  const model = $("chat-model").value;
  const body = {
    model,
    messages: conversation,
    max_tokens: Math.min(MAX_OUTPUT_TOKENS, Math.floor((contextTokens.get(model) ?? Infinity) / 4)),
    stream: true,
    stream_options: { include_usage: true },
  };
  const began = performance.now();
  const reply = await request("POST", "v1/chat/completions", { body, signal: answering.signal });
  // Behind a proxy, a reply that had to wait begins before its worker is known.
  const worker = reply.headers.get("x-kvgate-worker");
  const facts = worker ? [`${worker} (${reply.headers.get("x-kvgate-route")})`] : [];
  let firstTokenSeconds = null;
  for await (const { choices, usage } of chunksOf(reply)) {
    const delta = choices[0]?.delta ?? {};
    firstTokenSeconds ??= (performance.now() - began) / 1000;
    reasoning.append(delta.reasoning ?? delta.reasoning_content ?? "");
    text.append(delta.content ?? "");
    $("chat-turns").scrollTop = $("chat-turns").scrollHeight;
    if (usage && !choices.length) {
      const cached = formatCount(usage.prompt_tokens_details?.cached_tokens ?? 0);
      facts.push(`${cached} of ${formatCount(usage.prompt_tokens)} prompt tokens cached`);
      facts.push(`${formatCount(usage.completion_tokens)} output tokens`);
    }
  }
  return [...facts, `first token in ${formatDuration(firstTokenSeconds)}`].join(" · ");
}

async function send(content) {
  const parts = { reasoning: make("p", "", "faint"), text: make("p"), facts: make("p", "", "facts faint") };
  const turn = make("li");
  turn.append(make("p", content, "question"), ...Object.values(parts));
  $("chat-turns").append(turn);
  const conversation = [...messages, { role: "user", content }];
  answering = new AbortController();
  setText($("chat-send"), "Stop");
  try {
    setText(parts.facts, await answer(conversation, parts));
    messages = [...conversation, { role: "assistant", content: parts.text.textContent }];
  } catch (error) {
    setText(parts.facts, wasCancelled(error) ? "Stopped." : error.message);
    parts.facts.className = "facts bad";
  } finally {
    answering = null;
    setText($("chat-send"), "Send");
    $("chat-turns").scrollTop = $("chat-turns").scrollHeight;
  }
}

$("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("chat-text").value.trim();
  if (answering || !content) return;
  $("chat-text").value = "";
  send(content);
});
$("chat-send").addEventListener("click", () => answering?.abort());
$("chat-clear").addEventListener("click", clearChat);
