// The table of all runs, and the words for how a run stands.

import { NOWHERE, addressOf } from "./address.js";
import { integer, number } from "./canvas.js";
import { $, arrange, element, put, withCode } from "./dom.js";
import { inOrder, matches } from "./search.js";

const STATUSES = {
  running: "running, last wrote",
  silent: "silent since",
  finished: "finished",
  interrupted: "interrupted",
  halted: "halted",
  failed: "failed",
};
const LEVELS = { bad: "in trouble", fair: "worth a look", good: "without faults", unknown: "without a verdict" };
const TIME = new Intl.DateTimeFormat([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

export function statusOf({ status, stamp, resumed_in: successor, is_guarded: isGuarded }) {
  const text = isGuarded ? `${STATUSES[status] ?? "last wrote"} ${TIME.format(1000 * stamp[0])}` : "";
  return successor ? `${text}; resumed in ${successor}` : text;
}

const unlessZero = (count, words = "") => (count ? `${integer(count)}${words}` : "");

const rounded = (value) => (typeof value === "number" && !Number.isInteger(value) ? number(value) : String(value ?? ""));

/** The loss over the whole run, on a logarithmic scale where it is positive. A gap is a loss that was not finite. */
function sparkline(curve) {
  const warp = curve.every((loss) => loss === null || loss > 0) ? Math.log : Number;
  const known = curve.filter((loss) => loss !== null).map(warp);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  const point = (loss, index) => `${(64 * index) / Math.max(curve.length - 1, 1)} ${24 - (24 * (warp(loss) - low)) / (high - low || 1)}`;
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const moves = curve.map((loss, index) => (loss === null ? "" : `${(curve[index - 1] ?? null) === null ? "M" : "L"}${point(loss, index)}`));
  path.setAttribute("d", moves.join(""));
  svg.append(path);
  return svg;
}

// A column's `text` is its cell's first line and any second one. It sorts by `value`, or else by that first line.
const COLUMNS = {
  run: { title: "Run", text: (run) => [run.name] },
  verdict: {
    title: "Verdict",
    text: ({ verdict }) => [verdict.title, verdict.reason],
    value: ({ verdict }) => Object.keys(LEVELS).indexOf(verdict.level),
  },
  loss: {
    title: "Loss",
    text: ({ losses }) => (losses ? [`${number(losses[0])} → ${number(losses[2])}`, `best ${number(losses[1])}`] : []),
    value: ({ losses }) => losses?.[2] ?? null,
  },
  cause: {
    title: "Cause",
    text: ({ cause, first_trouble: step }) => [cause, step === null ? "" : `first trouble at step ${integer(step)}`],
  },
  kept: {
    title: "Steps kept",
    text: ({ kept, steps }) => (steps ? [integer(kept), `of ${integer(steps)}`] : []),
    value: ({ kept, steps }) => (steps ? kept / steps : null),
  },
  undone: { title: "Rolled back", text: (run) => [unlessZero(run.rolled_back)], value: (run) => run.rolled_back },
  samples: {
    title: "Samples",
    text: (run) => [unlessZero(run.replaced, " replaced"), unlessZero(run.left_out, " left out")],
    value: (run) => run.replaced + run.left_out,
  },
  rate: {
    title: "Rate now",
    text: ({ rate, lr_factor: factor }) => [rate === null ? "" : number(rate), factor < 1 ? `cut to ${number(factor)}×` : ""],
    value: (run) => run.rate,
  },
  status: { title: "Status", text: (run) => [statusOf(run)], value: (run) => (run.is_guarded ? run.stamp[0] : null) },
};

/** A column for each hyperparameter that differs between the runs that have any. */
function columnsOf(runs) {
  const known = runs.map((run) => new Map(Object.entries(run.hyperparameters))).filter((values) => values.size);
  const names = [...new Set(known.flatMap((values) => [...values.keys()]))].sort(inOrder);
  const differing = names.filter((name) => new Set(known.map((values) => values.get(name))).size > 1);
  const settings = differing.map((name) => {
    const value = ({ hyperparameters }) => (Object.hasOwn(hyperparameters, name) ? hyperparameters[name] : null);
    return [`hp.${name}`, { title: name, text: (run) => [rounded(value(run))], value }];
  });
  return new Map(Object.entries(COLUMNS).toSpliced(3, 0, ...settings));
}

/** `order` is a column's key, behind a minus for descending. Runs without a value come last either way. */
function sorted(runs, columns, order) {
  const [column, sign] = [columns.get(order.replace(/^-/, "")), order.startsWith("-") ? -1 : 1];
  if (!column) return runs;
  const value = column.value ?? ((run) => column.text(run)[0] || null);
  return runs.toSorted((one, other) => {
    const [a, b] = [value(one), value(other)];
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : inOrder(String(a), String(b)));
  });
}

function showHeadings(columns, order, sort) {
  const keys = [...columns.keys()];
  const create = (key) => element("th", { scope: "col" }, element("button", {}, columns.get(key).title));
  arrange($("#overview thead tr"), keys, create).forEach((cell, index) => {
    const key = keys[index];
    cell.ariaSort = order === key ? "ascending" : order === `-${key}` ? "descending" : null;
    cell.firstChild.onclick = () => sort(order === key ? `-${key}` : order === `-${key}` ? "" : key);
  });
}

function linkTo(name, open) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    open(name);
  };
  return element("a", { target: "_top", onclick }, name);
}

