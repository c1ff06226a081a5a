// The table of usage by key, person or model, with a bar for each day.

import { call, session } from "./api.js";
import { $, formatCount, formatTime, joined, make, percent, setText } from "./dom.js";
import { poll, refresh } from "./poll.js";
import { table } from "./table.js";

const DAY_MS = 86_400_000;
const MAX_SHOWN = 100;
const GROUPS = {
  key: { title: "Key", nameOf: (row) => row.key },
  user: { title: "Person", nameOf: (row) => joined(row.user ?? "Nobody named", session.isAdmin && row.key) },
  model: { title: "Model", nameOf: (row) => row.model },
};

const tokensOf = (row) => row.input_tokens + row.output_tokens;
const sum = (rows, valueOf) => rows.reduce((total, row) => total + valueOf(row), 0);
const most = (values) => values.reduce((one, other) => Math.max(one, other), 0);
const total = (group, field) => sum(group.rows, (row) => row[field]);
const formatDay = (day) => new Date(day).toLocaleDateString([], { month: "short", day: "numeric", timeZone: "UTC" });

// How the report on screen is grouped, and the days that it covers.
let by = "key";
let days = [];

const LAYOUT = {
  idOf: (group) => group.name,
  empty: "Nothing has been used in this time.",
  columns: [
    { title: () => GROUPS[by].title, kind: "text long", text: (group) => group.name },
    { title: () => [...new Set([days[0], days.at(-1)])].map(formatDay).join(" to "), kind: "long", fill: fillBars },
    { title: "Requests", kind: "number", text: (group) => formatCount(total(group, "requests")) },
    { title: "Input", kind: "number", text: (group) => formatCount(total(group, "input_tokens")) },
    { title: "Cached", kind: "number", text: (group) => percent(total(group, "cached_tokens") / (total(group, "input_tokens") || 1)) },
    { title: "Output", kind: "number", text: (group) => formatCount(total(group, "output_tokens")) },
    { title: "All tokens", kind: "number", text: (group) => formatCount(group.tokens) },
    { title: "Last used", kind: "time", text: (group) => formatTime(most(group.rows.map((row) => row.last_used))) },
  ],
};
const showRows = table("usage", LAYOUT);
const showTotal = table("usage-total", LAYOUT);

function groupsOf(rowsByName) {
  const groups = [...rowsByName].map(([name, rows]) => {
    const byDay = Map.groupBy(rows, (row) => row.day);
    return { name, rows, tokens: sum(rows, tokensOf), daily: days.map((day) => sum(byDay.get(day) ?? [], tokensOf)) };
  });
  const peak = most(groups.map((group) => most(group.daily)));
  return groups.map((group) => ({ ...group, peak })).sort((one, other) => other.tokens - one.tokens);
}

function fillBars(cell, { daily, peak }) {
  const bars = daily.map((tokens, index) => {
    const bar = make("span", "", tokens ? "used" : "");
    bar.title = `${formatDay(days[index])}: ${formatCount(tokens)} tokens`;
    bar.style.height = percent(tokens / (peak || 1));
    return bar;
  });
  const description = bars.filter((bar) => bar.className).map((bar) => bar.title).join(", ");
  const chart = Object.assign(make("div", "", "days"), { role: "img", ariaLabel: description });
  chart.append(...bars);
  cell.replaceChildren(chart);
}

poll("usage", {
  everyMs: 10_000,
  async load() {
    const asked = { grouping: $("usage-by").value, dayCount: Number($("usage-days").value) };
    return { ...asked, ...(await call("GET", `usage?by=${asked.grouping},day&since=${asked.dayCount}d`)) };
  },
  show({ grouping, dayCount, since, rows }) {
    by = grouping;
    days = Array.from({ length: dayCount }, (_, index) => new Date(Date.parse(since) + index * DAY_MS).toISOString().slice(0, 10));
    const groups = groupsOf(Map.groupBy(rows, GROUPS[by].nameOf));
    showRows(groups.slice(0, MAX_SHOWN));
    showTotal(groups.length > 1 ? groupsOf([["Total", rows]]) : []);
    const note = `These are the top ${MAX_SHOWN} of ${formatCount(groups.length)}. The command kvgate usage lists all.`;
    setText($("usage-note"), groups.length > MAX_SHOWN ? note : "");
  },
});

$("usage-choice").addEventListener("change", () => refresh("usage"));
