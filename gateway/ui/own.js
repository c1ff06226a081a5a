// The page for a user who is no admin: the key's budgets, its models, and settings for clients.

import { call, currentKey } from "./api.js";
import { fillBudgets, limitsOf } from "./budgets.js";
import { $, copy, formatCount, formatDuration, joined, setOptions, setText } from "./dom.js";
import { poll, refresh } from "./poll.js";
import { table } from "./table.js";

// A proxy may have put a prefix before the page's own path.
const BASE_URL = new URL(".", location.href).href.slice(0, -1);

let placeholder = "";

export function showOwnKey(key) {
  setText($("summary"), `Signed in as ${key.name}`);
  setText($("own-use"), `${formatCount(key.tokens_today)} tokens today, ${formatCount(key.tokens_this_month)} this month`);
  fillBudgets($("own-budgets"), key);
  setText($("own-limits"), limitsOf(key));
  setOptions($("connect-client"), key.clients);
}

const showModelRows = table("models", {
  idOf: (card) => card.id,
  empty: "This key has no model.",
  columns: [
    { title: "Model", kind: "text long", text: (card) => card.id },
    { title: "State", text: (card) => card.state, tone: (card) => card.state },
    { title: "Context", kind: "number", text: (card) => formatCount(card.max_model_len) },
    { title: "Wait", kind: "number", text: (card) => formatDuration(card.expected_wait_seconds) },
  ],
});

export function showModels(cards) {
  const before = $("connect-model").value;
  showModelRows(cards);
  setOptions($("connect-model"), cards.map((card) => card.id));
  if ($("connect-model").value !== before && $("connect-part").checkVisibility()) refresh("connect");
}

poll("connect", {
  // Poll, because the settings hold the context length, which is unknown until the model starts.
  everyMs: 30_000,
  load() {
    const [client, model] = [$("connect-client").value, $("connect-model").value];
    return model ? call("GET", `v1/me/connect?${new URLSearchParams({ client, model, url: BASE_URL })}`) : {};
  },
  show(reply) {
    placeholder = reply.key_placeholder;
    setText($("connect-note"), joined(reply.instruction, reply.warning));
    setText($("connect-settings"), reply.settings);
  },
});

setText($("openai-url"), `${BASE_URL}/v1`);
setText($("anthropic-url"), BASE_URL);
$("connect-choice").addEventListener("change", () => {
  setText($("connect-note"), "");
  setText($("connect-settings"), "");
  refresh("connect");
});
// The screen shows a placeholder, since others may see it. Only the copied text has the real key.
$("connect-copy").addEventListener("click", ({ target }) => copy($("connect-settings").textContent.replaceAll(placeholder, currentKey), target));