function showRow(row, run, columns, open) {
  const keys = [...columns.keys()];
  const cells = arrange(row, keys, (key) => (key === "run" ? element("th", { scope: "row" }) : element("td", {})));
  cells.forEach((cell, index) => {
    const key = keys[index];
    cell.className = { verdict: run.verdict.level, status: run.status }[key] ?? "";
    put(cell, [run.is_guarded, key === "loss" && run.curve, ...columns.get(key).text(run)], ([isGuarded, curve, head = "", rest = ""]) => {
      if (key === "run") return [isGuarded ? linkTo(head, open) : head];
      const main = key === "verdict" ? [element("strong", {}, head)] : key === "cause" ? withCode(head) : [head];
      return [...(curve?.length ? [sparkline(curve)] : []), ...main, " ", element("small", {}, rest)];
    });
  });
  row.querySelector("a")?.setAttribute("href", addressOf({ ...NOWHERE, run: run.name }));
}

export function showOverview(runs, { filter: search, order }, actions) {
  const counts = Object.keys(LEVELS).map((level) => [level, runs.filter((run) => run.verdict.level === level).length]);
  $("#verdict").className = "";
  put($("#verdict strong"), `${integer(runs.length)} run${runs.length === 1 ? "" : "s"}`);
  const toggle = ([level, count]) => {
    const isOn = search === `level=${level}`;
    const onclick = () => actions.filter(isOn ? "" : `level=${level}`);
    return element("button", { onclick, ariaPressed: String(isOn) }, `${integer(count)} ${LEVELS[level]}`);
  };
  put($("#verdict span"), [counts, search], () => counts.filter(([, count]) => count).flatMap((each) => [toggle(each), " "]));

  const columns = columnsOf(runs);
  const isWanted = (run) => {
    const values = { loss: run.losses?.[2], rate: run.rate, steps: run.steps, ...run.hyperparameters, level: run.verdict.level };
    return matches(search, [...columns.values()].flatMap((column) => column.text(run)).join(" "), values);
  };
  const listed = sorted(runs.filter(isWanted), columns, order);
  showHeadings(columns, order, actions.sort);
  const rows = arrange($("#overview tbody"), listed.map(({ name }) => name), () => element("tr", {}));
  listed.forEach((run, index) => showRow(rows[index], run, columns, actions.openRun));
  $("#overview p").hidden = listed.length > 0;
}
