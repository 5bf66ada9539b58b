// The verdicts: a row for each seat, a column for each attempt, and the story of the chosen cell.

import { h, joined, redraw } from "./dom.js";
import { capital, clock, count, short } from "./format.js";
import { glyph, money, node, traced, VERDICTS } from "./parts.js";

const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

export const ATTEMPTS_SHOWN = 20;

let chosen = null;

const stateOf = (seat) =>
  seat.verdict ?? (seat.equivocated ? "fraud" : seat.committed ? "committed" : "working");
const disputed = (seat) => seat.challenge !== null || seat.appeals.length > 0;
const gravity = (cell) => VERDICTS.indexOf(stateOf(cell.seat));
const gravest = (cells) => cells.reduce((a, b) => (gravity(b) >= gravity(a) ? b : a));
const placeOf = (seat) => (seat.stage === null ? "server" : `stage ${seat.stage}`);
const nameOf = ({ round, attempt }) => `round ${round}${attempt > 1 ? `, attempt ${attempt}` : ""}`;

function reasonOf({ seat, attempt }) {
  if (seat.verdict) return seat.reason;
  if (seat.equivocated) return "signed two commitments for one attempt, which convicts it";
  if (attempt.status === "cut-short") return "the job ended or changed hands before a verdict";
  if (seat.late) {
    const fate = seat.pending ? "has no verdict yet" : "was never judged";
    return `the round went on without it, and its late work ${fate}`;
  }
  return seat.committed ? "awaiting a verdict" : "no commitment yet";
}

function rowsOf(job, attempts) {
  const rows = new Map();
  attempts.forEach((attempt, column) => {
    for (const seat of attempt.seats) {
      const key = `${seat.pipeline}/${seat.stage}/${seat.address}`;
      if (!rows.has(key)) rows.set(key, { seat, cells: [] });
      const cellKey = `${job.id}/${attempt.round}/${attempt.attempt}/${seat.address}`;
      rows.get(key).cells[column] = { key: cellKey, seat, attempt };
    }
  });
  const order = (a, b) => a.pipeline - b.pipeline || (a.stage ?? -1) - (b.stage ?? -1);
  return [...rows.values()].sort((a, b) => order(a.seat, b.seat));
}

function story(cell) {
  const { seat, attempt } = cell;
  const { challenge } = seat;
  const answered = challenge?.answer ? "answered" : `no answer (due ${clock(challenge?.deadline)})`;
  const details = [
    [node(seat.address), `, pipeline ${seat.pipeline} ${placeOf(seat)}, ${nameOf(attempt)}`],
    attempt.closed && ["wage ", money(seat.wage, attempt.closed)],
    seat.update && ["update ", h("span.hex", { title: seat.update }, short(seat.update))],
    challenge && [
      traced(challenge.source, `challenged on ${count(challenge.segments, "segment")}`),
      `: ${answered}`,
    ],
    ...seat.appeals.map((appeal) =>
      traced(appeal.resolved ?? appeal.filed, `appeal ${appeal.id}: ${appeal.ruling ?? "open"}`),
    ),
  ];
  const verdict = traced(attempt.closed ?? attempt.opened, h("strong", capital(stateOf(seat))));
  return [
    glyph(stateOf(seat)),
    h("div", h("p", verdict, `: ${reasonOf(cell)}.`), h("p.faint", joined(details, " · "))),
  ];
}

function columnHead(attempt) {
  const label = [attempt.round, attempt.attempt > 1 && h("sub", attempt.attempt)];
  const title = `${capital(nameOf(attempt))}: ${attempt.status}${attempt.undone ? ", and undone" : ""}`;
  const link = traced(attempt.closed ?? attempt.opened, h("span", { title }, label));
  return h(`th.${attempt.undone ? "failed" : attempt.status}`, { scope: "col" }, link);
}

function remark(cells) {
  const worst = gravest(cells);
  if (gravity(worst) < VERDICTS.indexOf("unverified")) return h("td.remark");
  const ruling = worst.seat.appeals.at(-1)?.ruling;
  const text = `Round ${worst.attempt.round}: ${reasonOf(worst)}${ruling ? ` (${ruling} on appeal)` : ""}`;
  return h(`td.remark.${stateOf(worst.seat)}`, { title: text }, text);
}

/** The usual verdicts, and any other mark that `attempts` need. */
export function legend(attempts = []) {
  const seats = attempts.flatMap((attempt) => attempt.seats);
  const states = new Set([...VERDICTS.filter((each) => each !== "late"), ...seats.map(stateOf)]);
  return h(
    "ul.legend",
    [...states].map((state) => h("li", glyph(state), state)),
    seats.some(disputed) && h("li", "* disputed"),
  );
}

/** `attempts` are oldest first. With `latest`, the rounds still to come get empty columns. */
export function verdictGrid(job, attempts, latest) {
  const rows = rowsOf(job, attempts);
  const cells = rows.flatMap((row) => row.cells.filter(Boolean));
  const lastRound = attempts.at(-1).round;
  const room = latest && !job.ended ? ATTEMPTS_SHOWN - attempts.length : 0;
  const length = Math.min(room, job.rounds - lastRound);
  const coming = Array.from({ length }, (_, index) => lastRound + index + 1);
  const current = cells.find((cell) => cell.key === chosen) ?? gravest(cells);

  function choose(cell) {
    chosen = cell.key;
    redraw();
    document.querySelector(`[data-key="${cell.key}"]`).focus();
  }

  function move(event, row, column) {
    const [down, right] = ARROWS[event.key] ?? [];
    if (down === undefined) return;
    event.preventDefault();
    for (let [r, c] = [row + down, column + right]; rows[r] && attempts[c]; r += down, c += right) {
      if (rows[r].cells[c]) return choose(rows[r].cells[c]);
    }
  }

  function box(cell, row, column) {
    if (!cell) return h("td");
    const { seat } = cell;
    const label = `${short(seat.address)}, ${nameOf(cell.attempt)}: ${stateOf(seat)}, ${reasonOf(cell)}`;
    const button = h(
      `button${disputed(seat) ? ".disputed" : ""}`,
      { "data-key": cell.key, "aria-label": label, "aria-pressed": cell === current, title: label },
      { tabindex: cell === current ? 0 : -1 },
      { click: () => choose(cell), keydown: (event) => move(event, row, column) },
      glyph(stateOf(seat)),
    );
    return h("td", { key: cell.key }, button);
  }

  function line({ seat, cells }, row) {
    const first = rows[row - 1]?.seat.pipeline !== seat.pipeline;
    const place = [
      h("span.pipeline", first ? `P${seat.pipeline}` : ""),
      h("span.place", placeOf(seat)),
    ];
    return h(
      `tr${first ? ".first" : ""}`,
      h("th", { scope: "row" }, place, node(seat.address)),
      attempts.map((_, column) => box(cells[column], row, column)),
      coming.map(() => h("td")),
      remark(cells.filter(Boolean)),
    );
  }

  const head = h(
    "tr",
    h("th", { scope: "col" }, job.service ? "Window" : "Round"),
    attempts.map(columnHead),
    coming.map((round) => h("th.coming", { scope: "col" }, round)),
    h("td.remark"),
  );
  const table = h("table.grid", h("thead", head), h("tbody", rows.map(line)));
  const inspector = h("div.inspector", { "aria-live": "polite" }, story(current));
  return [h("div.scroll", { "data-key": `grid ${job.id}` }, table), inspector];
}
