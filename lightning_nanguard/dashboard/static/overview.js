// The table of all runs, and the words for how a run stands.

import { NOWHERE, addressOf } from "./address.js";
import { integer } from "./canvas.js";
import { $, arrange, element, put, withCode } from "./dom.js";

const STATUSES = {
  running: "running, last wrote",
  silent: "silent since",
  finished: "finished",
  interrupted: "interrupted",
  halted: "halted",
  failed: "failed",
};
const LEVELS = { bad: "in trouble", fair: "worth a look", good: "healthy", unknown: "without a verdict" };
const TIME = new Intl.DateTimeFormat([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

export function statusOf({ status, stamp, resumed_in: successor }) {
  const text = `${STATUSES[status] ?? "last wrote"} ${TIME.format(1000 * stamp[0])}`;
  return successor ? `${text}; resumed in ${successor}` : text;
}

export function showOverview(runs, filter, open) {
  const counts = Object.entries(LEVELS).map(([level, words]) => [runs.filter((run) => run.verdict.level === level).length, words]);
  $("#verdict").className = "";
  put($("#verdict strong"), `${integer(runs.length)} run${runs.length === 1 ? "" : "s"}`);
  put($("#verdict span"), counts.flatMap(([count, words]) => (count ? [`${integer(count)} ${words}`] : [])).join(", "));

  const wanted = filter.trim().toLowerCase();
  const listed = runs.filter(({ name, verdict, cause }) => `${name} ${verdict.title} ${verdict.reason} ${cause}`.toLowerCase().includes(wanted));
  const rows = arrange($("#overview tbody"), listed.map(({ name }) => name), (name) => {
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      open(name);
    };
    const link = element("a", { href: addressOf({ ...NOWHERE, run: name }), target: "_top", onclick }, name);
    return element("tr", {}, element("th", { scope: "row" }, link), ...[0, 1, 2, 3].map(() => element("td", {})));
  });
  listed.forEach((run, index) => {
    const [, verdict, status, first, cause] = rows[index].children;
    const { level, title, reason, totals } = run.verdict;
    verdict.className = level;
    status.className = run.status;
    put(verdict, [title, reason || totals], ([head, rest]) => [element("strong", {}, head), " ", element("small", {}, rest)]);
    put(status, statusOf(run));
    put(first, run.first_trouble === null ? "" : `step ${integer(run.first_trouble)}`);
    put(cause, run.cause, withCode);
  });
  $("#overview p").hidden = listed.length > 0;
}
