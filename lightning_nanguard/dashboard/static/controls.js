// The pointer and the keys, on the charts.

import { LEFT, integer, number } from "./canvas.js";
import { MARKS, laneAt } from "./charts.js";
import { $ } from "./dom.js";

const REACH_PX = 5;

const span = (pair, format) => [...new Set(pair.slice(0, 2).map(format))].join(" to ");
const steps = ([first, last]) => `${first < last ? "steps" : "step"} ${span([first, last], integer)}`;

function describe({ edges, loss, scale, marks }, bucket) {
  return [
    steps([edges[bucket], edges[bucket + 1] - 1]),
    loss[bucket] && `loss ${span(loss[bucket], number)}`,
    scale[bucket] && `loss scale ${span(scale[bucket], (power) => number(2 ** power))}`,
    ...Object.entries(MARKS).map(([name, words]) => marks[name][bucket] && `${marks[name][bucket]} × ${words}`),
  ];
}

/** The step and the incident's id of the mark nearest to the pointer, if one is in reach. */
function markAt({ data, axis }, { target, offsetX, offsetY }) {
  if (target.id !== "marks") return null;
  const links = data.links[laneAt(data.marks, offsetY)] ?? [];
  for (let away = 0; away <= REACH_PX; away++) {
    const link = links[axis.bucket(offsetX - away)] ?? links[axis.bucket(offsetX + away)];
    if (link) return link;
  }
  return null;
}

function showTooltip(state, event) {
  const there = state.axis.bucket(event.offsetX);
  const cell = event.target.id === "heat" ? state.heat?.cellAt(event.offsetX, event.offsetY, there) : null;
  const [tooltip, bucket] = [$("#tooltip"), cell?.bucket ?? there];
  const sampled = cell && state.data.heat.sampled?.[bucket];
  const mark = markAt(state, event);
  const how = state.heat?.channel.endsWith("grad_norm") ? sampled?.[0] < sampled?.[1] && "the colour is the largest norm in" : "measured at";
  const lines = [cell?.text, ...describe(state.data, bucket), sampled && how && `${how} ${steps(sampled)}`, mark?.[1] && "Click for the report"];
  event.target.style.cursor = mark ? "pointer" : "";
  tooltip.textContent = lines.filter(Boolean).join("\n");
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 4)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 4)}px`;
}

export function followPointer(canvas, state, actions) {
  const [tooltip, selection] = [$("#tooltip"), $("#selection")];
  let anchor = null;
  canvas.onpointerdown = (event) => {
    const name = canvas.id === "heat" && event.offsetX < LEFT && state.heat?.labelAt(event.offsetY);
    if (name) actions.filter(state.heat.names.includes(name) ? name : `${name}.`);
    if (event.offsetX < LEFT - REACH_PX || event.button || !state.axis) return;
    anchor = event;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    tooltip.hidden = !state.axis || event.offsetX < LEFT;
    if (!tooltip.hidden) showTooltip(state, event);
    if (!anchor) return;
    const { top, height } = $("#charts").getBoundingClientRect();
    const [left, width] = [Math.min(anchor.clientX, event.clientX), Math.abs(anchor.clientX - event.clientX)];
    Object.assign(selection.style, { top: `${top}px`, height: `${height}px`, left: `${left}px`, width: `${width}px` });
    selection.hidden = false;
  };
  canvas.onpointerup = (event) => {
    if (anchor && Math.abs(anchor.clientX - event.clientX) > 4) {
      const ends = [anchor, event].map(({ clientX }) => state.axis.step(clientX - canvas.getBoundingClientRect().left));
      actions.zoom(Math.min(...ends), Math.max(...ends) + 1);
    } else if (anchor && markAt(state, event)) {
      actions.openMark(...markAt(state, event));
    }
    anchor = null;
    selection.hidden = tooltip.hidden = true;
  };
  canvas.onpointerleave = () => (tooltip.hidden = true);
  canvas.ondblclick = actions.showAll;
}

export function followKeys(charts, state, actions) {
  charts.onkeydown = (event) => {
    if (event.target !== charts || !state.axis || event.ctrlKey || event.metaKey || event.altKey) return;
    const { start, stop } = state.axis;
    const quarter = Math.ceil((stop - start) / 4);
    const pan = (by) => {
      const allowed = Math.min(Math.max(by, state.data.first - start), state.data.last + 1 - stop);
      actions.zoom(start + allowed, stop + allowed);
    };
    const zoomIn = () => stop - start > 2 && actions.zoom(start + quarter, stop - quarter);
    const action = {
      ArrowLeft: () => pan(-quarter),
      ArrowRight: () => pan(quarter),
      "+": zoomIn,
      "=": zoomIn,
      "-": () => actions.zoom(start - 2 * quarter, stop + 2 * quarter),
      0: actions.showAll,
    }[event.key];
    if (action) event.preventDefault();
    action?.();
  };
}
