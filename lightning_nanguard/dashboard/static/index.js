// The NanGuard tab. `place` is what the user has chosen to see, and `state` is what has been loaded for it.

import { NOWHERE, isOnShow, readAddress, writeAddress } from "./address.js";
import { LEFT, RIGHT, StepAxis, integer, number } from "./canvas.js";
import { drawAxis, drawEvents, drawMarks, drawSeries } from "./charts.js";
import { followKeys, followPointer } from "./controls.js";
import { $, element, fill, put, withCode } from "./dom.js";
import { CHANNELS, HeatMap } from "./heatmap.js";
import { cardOf, showIncidents } from "./incidents.js";
import { showOverview, statusOf } from "./overview.js";
import { inOrder } from "./search.js";

const POLL_MS = 3000;
const STEPS_AROUND = 40;
const PAGE = `
  <header hidden>
    <p id="verdict"><strong></strong> <span></span></p>
    <span id="status"></span>
    <input id="search" type="search" placeholder="Filter: adam lr>1e-3" aria-label="Filter runs">
    <button id="all">All runs</button><select id="run" aria-label="Run"></select>
  </header>
  <p id="resume" hidden></p>
  <p id="notice" role="status" hidden></p>
  <section id="overview" hidden>
    <table>
      <thead><tr></tr></thead>
      <tbody></tbody>
    </table>
    <p>No run matches this filter.</p>
  </section>
  <main hidden>
    <div id="charts" tabindex="0" role="group" aria-label="Charts. The arrow keys pan, plus and minus zoom, and 0 shows all steps.">
      <canvas id="marks"></canvas><canvas id="loss"></canvas><canvas id="scale"></canvas>
      <div id="tools">
        <select id="channel" aria-label="What the heat map shows"></select>
        <input id="filter" type="search" placeholder="Filter by name" aria-label="Filter by name">
        <button id="reset">Show all steps</button>
        <span id="legend"><span id="low"></span><i id="ramp"></i><span id="high"></span>
          <span id="routine"><i></i>overflow</span><span id="red"><i></i>not finite</span></span>
      </div>
      <canvas id="heat"></canvas><canvas id="axis"></canvas>
    </div>
    <p id="chartless">This run has no training steps to draw.</p>
    <aside><h2>Incidents</h2><div id="incidents"></div><p>None.</p>
      <small>Drag on a chart to zoom. Click a mark for its incident, or a name to filter.</small></aside>
    <section id="report" tabindex="-1" aria-label="Report" hidden>
      <div><h2></h2><button>Close</button></div><h3></h3><pre></pre><p></p>
    </section>
  </main>
  <section id="empty" hidden>
    <h2>No NanGuard data yet</h2>
    <p>Add the guard to a Trainer that logs to TensorBoard, or start your script with <code>NANGUARD=1</code>.
    Other loops have <code>NanGuard</code> and <code>guard_trainer</code>.</p>
    <pre>from lightning_nanguard import NanGuardCallback\n\ntrainer = Trainer(callbacks=[NanGuardCallback()])</pre>
    <p>A run appears here by itself, seconds after it starts. If it does not, check that <code>--logdir</code>
    holds its event files. To see an example, run <code>nanguard demo</code>.</p>
  </section>
  <div id="selection" hidden></div><div id="tooltip" hidden></div>`;

let place = NOWHERE;
const state = { runs: [], asked: "", error: "", data: null, heat: null, axis: null };

const currentRun = () => state.runs.find(({ name, is_guarded: isGuarded }) => name === place.run && isGuarded);
const openIncident = () => state.data?.incidents.find(({ id }) => id === place.incident);
const range = (start, stop) => `${Math.max(start, 0)}-${stop}`;
const around = (step) => range(step - STEPS_AROUND, step + STEPS_AROUND);

