// What all the canvases share: the step axis, colours and numbers.

export const LEFT = 230;
export const RIGHT = 16;

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export const integer = (value) => value.toLocaleString("en-US");

export function number(value) {
  const size = Math.abs(value);
  if (size === 0) return "0";
  if (size >= 1e7 || size < 1e-3) return value.toExponential(1);
  return size >= 1000 ? integer(Math.round(value)) : String(Number(value.toPrecision(3)));
}

/** Maps steps to pixels. Bucket i holds the steps from edges[i] up to edges[i + 1]. */
export class StepAxis {
  constructor(edges, canvasWidth) {
    this.edges = edges;
    this.start = edges[0];
    this.stop = edges.at(-1);
    this.width = Math.max(1, canvasWidth - LEFT - RIGHT);
  }

  x(step) {
    return LEFT + ((step - this.start) / (this.stop - this.start)) * this.width;
  }

  step(x) {
    const step = Math.floor(this.start + ((x - LEFT) / this.width) * (this.stop - this.start));
    return Math.min(Math.max(step, this.start), this.stop - 1);
  }

  bucket(x) {
    const step = this.step(x);
    return this.edges.findIndex((edge) => edge > step) - 1;
  }

  middle(bucket) {
    return this.x((this.edges[bucket] + this.edges[bucket + 1]) / 2);
  }
}

/** Sizes a canvas to its box, clears it, and returns a context that draws in CSS pixels. */
export function begin(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px Roboto, system-ui, sans-serif";
  pen.textBaseline = "middle";
  return { pen, width, height };
}

export function label(pen, text, x, y, align = "right", tone = "muted") {
  pen.fillStyle = colour(tone);
  pen.textAlign = align;
  pen.fillText(text, x, y);
}

/** About `count` round numbers from `low` to `high`. */
export function ticks(low, high, count, smallest = 0) {
  const rough = (high - low) / Math.max(count, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(smallest, [1, 2, 5, 10].find((factor) => factor * power >= rough) * power);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}
