// The chat box. Each answer shows its cached tokens, and admins also see which worker served it.

import { call, request, session, wasCancelled } from "./api.js";
import { $, formatCount, formatDuration, isAtEnd, joined, make, setOptions, setText, sleep } from "./dom.js";
import { showModels } from "./own.js";
import { poll } from "./poll.js";

const MAX_OUTPUT_TOKENS = 1024;
const LOOKUPS = 5;
const LOOKUP_MS = 300;

let contextTokens = new Map();
let messages = [];
// The AbortController of the answer that is being streamed, or null.
let answering = null;

poll("chat", {
  everyMs: 5000,
  load: () => call("GET", "v1/models"),
  show({ data }) {
    contextTokens = new Map(data.map((card) => [card.id, card.max_model_len]));
    setOptions($("chat-model"), [...contextTokens.keys()]);
    showModels(data);
  },
});

// The conversation scrolls with its new text, unless its reader has scrolled up.
function following(change) {
  const wasAtEnd = isAtEnd($("chat-turns"));
  change();
  if (wasAtEnd) $("chat-turns").scrollTop = $("chat-turns").scrollHeight;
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

// Streams an answer into the page, and records its worker, TTFT and usage in `facts`.
async function answer(conversation, { reasoning, text, note }, facts) {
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
  const header = (name) => reply.headers.get(name);
  Object.assign(facts, { id: header("x-request-id"), worker: header("x-kvgate-worker"), reason: header("x-kvgate-route") });
  for await (const { choices, usage } of chunksOf(reply)) {
    const delta = choices[0]?.delta ?? {};
    facts.firstTokenSeconds ??= (performance.now() - began) / 1000;
    facts.isCut ||= choices[0]?.finish_reason === "length";
    if (!choices.length) facts.usage = usage;
    following(() => {
      setText(note, "");
      reasoning.append(delta.reasoning ?? delta.reasoning_content ?? "");
      text.append(delta.content ?? "");
    });
  }
}

function describe({ worker, reason, usage, firstTokenSeconds, isCut, ending }) {
  const cached = formatCount(usage?.prompt_tokens_details?.cached_tokens ?? 0);
  return joined(
    ending,
    isCut && "Cut off at its token limit.",
    session.isAdmin && worker && `${worker} (${reason})`,
    usage && `${cached} of ${formatCount(usage.prompt_tokens)} prompt tokens cached`,
    usage && `${formatCount(usage.completion_tokens)} output tokens`,
    firstTokenSeconds && `first token in ${formatDuration(firstTokenSeconds)}`,
  );
}

// Looks up the worker that finished a reply, which after a failover is not the one in its headers.
// It retries, because the gateway records a stopped request only a moment later.
async function lastWorkerOf({ id }) {
  for (let tries = 0; id && session.isAdmin && tries < LOOKUPS; tries++) {
    const { recent } = await call("GET", "status").catch(() => ({ recent: [] }));
    const record = recent.find((each) => each.id === id);
    if (record) return { worker: record.worker, reason: record.reason };
    await sleep(LOOKUP_MS);
  }
  return {};
}

function setAnswering(controller) {
  answering = controller;
  $("chat-send").ariaDisabled = String(Boolean(answering));
  $("chat-stop").ariaDisabled = String(!answering);
}

async function send(content) {
  const parts = { reasoning: make("p", "", "faint"), text: make("p"), note: make("p", "Waiting for the model…", "facts faint") };
  const turn = make("li");
  turn.append(make("p", content, "question"), ...Object.values(parts));
  $("chat-turns").append(turn);
  $("chat-turns").scrollTop = $("chat-turns").scrollHeight;
  const [conversation, facts] = [[...messages, { role: "user", content }], {}];
  setAnswering(new AbortController());
  let failure = null;
  await answer(conversation, parts, facts).catch((error) => (failure = error));
  const isKept = !failure || Boolean(parts.text.textContent);
  // If the user pressed Clear while this turn was streaming, keep it out of the new conversation.
  if (turn.isConnected && isKept) messages = [...conversation, { role: "assistant", content: parts.text.textContent }];
  if (turn.isConnected && !isKept) $("chat-text").value ||= content;
  if (failure) {
    const fate = isKept ? "The model sees this much in the next turn." : "This turn is left out of the conversation.";
    facts.ending = `${wasCancelled(failure) ? "Stopped." : failure.message} ${fate}`;
    parts.note.className = `facts ${wasCancelled(failure) ? "busy" : "bad"}`;
  }
  setAnswering(null);
  following(() => setText(parts.note, describe(facts)));
  const last = await lastWorkerOf(facts);
  following(() => setText(parts.note, describe({ ...facts, ...last })));
}

function clear() {
  answering?.abort();
  messages = [];
  $("chat-turns").replaceChildren();
}

$("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("chat-text").value.trim();
  if (answering || !content) return;
  $("chat-text").value = "";
  send(content);
});
$("chat").addEventListener("reset", clear);
$("chat-clear").addEventListener("click", clear);
$("chat-text").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("chat").requestSubmit();
});
$("chat-stop").addEventListener("click", () => answering?.abort());