const actions = {
  openRun(run) {
    const kept = place.run ? place.runs : place.filter;
    go({ ...NOWHERE, run, order: place.order, [run ? "runs" : "filter"]: kept }, true);
  },
  zoom: (start, stop) => go({ steps: range(start, stop) }),
  showAll: () => go({ steps: "" }),
  filter: (filter) => go({ filter }),
  sort: (order) => go({ order }),
  openCard: (id) => actions.openMark(state.data.incidents.find((incident) => incident.id === id).opens_at, id),
  openMark(step, id) {
    go({ steps: around(step), incident: id, at: id && String(step) });
    if (id) $("#report").focus();
  },
  closeReport() {
    const card = cardOf(place.incident);
    go({ incident: "", at: "" });
    card?.focus();
  },
};

function go(change, isNewPage = false) {
  if ("run" in change || "incident" in change) getSelection().removeAllRanges(); // Or it would hold the old text.
  place = { ...place, ...change };
  writeAddress(place, isNewPage);
  update();
}

async function get(route, query = {}) {
  const response = await fetch(new URL(`../${route}?${new URLSearchParams(query)}`, import.meta.url));
  if (!response.ok) throw new Error(`TensorBoard answered ${response.status}`);
  return response.json();
}

function fail(error) {
  Object.assign(state, { asked: "", error: `What you see may be out of date (${error.message}). Trying again.` });
  show();
}

async function poll() {
  try {
    const [runs, isFirst] = [await get("runs"), !state.runs.length];
    Object.assign(state, { runs, error: "" });
    if (isFirst && runs.length === 1 && !place.run) go({ run: runs[0].name });
    else update();
  } catch (error) {
    fail(error);
  }
  setTimeout(poll, POLL_MS);
}

/** Shows what there is, and fetches the view if it is not the one that `place` and the run's stamp call for. */
async function update() {
  if (state.data && state.data.name !== place.run) Object.assign(state, { asked: "", data: null, heat: null, axis: null });
  show();
  const run = currentRun();
  if (!run) return;
  const [start = "", stop = ""] = place.steps.split("-");
  const width = Math.floor(Math.max(200, ($("#axis").clientWidth || innerWidth / 2) - LEFT - RIGHT) / 2);
  const query = { run: run.name, channel: place.channel, start, stop, width, at: place.at };
  const asked = JSON.stringify([query, run.stamp]);
  if (asked === state.asked) return;
  state.asked = asked;
  try {
    const data = await get("view", query);
    if (asked !== state.asked) return;
    Object.assign(state, { data, heat: data.heat && new HeatMap(data.heat) });
    await update();
  } catch (error) {
    fail(error);
  }
}

function show() {
  const [{ runs, data }, run] = [state, currentRun()];
  const missing = place.run && !run && runs.length ? `TensorBoard has no run named ${place.run}, or has not read it yet.` : "";
  put($("#notice"), state.error || missing || data?.notice || "");
  $("#notice").hidden = !$("#notice").textContent;
  $("#empty").hidden = runs.length > 0;
  $("header").hidden = !runs.length;
  $("#overview").hidden = $("#search").hidden = !runs.length || Boolean(run);
  $("main").hidden = $("#all").hidden = $("#status").hidden = !run;
  if (!run) $("#resume").hidden = true;
  $("main").style.visibility = data ? "" : "hidden";
  const names = runs.flatMap(({ name, is_guarded: isGuarded }) => (isGuarded ? [name] : [])).sort(inOrder);
  fill($("#run"), [["", "Choose a run"], ...names.map((name) => [name, name])], run?.name ?? "");
  for (const input of [$("#search"), $("#filter")]) if (input.value !== place.filter) input.value = place.filter;
  if (run) {
    showRun(run);
  } else {
    showOverview(runs, place, actions);
    if (runs.length) document.body.dataset.shown = "overview";
  }
}

function wayOn({ status, checkpoint, resumed_in: successor }) {
  if (successor) return `This run has been resumed in \`${successor}\`.`;
  if (checkpoint) return `Fix the cause, then resume from \`${checkpoint}\``;
  return status === "halted" ? "No checkpoint was saved. Fix the cause, and start again." : "";
}

