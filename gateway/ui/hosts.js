// The tables of the hosts that have joined this gateway, and of the Slurm jobs that start hosts.

import { $, joined } from "./dom.js";
import { table } from "./table.js";

function formatLeft(seconds) {
  if (seconds === null) return "";
  const minutes = Math.max(0, Math.floor(seconds / 60));
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const showHostRows = table("hosts", {
  idOf: (host) => host.name,
  columns: [
    { title: "Host", kind: "text name", text: (host) => host.name },
    { title: "State", text: (host) => host.state, tone: (host) => ({ joined: "good", late: "bad" })[host.state] ?? "busy" },
    { title: "Workers", kind: "number", text: (host) => host.workers },
    { title: "Job", kind: "text", text: (host) => host.job },
    { title: "Address", kind: "text long faint", text: (host) => host.url },
  ],
});

const showJobRows = table("jobs", {
  idOf: (job) => String(job.id),
  columns: [
    { title: "Job", kind: "text name", text: (job) => job.id },
    { title: "State", kind: "words", text: (job) => joined(job.state, job.is_serving && "serving"), tone: (job) => (job.is_serving ? "good" : "busy") },
    { title: "Time left", kind: "number", text: (job) => formatLeft(job.left_seconds) },
    { title: "Model", kind: "text long", text: (job) => job.model },
    { title: "Reason", kind: "text long", text: (job) => job.reason },
  ],
});

export function showHosts({ hosts, jobs }) {
  $("hosts-section").hidden = !hosts.length;
  $("jobs-section").hidden = !jobs.length;
  showHostRows(hosts);
  showJobRows(jobs);
}
