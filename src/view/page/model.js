// The profile, and what a selection of its samples adds up to. `data.rs` writes the data.

/**
 * @typedef {[file: number, line: number, inlinee: string]} Step
 * @typedef {object} Listing
 * @property {string[]} address
 * @property {string[]} text
 * @property {(number | null)[]} jump
 * @property {number[]} chain
 * @property {Step[][]} chains
 * @property {[first: number, last: number][]} loops
 * @property {[frame: number, raw: number, attributed: number, below: number][]} slots
 */
/**
 * @typedef {object} Data
 * @property {string} heading
 * @property {string[]} warnings
 * @property {boolean} hasStacks
 * @property {boolean} hasTimes
 * @property {string[]} threads
 * @property {[name: string, module: string, isInlined: boolean][]} labels
 * @property {number[]} nodeParent
 * @property {number[]} nodeLabel
 * @property {number[]} stackParent
 * @property {number[]} stackFrame
 * @property {[thread: number, node: number, leaf: number, callers: number][]} spots
 * @property {number[]} tickDelay
 * @property {number[]} tickSpot
 * @property {number[]} tickWeight
 * @property {Record<number, Listing | undefined>} listings
 * @property {[path: string, lines: Record<number, string | undefined>][]} files
 */

/** @returns {Promise<Data>} */
async function unpack() {
  const text = atob(document.getElementById("data")?.textContent ?? "");
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

export const data = await unpack();
const FIRST_STACK = 3;
const nodeCount = data.nodeParent.length;

/** Each sample's time, in seconds. */
export const tickTime = new Float64Array(data.tickDelay.length);
for (let index = 0, time = 0; index < tickTime.length; index++) tickTime[index] = (time += data.tickDelay[index]) / 1e6;
export const duration = (tickTime.at(-1) ?? 0) + 0.001;

/** For each node: its depth, the label of its physical function, and the first node that is not below it. */
export const nodeDepth = new Int32Array(nodeCount);
export const nodeHost = new Int32Array(nodeCount);
export const nodeEnd = Int32Array.from(nodeDepth, (_, node) => node + 1);
for (let node = 1; node < nodeCount; node++) {
  const [parent, label] = [data.nodeParent[node], data.nodeLabel[node]];
  nodeDepth[node] = nodeDepth[parent] + 1;
  nodeHost[node] = data.labels[label][2] ? nodeHost[parent] : label;
}
for (let node = nodeCount - 1; node > 0; node--) {
  nodeEnd[data.nodeParent[node]] = Math.max(nodeEnd[data.nodeParent[node]], nodeEnd[node]);
}

/**
 * The index of the first sample at or after a time.
 * @param {number} time
 * @returns {number}
 */
export function tickAt(time) {
  let [low, high] = [0, tickTime.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (tickTime[middle] < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The samples in a range of time and some threads, added up. */
export class Tally {
  /**
   * @param {number} from
   * @param {number} to
   * @param {number[]} threads Empty for all.
   */
  constructor(from, to, threads) {
    this.spot = new Float64Array(data.spots.length);
    this.node = new Float64Array(nodeCount);
    /** By label. */
    this.self = new Float64Array(data.labels.length);
    for (let tick = tickAt(from), end = tickAt(to); tick < end; tick++) {
      this.spot[data.tickSpot[tick]] += data.tickWeight[tick];
    }
    data.spots.forEach(([thread, node], spot) => {
      if (threads.length > 0 && !threads.includes(thread)) this.spot[spot] = 0;
      this.node[node] += this.spot[spot];
      this.self[nodeHost[node]] += this.spot[spot];
    });
    for (let node = nodeCount - 1; node > 0; node--) this.node[data.nodeParent[node]] += this.node[node];
    this.samples = this.node[0];
    this.total = this.sum((node) => data.nodeLabel[node]);
  }

  /**
   * Adds up nodes under the label that `key` gives them, or none for 0. Recursion counts once.
   * @param {(node: number) => number} key
   * @returns {Float64Array}
   */
  sum(key) {
    const [sums, busyUntil] = [new Float64Array(data.labels.length), new Int32Array(data.labels.length)];
    for (let node = 1; node < nodeCount; node = this.node[node] > 0 ? node + 1 : nodeEnd[node]) {
      const label = key(node);
      if (label > 0 && node >= busyUntil[label]) {
        sums[label] += this.node[node];
        busyUntil[label] = nodeEnd[node];
      }
    }
    return sums;
  }

  /**
   * The samples of each instruction.
   * @param {Listing} listing
   * @returns {{raw: Float64Array, attributed: Float64Array, below: Float64Array}}
   */
  costs(listing) {
    const [raw, attributed, below] = [0, 0, 0].map(() => new Float64Array(listing.text.length));
    const slots = new Map(listing.slots.map((slot) => [slot[0], slot]));
    const stacks = new Float64Array(data.stackParent.length);
    data.spots.forEach(([, , leaf, callers], spot) => {
      stacks[callers] += this.spot[spot];
      const slot = slots.get(leaf);
      if (slot) {
        raw[slot[1]] += this.spot[spot];
        attributed[slot[2]] += this.spot[spot];
      }
    });
    for (let stack = stacks.length - 1; stack >= FIRST_STACK; stack--) {
      stacks[data.stackParent[stack]] += stacks[stack];
      const frame = data.stackFrame[stack];
      const slot = stacks[stack] > 0 && slots.get(frame);
      if (!slot) continue;
      let outer = data.stackParent[stack];
      while (outer >= FIRST_STACK && data.stackFrame[outer] !== frame) outer = data.stackParent[outer];
      if (outer < FIRST_STACK) below[slot[3]] += stacks[stack];
    }
    return { raw, attributed, below };
  }
}