function showRun(run) {
  const [{ level, title, reason, totals }, { data, heat }] = [run.verdict, state];
  $("#verdict").className = level;
  $("#status").className = run.status;
  put($("#verdict strong"), title);
  const cut = run.lr_factor < 1 ? `, cut to ${number(run.lr_factor)}× its own` : "";
  const at = (what, steps = []) => steps.length && `${what} at step${steps.length > 1 ? "s" : ""} ${steps.map(integer).join(", ")}`;
  const rate = run.rate !== null && `learning rate ${number(run.rate)}${cut}`;
  put($("#verdict span"), [reason, totals, at("rolled back", data?.rollbacks), at("resumed", data?.resumes), rate].filter(Boolean).join(" · "));
  put($("#resume"), wayOn(run), withCode);
  $("#resume").hidden = !wayOn(run);
  put($("#status"), statusOf(run));
  if (!data) return;
  fill($("#channel"), Object.entries(CHANNELS).filter(([key]) => data.channels.includes(key)), heat?.channel);
  $("#reset").disabled = !place.steps;
  $("#marks").hidden = $("#loss").hidden = !data.has_steps;
  $("#scale").hidden = !data.scale.some(Boolean);
  $("#heat").style.maxHeight = `${heat?.greatestHeight ?? 0}px`;
  $("#chartless").hidden = data.has_steps || Boolean(heat);
  $("#charts").hidden = !$("#chartless").hidden;
  showIncidents(data.incidents, openIncident(), place.at, actions.openCard);
  draw();
}

function draw() {
  const { data, heat } = state;
  if (!data) return;
  document.body.dataset.shown = `${data.name} ${data.edges[0]}-${data.edges.at(-1)} ${heat?.channel}`;
  if (!$("#axis").clientWidth) return;
  const axis = (state.axis = new StepAxis(data.edges, $("#axis").clientWidth));
  $("#heat").style.visibility = heat ? "" : "hidden";
  drawMarks($("#marks"), axis, data.marks);
  drawAxis($("#axis"), axis);
  const focus = openIncident() ? Number(place.at || openIncident().step) : null;
  const charts = [
    drawSeries($("#loss"), axis, "loss", data.loss),
    drawSeries($("#scale"), axis, "loss scale (log2)", data.scale, { inPowersOfTwo: true }),
  ];
  charts.forEach(({ pen, height }) => drawEvents(pen, axis, height, data, focus));
  heat?.draw($("#heat"), axis, place.filter);
  const legend = heat?.legend;
  $("#legend").style.visibility = legend ? "" : "hidden";
  if (!legend) return;
  put($("#low"), legend.low);
  put($("#high"), legend.high);
  $("#ramp").style.background = `linear-gradient(to right, ${legend.stops.map((stop) => `rgb(${stop})`)})`;
  $("#routine").hidden = heat.channel !== "grad_norm" || $("#scale").hidden;
  $("#red").hidden = heat.channel.endsWith("nonfinite");
}

function followTheme() {
  const outer = parent.document.body;
  const follow = () => {
    document.documentElement.classList.toggle("dark", outer.classList.contains("dark-mode"));
    draw();
  };
  new MutationObserver(follow).observe(outer, { attributeFilter: ["class"] });
  follow();
}

function followAddress() {
  place = readAddress();
  parent.addEventListener("hashchange", () => {
    getSelection().removeAllRanges();
    place = readAddress();
    update();
  });
}

export async function render() {
  const sheet = element("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) });
  await new Promise((done) => document.head.append(Object.assign(sheet, { onload: done, onerror: done })));
  document.body.innerHTML = PAGE;
  $("#run").onchange = (event) => actions.openRun(event.target.value);
  $("#all").onclick = () => actions.openRun("");
  $("#channel").onchange = (event) => go({ channel: event.target.value });
  $("#filter").oninput = $("#search").oninput = (event) => actions.filter(event.target.value);
  $("#reset").onclick = actions.showAll;
  $("#report button").onclick = actions.closeReport;
  for (const page of [document, parent.document]) {
    page.addEventListener("keydown", ({ key }) => key === "Escape" && isOnShow() && openIncident() && actions.closeReport());
  }
  document.querySelectorAll("canvas").forEach((canvas) => followPointer(canvas, state, actions));
  followKeys($("#charts"), state, actions);
  const resizes = new ResizeObserver(draw);
  for (const id of ["#loss", "#heat"]) resizes.observe($(id));
  followAddress();
  followTheme();
  await poll();
}
