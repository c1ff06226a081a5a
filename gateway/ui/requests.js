// The table of recent requests.

import { $, formatCount, formatDuration, formatTime, setTexts, syncRows } from "./dom.js";

export function showRequests(requests) {
  // Under load a row is pushed out within a second, so the table holds still during a selection.
  const selection = getSelection();
  const isHeld = !selection.isCollapsed && $("recent").contains(selection.anchorNode);
  $("recent-held").hidden = !isHeld;
  if (isHeld) return;
  syncRows($("recent"), requests, {
    idOf: (request) => `${request.time} ${request.id}`,
    columns: [...Array(6).fill(""), ...Array(7).fill("number"), "faint"],
    fill(cells, request) {
      const about = (count) => (count === null ? "" : `about ${formatCount(count)}`);
      const counted = request.tokens_estimated ? about : formatCount;
      const times = [request.queue, request.wake, request.streamed ? request.first_token : null, request.total];
      setTexts(cells, [
        formatTime(request.time),
        request.key,
        request.model ?? request.route,
        `${request.status} ${request.error ?? ""}`,
        request.worker,
        request.reason,
        counted(request.prompt_tokens),
        request.cached_tokens === null ? about(request.predicted_cached_tokens || null) : formatCount(request.cached_tokens),
        counted(request.output_tokens),
        ...times.map(formatDuration),
        request.id,
      ]);
      cells[3].className = request.error || request.status >= 400 ? "bad" : "good";
    },
  });
}
