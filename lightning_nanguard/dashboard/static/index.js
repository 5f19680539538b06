// The NanGuard tab. Whatever comes from a run is put on the page as text, never as markup.

import { LEFT, RIGHT, StepAxis, integer, number } from "./canvas.js";
import { MARKS, drawAxis, drawEvents, drawMarks, drawSeries } from "./charts.js";
import { CHANNELS, HeatMap } from "./heatmap.js";

const POLL_MS = 3000;
const STEPS_AROUND_INCIDENT = 40;
const ACTIONS = { warn: "warned", skip: "skipped", rollback: "rolled back", halt: "halted" };
const PAGE = `
  <header>
    <p id="verdict"></p>
    <label>Run <select id="run"></select></label>
  </header>
  <p id="notice" hidden></p>
  <main hidden>
    <div id="charts">
      <canvas id="marks"></canvas><canvas id="loss"></canvas><canvas id="scale"></canvas>
      <div id="tools">
        <select id="channel" aria-label="What the heat map shows"></select>
        <input id="filter" type="search" placeholder="Filter by name" aria-label="Filter by name">
        <button id="reset">Show all steps</button>
        <span id="hint">Drag to zoom. Click a name to filter.</span>
        <span id="low"></span><span id="ramp"></span><span id="high"></span>
      </div>
      <canvas id="heat"></canvas><canvas id="axis"></canvas>
    </div>
    <aside><h2>Incidents</h2><div id="incidents"></div></aside>
  </main>
  <section id="report" hidden><pre></pre><button>Close</button></section>
  <section id="empty" hidden>
    <h2>No NanGuard data yet</h2>
    <p>Add the guard to a Trainer that logs to TensorBoard:</p>
    <pre>from lightning_nanguard import NanGuardCallback\n\ntrainer = Trainer(callbacks=[NanGuardCallback()])</pre>
    <p>A run appears here by itself, seconds after it starts. If it does not, check that <code>--logdir</code>
    holds its event files. To see an example, run <code>nanguard demo</code>.</p>
  </section>
  <div id="selection" hidden></div><div id="tooltip" hidden></div>`;

const $ = (selector) => document.querySelector(selector);
const state = { run: null, stamp: null, range: null, channel: "", incident: null, data: null, heat: null, axis: null };
let latestRequest = 0;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Rebuilding a list that has not changed would close it under the user's pointer. */
function fill(select, entries, value) {
  if (JSON.stringify([...select.options].map((option) => option.value)) !== JSON.stringify(entries.map(([key]) => key))) {
    select.replaceChildren(...entries.map(([key, text]) => new Option(text, key)));
  }
  select.value = value;
}

function notify(text) {
  $("#notice").textContent = text;
  $("#notice").hidden = !text;
}

async function get(route, query = {}) {
  const response = await fetch(new URL(`../${route}?${new URLSearchParams(query)}`, import.meta.url));
  if (!response.ok) throw new Error(`TensorBoard answered ${response.status}`);
  return response.json();
}

function fail(error) {
  state.stamp = null;
  notify(`Could not load the run (${error.message}). Trying again.`);
}

async function poll() {
  try {
    const runs = await get("runs");
    $("#empty").hidden = runs.length > 0;
    $("header").hidden = $("main").hidden = !runs.length;
    const run = runs.find(({ name }) => name === state.run) ?? runs[0];
    fill($("#run"), runs.map(({ name }) => [name, name]).sort(), run?.name);
    if (run && (run.name !== state.run || String(run.stamp) !== state.stamp)) {
      Object.assign(state, { run: run.name, stamp: String(run.stamp) });
      await load();
    }
  } catch (error) {
    fail(error);
  }
  setTimeout(poll, POLL_MS);
}

async function load(change = {}) {
  Object.assign(state, change);
  const request = ++latestRequest;
  const width = Math.floor(Math.max(200, $("#axis").clientWidth - LEFT - RIGHT) / 2);
  try {
    const data = await get("view", { run: state.run, channel: state.channel, width, ...state.range });
    if (request !== latestRequest) return;
    Object.assign(state, { data, heat: data.heat && new HeatMap(data.heat) });
    show();
  } catch (error) {
    fail(error);
  }
}

function show() {
  const { verdict, notice, incidents, channels, scale } = state.data;
  $("#verdict").className = verdict.level;
  $("#verdict").replaceChildren(element("strong", {}, verdict.title), " ", verdict.totals);
  notify(notice);
  fill($("#channel"), Object.entries(CHANNELS).filter(([key]) => channels.includes(key)), state.heat?.channel);
  $("#reset").disabled = !state.range;
  $("#scale").hidden = !scale.some(Boolean);
  $("#incidents").replaceChildren(...(incidents.length ? incidents.map(card) : [element("p", {}, "None.")]));
  $("#report").hidden = !openIncident();
  $("#report pre").textContent = openIncident()?.report ?? "";
  draw();
}

const openIncident = () => state.data.incidents.find(({ id }) => id === state.incident);

