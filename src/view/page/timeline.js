// A lane for each thread: how busy it was, and how much of that was the selected function.

import { Tally, data, duration, nodeHost, tickTime } from "./model.js";
import { selected, state, update } from "./state.js";
import { byId, make, prepare } from "./widgets.js";

const [AXIS, LANE, MAX_LANES] = [18, 26, 200];
const lanesCanvas = /** @type {HTMLCanvasElement} */ (byId("lanes"));

const threadSamples = new Float64Array(data.threads.length);
data.tickSpot.forEach((spot, tick) => (threadSamples[data.spotThread[spot]] += data.tickWeight[tick]));
const busyThreads = [...threadSamples.keys()].filter((thread) => threadSamples[thread] > 0);
const lanes = busyThreads.sort((a, b) => threadSamples[b] - threadSamples[a]).slice(0, MAX_LANES);
const laneOfThread = data.threads.map((_, thread) => lanes.indexOf(thread));
const tickLane = Int16Array.from(data.tickSpot.map((spot) => laneOfThread[data.spotThread[spot]]));
const tickHost = Int32Array.from(data.tickSpot.map((spot) => nodeHost[data.spotNode[spot]]));

const threadButtons = lanes.map((thread) => {
  const button = make("button", "", data.threads[thread]);
  button.title = `${data.threads[thread]}: count only the selected threads`;
  button.onclick = () => {
    const others = state.threads.filter((other) => other !== thread);
    update({ threads: others.length < state.threads.length ? others : [...others, thread] });
  };
  return byId("threads").appendChild(button);
});
if (busyThreads.length > MAX_LANES) byId("threads").append(`and ${busyThreads.length - MAX_LANES} quieter threads`);

/** The samples by lane and column, which change only with the width and the function. */
let binned = { key: "", all: new Float64Array(), own: new Float64Array(), most: 1 };

/**
 * @param {number} columns
 * @returns {void}
 */
function bin(columns) {
  const label = selected();
  if (binned.key === `${columns} ${label}`) return;
  const [all, own] = [0, 0].map(() => new Float64Array(lanes.length * columns));
  const [weights, scale] = [data.tickWeight, columns / duration];
  for (let tick = 0; tick < tickTime.length; tick++) {
    if (tickLane[tick] < 0) continue;
    const at = tickLane[tick] * columns + Math.floor(tickTime[tick] * scale);
    all[at] += weights[tick];
    if (tickHost[tick] === label) own[at] += weights[tick];
  }
  binned = { key: `${columns} ${label}`, all, own, most: all.reduce((a, b) => Math.max(a, b), 1) };
}

/** @returns {void} */
export function drawTimeline() {
  threadButtons.forEach((button, lane) => (button.ariaPressed = `${state.threads.includes(lanes[lane])}`));
  const height = AXIS + lanes.length * LANE;
  const { pen, width, colour } = prepare(lanesCanvas, height);
  pen.fillStyle = colour("dim");
  if (!data.hasTimes) return pen.fillText("This recording has no times, so there is no timeline.", 8, height / 2);

  const magnitude = 10 ** Math.floor(Math.log10(duration / 6));
  const step = magnitude * ([1, 2, 5].find((factor) => duration / (factor * magnitude) < 14) ?? 10);
  for (let time = 0; time < duration; time += step) {
    pen.fillRect(Math.round((time / duration) * width), 4, 1, AXIS - 4);
    pen.fillText(`${+time.toFixed(6)} s`, (time / duration) * width + 4, AXIS / 2 + 1);
  }
  const columns = Math.max(Math.floor(Math.min(width / 3, threadSamples[lanes[0]] / 10 || 0)), 40);
  bin(columns);
  for (const [counts, fill] of /** @type {const} */ ([
    [binned.all, colour("busy")],
    [binned.own, "#f60"],
  ])) {
    pen.fillStyle = fill;
    counts.forEach((count, at) => {
      if (count === 0) return;
      const [left, right] = [0, 1].map((side) => Math.round((((at % columns) + side) * width) / columns));
      const tall = Math.max((count / binned.most) * (LANE - 3), 1);
      pen.fillRect(left, AXIS + (Math.floor(at / columns) + 1) * LANE - 1 - tall, right - left, tall);
    });
  }
  if (state.to > 0) {
    const [left, right] = [state.from, state.to].map((time) => (time / duration) * width);
    [pen.fillStyle, pen.strokeStyle] = [colour("picked"), colour("accent")];
    pen.fillRect(left, 0, right - left, height);
    pen.strokeRect(left, -1, right - left, height + 2);
  }
}

/**
 * @param {number} from
 * @param {number} to
 * @returns {void}
 */
function selectRange(from, to) {
  const [first, last] = [from, to].map((time) => +Math.min(Math.max(time, 0), duration).toFixed(6));
  if (first !== last) update({ from: Math.min(first, last), to: Math.max(first, last) });
}

// A drag selects a range; a click, the function that ran there.
lanesCanvas.onpointerdown = (down) => {
  if (!data.hasTimes) return;
  const time = (/** @type {number} */ x) => (x / lanesCanvas.clientWidth) * duration;
  let hasMoved = false;
  lanesCanvas.setPointerCapture(down.pointerId);
  const [startX, startY] = [down.offsetX, down.offsetY];
  lanesCanvas.onpointermove = (move) => {
    hasMoved ||= Math.abs(move.offsetX - startX) > 3;
    if (hasMoved) selectRange(time(startX), time(move.offsetX));
  };
  lanesCanvas.onlostpointercapture = () => {
    lanesCanvas.onpointermove = null;
    const thread = lanes[Math.floor((startY - AXIS) / LANE)];
    if (hasMoved || thread === undefined) return;
    const { self, samples } = new Tally(time(startX - 3), time(startX + 3), [thread]);
    if (samples > 0) update({ label: self.indexOf(self.reduce((a, b) => Math.max(a, b))) });
  };
};

lanesCanvas.onkeydown = (event) => {
  const [from, to] = [state.from, state.to || duration];
  const quarter = (to - from) / 4;
  if (event.key === "+" || event.key === "=") selectRange(from + quarter, to - quarter);
  else if (event.key === "-") selectRange(from - 2 * quarter, to + 2 * quarter);
  else if (event.key === "ArrowLeft") selectRange(Math.max(from - quarter, 0), to - Math.min(quarter, from));
  else if (event.key === "ArrowRight") selectRange(from + Math.min(quarter, duration - to), to + quarter);
  else if (event.key === "Escape") update({ from: 0, to: 0 });
};
