// The marks, the loss, the loss scale and the step axis.

import { LEFT, begin, colour, integer, label, number, ticks } from "./canvas.js";

export const MARKS = {
  overflow: "overflow",
  fault: "fault",
  evaluation: "evaluation fault",
  spike: "spike",
  rollback: "rollback",
  halt: "halt",
};

const LANE_HEIGHT = 14;

const lanes = (marks) => Object.keys(MARKS).filter((name) => name !== "evaluation" || marks[name].some(Boolean));

export const laneAt = (marks, y) => lanes(marks)[Math.floor(y / LANE_HEIGHT)];

export function drawMarks(canvas, axis, marks) {
  canvas.style.height = `${lanes(marks).length * LANE_HEIGHT}px`;
  const { pen } = begin(canvas);
  lanes(marks).forEach((name, index) => {
    const [middle, words] = [(index + 0.5) * LANE_HEIGHT, MARKS[name]];
    const total = marks[name].reduce((sum, count) => sum + count, 0);
    label(pen, `${integer(total)} ${words}${total === 1 ? "" : "s"}`, LEFT - 8, middle, "right", total ? name : "muted");
    pen.fillStyle = colour("grid");
    pen.fillRect(LEFT, Math.round(middle), axis.width, 1);
    pen.fillStyle = colour(name);
    marks[name].forEach((count, bucket) => {
      const width = Math.max(3, Math.ceil(axis.x(axis.edges[bucket + 1]) - axis.x(axis.edges[bucket])));
      if (count) pen.fillRect(Math.round(axis.middle(bucket) - width / 2), Math.round(middle) - 5, width, 11);
    });
  });
}

/** Vertical lines through a chart at rollbacks, halts, resumes and the open incident. */
export function drawEvents(pen, axis, height, data, focus) {
  const line = (x, tone, dashes) => {
    if (x < LEFT || x > LEFT + axis.width) return;
    pen.strokeStyle = colour(tone);
    pen.lineWidth = 1;
    pen.setLineDash(dashes);
    pen.beginPath();
    pen.moveTo(Math.round(x) + 0.5, 0);
    pen.lineTo(Math.round(x) + 0.5, height);
    pen.stroke();
  };
  for (const name of ["rollback", "halt"]) {
    data.marks[name].forEach((count, bucket) => count && line(axis.middle(bucket), name, []));
  }
  data.resumes.forEach((step) => line(axis.x(step), "muted", [2, 3]));
  if (focus !== null) line(axis.x(focus + 0.5), "text", [5, 3]);
  pen.setLineDash([]);
}

/** `bounds` holds each bucket's lowest, highest, first and last value, or null. */
export function drawSeries(canvas, axis, title, bounds, { inPowersOfTwo = false } = {}) {
  const { pen, height } = begin(canvas);
  const known = bounds.filter(Boolean).flat();
  const [least, most] = [Math.min(...known), Math.max(...known)];
  const logarithmic = !inPowersOfTwo && least > 0 && most / least > 100;
  const warp = logarithmic ? Math.log10 : (value) => value;
  label(pen, logarithmic ? `${title} (log)` : title, 8, height / 2, "left", "text");
  if (!known.length) {
    label(pen, "no finite value in these steps", LEFT + axis.width / 2, height / 2, "center");
    return { pen, height };
  }
  const margin = inPowersOfTwo ? 0.5 : (warp(most) - warp(least)) * 0.03 || Math.abs(warp(most)) * 0.1 || 1;
  const [low, high] = [warp(least) - margin, warp(most) + margin];
  const y = (warped) => height - 7 - ((warped - low) / (high - low)) * (height - 16);
  for (const tick of ticks(low, high, height / 24, logarithmic || inPowersOfTwo ? 1 : 0)) {
    pen.fillStyle = colour("grid");
    pen.fillRect(LEFT, Math.round(y(tick)), axis.width, 1);
    label(pen, number(logarithmic ? 10 ** tick : tick), LEFT - 8, y(tick));
  }
  pen.strokeStyle = colour("line");
  pen.lineWidth = 1.25;
  pen.lineJoin = pen.lineCap = "round";
  pen.beginPath();
  bounds.forEach((values, bucket) => {
    if (!values) return;
    const [bottom, top, first, last] = values.map((value) => y(warp(value)));
    const middle = axis.middle(bucket);
    const [left, right] = [0, 1].map((side) => (inPowersOfTwo ? axis.x(axis.edges[bucket + side]) : middle));
    if (bounds[bucket - 1]) pen.lineTo(left, first);
    else pen.moveTo(left, first);
    for (const level of [first, bottom + 0.01, top, last]) pen.lineTo(middle, level);
    pen.lineTo(right, last);
  });
  pen.stroke();
  return { pen, height };
}

export function drawAxis(canvas, axis) {
  const { pen } = begin(canvas);
  label(pen, "step", 8, 13, "left", "text");
  for (const step of ticks(axis.start, axis.stop - 0.5, axis.width / 90, 1)) {
    const x = axis.x(step + 0.5);
    label(pen, integer(step), x, 14, x > LEFT + axis.width - 12 ? "right" : "center");
    pen.fillRect(Math.round(x), 0, 1, 5);
  }
}