function card({ id, step, action, count, title }) {
  const heading = `Step ${integer(step)} · ${ACTIONS[action] ?? action}${count > 1 ? ` · ${integer(count)} times` : ""}`;
  const range = { start: step - STEPS_AROUND_INCIDENT, stop: step + STEPS_AROUND_INCIDENT };
  const properties = { className: `incident ${action}`, ariaPressed: String(id === state.incident) };
  const words = title.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
  const onclick = () => load({ incident: id, range });
  return element("button", { ...properties, onclick }, element("b", {}, heading), ...words);
}

function draw() {
  const { data, heat } = state;
  if (!data || !$("#axis").clientWidth) return;
  const axis = (state.axis = new StepAxis(data.edges, $("#axis").clientWidth));
  drawMarks($("#marks"), axis, data.marks);
  drawAxis($("#axis"), axis);
  $("#heat").style.visibility = heat ? "" : "hidden";
  const charts = [
    drawSeries($("#loss"), axis, "loss", data.loss),
    drawSeries($("#scale"), axis, "loss scale (log2)", data.scale, { inPowersOfTwo: true }),
    ...(heat ? [heat.draw($("#heat"), axis, $("#filter").value)] : []),
  ];
  charts.forEach(({ pen, height }) => drawEvents(pen, axis, height, data, openIncident()?.step ?? null));
  const legend = heat?.legend;
  $("#low").textContent = legend?.low ?? "";
  $("#high").textContent = legend?.high ?? "";
  $("#ramp").hidden = !legend;
  if (legend) $("#ramp").style.background = `linear-gradient(to right, ${legend.stops.map((stop) => `rgb(${stop})`)})`;
  document.body.dataset.shown = `${state.run} ${axis.start}-${axis.stop} ${heat?.channel}`;
}

function describe(bucket) {
  const { edges, loss, scale, marks } = state.data;
  const span = (pair, format) => [...new Set(pair.map(format))].join(" to ");
  const [first, last] = [edges[bucket], edges[bucket + 1] - 1];
  return [
    `${first < last ? "steps" : "step"} ${span([first, last], integer)}`,
    loss[bucket] && `loss ${span(loss[bucket], number)}`,
    scale[bucket] && `loss scale ${span(scale[bucket], (power) => number(2 ** power))}`,
    ...Object.entries(MARKS).map(([name, words]) => marks[name][bucket] && `${marks[name][bucket]} × ${words}`),
  ];
}

function followPointer(canvas) {
  const [tooltip, selection] = [$("#tooltip"), $("#selection")];
  const isHeat = canvas.id === "heat";
  let anchor = null;
  canvas.onpointerdown = (event) => {
    if (event.offsetX >= LEFT) {
      anchor = event;
      canvas.setPointerCapture(event.pointerId);
    } else if (isHeat && state.heat?.labelAt(event.offsetY)) {
      const name = state.heat.labelAt(event.offsetY);
      $("#filter").value = state.heat.names.includes(name) ? name : `${name}.`;
      draw();
    }
  };
  canvas.onpointermove = (event) => {
    tooltip.hidden = !state.axis || event.offsetX < LEFT;
    if (tooltip.hidden) return;
    const bucket = state.axis.bucket(event.offsetX);
    const lines = [isHeat && state.heat?.cellAt(event.offsetY, bucket), ...describe(bucket)];
    tooltip.textContent = lines.filter(Boolean).join("\n");
    tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 4)}px`;
    tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 4)}px`;
    if (!anchor) return;
    const { top, height } = $("#charts").getBoundingClientRect();
    const [left, width] = [Math.min(anchor.clientX, event.clientX), Math.abs(anchor.clientX - event.clientX)];
    Object.assign(selection.style, { top: `${top}px`, height: `${height}px`, left: `${left}px`, width: `${width}px` });
    selection.hidden = false;
  };
  canvas.onpointerup = (event) => {
    if (anchor && Math.abs(anchor.clientX - event.clientX) > 4) {
      const { left } = canvas.getBoundingClientRect();
      const steps = [anchor, event].map(({ clientX }) => state.axis.step(clientX - left));
      load({ range: { start: Math.min(...steps), stop: Math.max(...steps) + 1 } });
    }
    anchor = null;
    selection.hidden = true;
  };
  canvas.onpointerleave = () => (tooltip.hidden = true);
  canvas.ondblclick = () => load({ range: null });
}

function followTheme() {
  const outer = parent.document.body;
  const update = () => {
    document.documentElement.classList.toggle("dark", outer.classList.contains("dark-mode"));
    draw();
  };
  new MutationObserver(update).observe(outer, { attributeFilter: ["class"] });
  update();
}

export async function render() {
  const sheet = element("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) });
  await new Promise((done) => document.head.append(Object.assign(sheet, { onload: done, onerror: done })));
  document.body.innerHTML = PAGE;
  $("#run").onchange = (event) => load({ run: event.target.value, range: null, incident: null });
  $("#channel").onchange = (event) => load({ channel: event.target.value });
  $("#filter").oninput = draw;
  $("#reset").onclick = () => load({ range: null });
  $("#report button").onclick = () => load({ incident: null, range: null });
  document.querySelectorAll("canvas").forEach(followPointer);
  new ResizeObserver(draw).observe($("#charts"));
  followTheme();
  await poll();
}
