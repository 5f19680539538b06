// One row per parameter or module, by step. Where rows share a pixel, it shows the worst of them.

import { LEFT, begin, colour, label, number } from "./canvas.js";

const NO_VALUE = 0;
const ZERO = 1;
const OVERFLOWED = 65533;
const TOO_LARGE = 65534;
const NOT_FINITE = 65535;
const SMALLEST_RED = 3;
const LABEL_HEIGHT = 12;
const TALLEST_ROW = 28;

export const CHANNELS = {
  grad_norm: "Gradient norm",
  finite_grad_norm: "Gradient norm: finite values only",
  nonfinite: "Gradient: non-finite fraction",
  weight_norm: "Weight norm",
  output_peak: "Layer output: largest magnitude",
  output_headroom: "Layer output: headroom",
  output_nonfinite: "Layer output: non-finite fraction",
  output_underflow: "Layer output: underflowed fraction",
  gradient_peak: "Layer gradient: largest magnitude",
  gradient_headroom: "Layer gradient: headroom",
  gradient_nonfinite: "Layer gradient: non-finite fraction",
  gradient_underflow: "Layer gradient: underflowed fraction",
};

const decode = (code) => (code === ZERO ? 0 : 2 ** ((code - 32768) / 64));
const rgb = (name) => [1, 3, 5].map((at) => parseInt(colour(name).slice(at, at + 2), 16));

function mix(stops, share) {
  const position = Math.min(Math.max(share, 0), 0.9999) * (stops.length - 1);
  const [from, to] = stops.slice(Math.floor(position));
  return from.map((part, index) => Math.round(part + (to[index] - part) * (position % 1)));
}

/** Runs of neighbouring names that share a prefix, at the deepest level that leaves room for most labels. */
function group(names, room) {
  const paths = names.map((name) => name.split("."));
  let best = null;
  for (let depth = 1; depth <= paths.reduce((most, path) => Math.max(most, path.length), 0); depth++) {
    const runs = [];
    paths.forEach((path, row) => {
      const name = path.slice(0, Math.max(1, Math.min(depth, path.length - 1))).join(".");
      if (runs.at(-1)?.name === name) runs.at(-1).stop = row + 1;
      else runs.push({ name, start: row, stop: row + 1 });
    });
    if (best && runs.length > room && best.length > room / 4) break;
    best = runs;
    if (runs.length > room) break;
  }
  return best ?? [];
}

function shorten(pen, text) {
  let shown = text;
  for (let cut = 1; pen.measureText(shown).width > LEFT - 16; cut++) shown = `…${text.slice(cut)}`;
  return shown;
}

export class HeatMap {
  constructor({ channel, names, cells }) {
    this.channel = channel;
    this.names = names;
    const text = atob(cells);
    this.cells = new Uint16Array(text.length / 2);
    for (let i = 0; i < this.cells.length; i++) this.cells[i] = text.charCodeAt(2 * i) | (text.charCodeAt(2 * i + 1) << 8);
    this.buckets = this.cells.length / names.length;
    this.greatestHeight = names.length * TALLEST_ROW;
    this.lowIsWorse = channel.endsWith("headroom");
  }

  describe(code) {
    if (code === NO_VALUE) return "no value";
    if (code === NOT_FINITE) return "not finite";
    if (code === TOO_LARGE) return "Inf, or too large to square";
    if (code === OVERFLOWED) return "not finite, in an overflow";
    if (/nonfinite|underflow/.test(this.channel)) return `${number(100 * decode(code))}%`;
    return number(decode(code)) + (this.lowIsWorse ? "×" : "");
  }

  /** Of the rows that share a band of pixels, the one with the worst value. */
  worstRow(band, bucket) {
    const rank = (code) => (this.lowIsWorse && code && code < OVERFLOWED ? OVERFLOWED - code : code);
    const offset = bucket * this.names.length;
    const stop = Math.floor(((band + 1) * this.rows.length) / this.bands);
    let index = Math.floor((band * this.rows.length) / this.bands);
    let worst = this.rows[index];
    for (index++; index < stop; index++) {
      if (rank(this.cells[offset + this.rows[index]]) > rank(this.cells[offset + worst])) worst = this.rows[index];
    }
    return worst;
  }

  /** The colour scale spans the middle 98% of the shown values, on a logarithmic scale. */
  chooseScale(shown) {
    const alarming = this.channel.endsWith("nonfinite");
    const codes = shown.filter((code) => code > ZERO && code < OVERFLOWED).sort();
    let [low, high] = [0.01, 0.99].map((share) => codes[Math.floor(codes.length * share)] ?? 32768);
    if (alarming) [low, high] = [32768 - 640, 32768];
    if (this.lowIsWorse) [low, high] = [32768, 32768 + 16 * 64]; // Or fp32's 1e38 would flatten fp16's range.
    const stops = (alarming ? ["faint-fault", "fault"] : ["cold", "mild", "hot"]).map(rgb);
    if (this.lowIsWorse) stops.reverse();
    const palette = Array.from({ length: 256 }, (_, index) => mix(stops, index / 255));
    const tones = { [NO_VALUE]: "page", [ZERO]: alarming ? "panel" : "cold", [OVERFLOWED]: "faint-fault", [TOO_LARGE]: "fault", [NOT_FINITE]: "fault" };
    const special = new Map(Object.entries(tones).map(([code, tone]) => [Number(code), rgb(tone)]));
    const share = (code) => (high > low ? Math.min(Math.max((code - low) / (high - low), 0), 1) : 0.5);
    this.legend = { low: this.describe(low), high: this.describe(high), stops };
    return (code) => special.get(code) ?? palette[Math.round(255 * share(code))];
  }

