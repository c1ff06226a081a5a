// The table of usage by key, with a bar for each day.

import { call } from "./api.js";
import { $, formatCount, formatTime, make, percent, setText, setTexts, syncRows } from "./dom.js";

const DAYS = 14;
const DAY_MS = 86_400_000;
const SHOWN_KEYS = 50;

const tokensOf = (row) => row.input_tokens + row.output_tokens;
const sum = (rows, valueOf) => rows.reduce((total, row) => total + valueOf(row), 0);

export async function refreshUsage() {
  const { since, rows } = await call("GET", `usage?by=key,day&since=${DAYS}d`);
  const days = Array.from({ length: DAYS }, (_, index) => new Date(Date.parse(since) + index * DAY_MS).toISOString().slice(0, 10));
  const peak = rows.reduce((most, row) => Math.max(most, tokensOf(row)), 1);
  const keys = [...Map.groupBy(rows, (row) => row.key)].map(([name, own]) => ({ name, own, tokens: sum(own, tokensOf) }));
  keys.sort((one, other) => other.tokens - one.tokens);
  let note = "";
  if (!keys.length) note = "Nothing has been used.";
  if (keys.length > SHOWN_KEYS) note = `These are the top ${SHOWN_KEYS} of ${keys.length} keys. The command kvgate usage lists all.`;
  setText($("usage-note"), note);
  syncRows($("usage"), keys.slice(0, SHOWN_KEYS), {
    idOf: (key) => key.name,
    columns: ["", "", "number", "number", "number", "number", ""],
    fill([name, chart, ...figures], key) {
      const total = (field) => sum(key.own, (row) => row[field]);
      setTexts([name], [key.name]);
      chart.replaceChildren(bars(days, key.own, peak));
      setTexts(figures, [
        formatCount(total("requests")),
        formatCount(total("input_tokens")),
        percent(total("cached_tokens") / (total("input_tokens") || 1)),
        formatCount(total("output_tokens")),
        formatTime(key.own.at(-1).last_used),
      ]);
    },
  });
}

function bars(days, rows, peak) {
  const chart = make("div", "", "days");
  const describe = (row) => `${row.day}: ${formatCount(tokensOf(row))} tokens`;
  Object.assign(chart, { role: "img", ariaLabel: rows.map(describe).join(", ") });
  for (const day of days) {
    const row = rows.find((each) => each.day === day);
    const bar = chart.appendChild(make("span", "", row ? "used" : ""));
    bar.title = row ? describe(row) : `${day}: nothing`;
    bar.style.height = percent(row ? tokensOf(row) / peak : 0);
  }
  return chart;
}
