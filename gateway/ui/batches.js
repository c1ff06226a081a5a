// The table of the Batches API's jobs.

import { call, wasCancelled } from "./api.js";
import { $, formatCount, formatTime, make, setTexts, showNotice, syncRows } from "./dom.js";

const TONES = { completed: "good", failed: "bad", expired: "bad", cancelled: "faint" };

export async function refreshBatches() {
  const batches = await call("GET", "batches");
  $("batches-section").hidden = !batches.length;
  syncRows($("batches"), batches, {
    idOf: (batch) => batch.id,
    columns: ["", "", "", "", "", "", "faint", "bad"],
    fill([key, status, bar, actions, ...rest], batch) {
      const { total, completed, failed } = batch.request_counts;
      const done = `${formatCount(completed + failed)} of ${formatCount(total)}`;
      setTexts([key, status, ...rest], [
        batch.key,
        batch.status.replace("_", " "),
        failed ? `${done}, ${formatCount(failed)} failed` : done,
        formatTime(batch.created_at),
        batch.id,
        batch.errors?.data[0].message ?? batch.obstacle,
      ]);
      status.className = `batch-status ${TONES[batch.status] ?? "starting"}`;
      if (!bar.firstChild) {
        bar.append(make("progress"));
        actions.append(make("button", "Cancel"));
      }
      Object.assign(bar.firstChild, { max: total || 1, value: completed + failed, ariaLabel: done });
      const isOpen = ["validating", "in_progress"].includes(batch.status);
      Object.assign(actions.firstChild, { ariaLabel: `Cancel ${batch.id}`, ariaDisabled: String(!isOpen) });
    },
  });
}

$("batches").addEventListener("click", async ({ target }) => {
  if (target.ariaDisabled !== "false") return;
  const row = target.closest("tr");
  if (!confirm(`Cancel this batch of ${row.firstChild.textContent}? It keeps the results that it has.`)) return;
  try {
    await call("POST", `v1/batches/${row.dataset.id}/cancel`);
    await refreshBatches();
  } catch (error) {
    if (!wasCancelled(error)) showNotice("failure", `Cancel failed. ${error.message}`);
  }
});