  draw(canvas, axis, filter) {
    const { pen, height } = begin(canvas);
    const wanted = filter.trim().toLowerCase();
    this.rows = this.names.flatMap((name, row) => (name.toLowerCase().includes(wanted) ? [row] : []));
    this.height = Math.min(height, this.rows.length * TALLEST_ROW);
    this.bands = Math.min(this.rows.length, Math.floor(this.height));
    this.labels = [];
    this.dots = [];
    this.legend = null;
    if (!this.bands) {
      label(pen, "No name contains this filter.", LEFT + axis.width / 2, 24, "center");
      return;
    }
    const shown = new Uint16Array(this.bands * this.buckets);
    for (let bucket = 0; bucket < this.buckets; bucket++) {
      for (let band = 0; band < this.bands; band++) {
        shown[band * this.buckets + bucket] = this.cells[bucket * this.names.length + this.worstRow(band, bucket)];
      }
    }
    const paint = this.chooseScale(shown);
    const image = new ImageData(this.buckets, this.bands);
    image.data.fill(255);
    shown.forEach((code, pixel) => image.data.set(paint(code), 4 * pixel));
    const sheet = new OffscreenCanvas(this.buckets, this.bands);
    sheet.getContext("2d").putImageData(image, 0, 0);
    pen.imageSmoothingEnabled = false;
    for (let bucket = 0; bucket < this.buckets; bucket++) {
      const [left, right] = [0, 1].map((side) => Math.round(axis.x(axis.edges[bucket + side])));
      pen.drawImage(sheet, bucket, 0, 1, this.bands, left, 0, Math.max(1, right - left), this.height);
    }
    this.enlargeRed(pen, axis, shown, paint);
    this.drawLabels(pen, axis);
  }

  /** One pixel of red among thousands of blue ones would be missed. */
  enlargeRed(pen, axis, shown, paint) {
    const [least, band] = [this.channel.endsWith("nonfinite") ? ZERO + 1 : TOO_LARGE, this.height / this.bands];
    for (let bucket = 0; bucket < this.buckets; bucket++) {
      const [left, right] = [0, 1].map((side) => Math.round(axis.x(axis.edges[bucket + side])));
      if (right - left >= SMALLEST_RED && band >= SMALLEST_RED) continue;
      for (let top = 0, bottom = 1; top < this.bands; top = bottom++) {
        const code = shown[top * this.buckets + bucket];
        if (code < least) continue;
        while (bottom < this.bands && shown[bottom * this.buckets + bucket] === code) bottom++;
        pen.fillStyle = `rgb(${paint(code)})`;
        const height = Math.max(SMALLEST_RED, Math.round((bottom - top) * band));
        const [y, width] = [Math.min(Math.round(top * band), this.height - height), Math.max(SMALLEST_RED, right - left)];
        pen.fillRect(left, y, width, height);
        this.dots.push({ left, y, width, height, bucket, top, bottom });
      }
    }
  }

  drawLabels(pen, axis) {
    const names = this.rows.map((row) => this.names[row]);
    const rowHeight = this.height / names.length;
    const groups = group(names, this.height / LABEL_HEIGHT);
    const runs = rowHeight >= LABEL_HEIGHT ? names.map((name, row) => ({ name, start: row, stop: row + 1 })) : groups;
    let free = 0;
    for (const { name, start, stop } of runs) {
      const y = Math.min(Math.max(((start + stop) / 2) * rowHeight, LABEL_HEIGHT / 2), this.height - LABEL_HEIGHT / 2);
      if (y < free - 0.5) continue;
      label(pen, shorten(pen, name), LEFT - 8, y);
      this.labels.push({ name, y });
      free = y + LABEL_HEIGHT;
    }
    if (rowHeight < 3) return; // Lines between the groups would hide rows.
    pen.fillStyle = colour("page");
    for (const { start } of groups.slice(1)) pen.fillRect(LEFT, Math.round(start * rowHeight), axis.width, 1);
  }

  labelAt(y) {
    return this.labels.find((entry) => Math.abs(entry.y - y) <= LABEL_HEIGHT / 2)?.name;
  }

  /** What is drawn at a point. A red dot that was enlarged covers its neighbours. */
  cellAt(x, y, bucketThere) {
    if (y < 0 || y >= this.height || !this.bands) return null;
    const near = (at, start, size) => at >= start - 1 && at <= start + size;
    const dot = this.dots.findLast((each) => near(x, each.left, each.width) && near(y, each.y, each.height));
    const band = Math.floor((y / this.height) * this.bands);
    const bucket = dot?.bucket ?? bucketThere;
    const row = this.worstRow(dot ? Math.min(Math.max(band, dot.top), dot.bottom - 1) : band, bucket);
    return { bucket, text: `${this.names[row]}: ${this.describe(this.cells[bucket * this.names.length + row])}` };
  }
}
