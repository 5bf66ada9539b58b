// The loss curve. Everything is placed in percentages, so it fits any width without measuring.

import { svg } from "./dom.js";
import { decimal } from "./format.js";
import { href } from "./parts.js";

const MAX_DOTS = 60;
const LARGEST = 1e300;

function roundStep(span, ticks) {
  const power = 10 ** Math.floor(Math.log10(span / ticks));
  return power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= ticks * 1.001);
}

function levels(values) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  const least = Math.max(Math.abs(high) * 1e-3, 1e-9);
  if (high - low < least) [low, high] = [low - 50 * least, high + 50 * least];
  const step = roundStep(high - low, 4);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

function label(level) {
  const size = Math.abs(level);
  return size >= 1e5 || (size && size < 1e-3) ? level.toExponential(1) : `${+level.toPrecision(5)}`;
}

export function lossChart(points, rounds) {
  // A validator can post any float, and the span between two of the largest is not finite.
  const bounded = (loss) => Math.max(-LARGEST, Math.min(LARGEST, loss));
  const ticks = levels(points.map((point) => bounded(point.loss)));
  const last = points.at(-1);
  // The rounds to come get room, but never so much that the curve is lost in a corner.
  const reach = Math.min(rounds, Math.max(10, 2 * last.round));
  const x = (round) => (reach === 1 ? 50 : (100 * (round - 1)) / (reach - 1));
  const y = (loss) => (100 * (ticks.at(-1) - bounded(loss))) / (ticks.at(-1) - ticks[0]);
  const step = Math.max(1, roundStep(reach, 10));
  const marks = Array.from({ length: Math.floor(reach / step) }, (_, i) => (i + 1) * step);

  const rule = (level) => [
    svg("line.rule", { x1: 0, x2: "100%", y1: `${y(level)}%`, y2: `${y(level)}%` }),
    svg("text.level", { x: -10, y: `${y(level)}%`, dy: 4 }, label(level)),
  ];
  const dot = ({ round, loss, source }) =>
    svg(
      "a",
      { href: href("/ledger", { transaction: source.transaction }), tabindex: -1 },
      svg("title", `Round ${round}: ${decimal(loss)}`),
      svg("circle", { cx: `${x(round)}%`, cy: `${y(loss)}%`, r: 3.5 }),
    );
  const line = points.map((point) => `${x(point.round)},${y(point.loss)}`).join(" ");
  const summary = `Loss from ${decimal(points[0].loss)} to ${decimal(last.loss)} by round ${last.round}`;
  return svg(
    `svg.chart${points.length > MAX_DOTS ? ".dense" : ""}`,
    { role: "group", "aria-label": summary },
    ticks.map(rule),
    marks.map((round) => svg("text.mark", { x: `${x(round)}%`, y: "100%", dy: 20 }, round)),
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      svg("polyline", { points: line }),
    ),
    points.map(dot),
  );
}
