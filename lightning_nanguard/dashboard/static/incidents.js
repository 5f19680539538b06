// The incidents' cards, and the open report.

import { $, arrange, element, put, withCode } from "./dom.js";

export function showIncidents(incidents, opened, step, open) {
  const cards = arrange($("#incidents"), incidents.map(({ id }) => id), (id) => element("button", { onclick: () => open(id) }));
  incidents.forEach(({ id, action, heading, details, title }, index) => {
    Object.assign(cards[index], { className: `incident ${action}`, ariaPressed: String(id === opened?.id) });
    put(cards[index], [heading, details, title], () => [
      element("b", {}, heading),
      ...withCode(title),
      ...details.map((text) => element("small", {}, text)),
    ]);
  });
  $("aside p").hidden = incidents.length > 0;
  $("#report").hidden = !opened;
  $("main").classList.toggle("reading", Boolean(opened));
  if (!opened) return;
  put($("#report h2"), opened.heading);
  const occurrence = opened.occurrences[step];
  put($("#report h3"), occurrence ? `At step ${Number(step).toLocaleString("en-US")}: ${occurrence}` : "");
  put($("#report p"), opened.note);
  // A line of its own for each, so that one that wraps stays in its column.
  put($("#report pre"), opened.report, (text) => text.split("\n").map((line) => element("span", {}, `${line}\n`)));
}

export const cardOf = (id) => [...$("#incidents").children].find((card) => card.dataset.key === id);
