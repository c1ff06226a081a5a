// The panels at the top, and the table of KV tiers.

import { $, formatCount, formatDuration, make, percent, setText } from "./dom.js";
import { table } from "./table.js";

const WINDOW_SECONDS = 300;
const SOURCES = {
  gpu: "GPU",
  ram: "RAM",
  disk: "Disk",
  s3: "S3",
  external: "Engine's own tier",
  recomputed: "Recomputed",
};

export function showOverview(status) {
  const { ttft } = status;
  // A stream's TTFT is recorded only when the stream ends, so there may be no figure yet.
  setText($("ttft"), ttft ? `${formatDuration(ttft.p50)} / ${formatDuration(ttft.p95)}` : "No stream has ended");
  setText($("queue"), `${status.queued} waiting`);
  showTokens(status.tokens);
  showChart("ttft", status, ["ttft_p50", "ttft_p95"], formatDuration);
  showChart("queue", status, ["queued"], String);
  showTiers(status.tiers);
}

function showTokens(tokens) {
  const total = Object.values(tokens).reduce((sum, count) => sum + count, 0);
  const sources = Object.keys(SOURCES).filter((source) => tokens[source]);
  $("cached").textContent = total ? `${percent(1 - (tokens.recomputed ?? 0) / total)} from cache` : "No prompts yet";
  $("legend").replaceChildren(...sources.map((s) => make("li", `${SOURCES[s]} ${percent(tokens[s] / total)}`, s)));
  $("shares").replaceChildren(
    ...sources.map((source) => {
      const piece = make("span", "", source);
      piece.style.flexGrow = tokens[source];
      return piece;
    }),
  );
}

function showChart(name, { history, time }, fields, format) {
  const peak = Math.max(0, ...history.flatMap((sample) => fields.map((field) => sample[field] ?? 0)));
  const span = Math.min(WINDOW_SECONDS, Math.max(30, time - (history[0]?.time ?? time)));
  const paths = fields.map((field) => {
    const steps = history.map((sample, index) => {
      if (sample[field] === null) return "";
      const joined = index > 0 && history[index - 1][field] !== null;
      const x = 300 * (1 - (time - sample.time) / span);
      return `${joined ? "L" : "M"}${x} ${67 - (64 * sample[field]) / (peak || 1)}h0`;
    });
    const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
    path.setAttribute("d", steps.join(""));
    return path;
  });
  const top = `peak ${format(peak) || 0}`;
  $(`${name}-chart`).replaceChildren(...paths);
  $(`${name}-chart`).setAttribute("aria-label", `The last ${Math.round(span)} seconds, ${top}`);
  $(`${name}-scale`).replaceChildren(make("span", `${Math.round(span)} s ago`), make("span", top), make("span", "now"));
}

const gib = (bytes) => (bytes / 2 ** 30).toFixed(1);
const stateOf = ({ problem, bypassed }) => (problem ? `degraded: ${problem}` : bypassed ? "out of use" : "ok");
const hitRates = (sizes) => sizes.map((size) => `${gib(size.ram_bytes)}\u00a0GiB:\u00a0${percent(size.hit_rate)}`).join(", ");

const showTierRows = table("tiers", {
  idOf: ({ report, name }) => `${name} ${report.model}`,
  columns: [
    { title: "Model", kind: "text long", text: ({ report }) => report.model },
    { title: "Tier", text: ({ name }) => SOURCES[name] },
    { title: "Fill", kind: "words", text: (tier) => (tier.used_bytes === null ? "" : `${gib(tier.used_bytes)} of ${gib(tier.capacity_bytes)} GiB`) },
    { title: "Hits", kind: "number", text: (tier) => formatCount(tier.hits) },
    { title: "Passed over", kind: "number", text: (tier) => formatCount(tier.passed_over) },
    {
      title: "Time saved",
      kind: "number",
      text: (tier) => `${tier.report.estimated ? "about " : ""}${Number(tier.saved_seconds.toFixed(1))} s`,
      tone: (tier) => tier.saved_seconds <= -1 && "bad",
    },
    { title: "State", kind: "text long", text: ({ report }) => stateOf(report), tone: ({ report }) => (report.problem ? "bad" : report.bypassed ? "busy" : "good") },
    { title: "Hit rate by RAM size", kind: "words long", text: ({ name, report }) => (name === "ram" ? hitRates(report.hit_rate_by_ram) : "") },
  ],
});

function showTiers(reports) {
  const tiers = reports.flatMap((report) => Object.entries(report.tiers).map(([name, tier]) => ({ ...tier, report, name })));
  $("tiers-section").hidden = !tiers.length;
  showTierRows(tiers);
}
