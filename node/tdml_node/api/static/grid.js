// The verdicts: a row for each seat, a column for each attempt, and the story of the chosen cell.

import { attemptHref, attemptName, attemptPager, PAGE_SIZE } from "./attempts.js";
import { h, joined } from "./dom.js";
import { capital, clock, count, short, sum } from "./format.js";
import { pipelineMark } from "./layout.js";
import { empty, glyph, money, node, section, traced, VERDICTS } from "./parts.js";

const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const BY_GRAVITY = ["working", "committed", "unjudged", ...VERDICTS].toSpliced(-1, 0, "cleared");
const ON_APPEAL = { pending: "under appeal", upheld: "upheld on appeal" };

/** The verdict that stands, or else how far the seat has got. */
function stateOf(seat) {
  if (seat.equivocated || seat.on_appeal === "convicted") return "fraud";
  if (seat.on_appeal === "cleared") return "cleared";
  return seat.verdict ?? (!seat.pending ? "unjudged" : seat.committed ? "committed" : "working");
}

const disputed = (seat) => seat.challenge !== null || seat.appeals.length > 0;
const gravity = (cell) => BY_GRAVITY.indexOf(stateOf(cell.seat));
const gravest = (cells) => cells.reduce((a, b) => (gravity(b) >= gravity(a) ? b : a));

function reasonOf({ words }, { seat, attempt }) {
  if (seat.equivocated) return "signed two commitments for one attempt, which convicts it";
  if (seat.on_appeal === "cleared") return "the verdict against it was undone on appeal";
  if (seat.on_appeal === "convicted")
    return "on the client's appeal, a panel found its work forged";
  if (seat.verdict) return seat.reason + (seat.on_appeal ? ` (${ON_APPEAL[seat.on_appeal]})` : "");
  if (attempt.status === "cut-short") return "the job ended or changed hands before a verdict";
  if (seat.late) {
    const fate = seat.pending ? "has no verdict yet" : "was never judged";
    return `the ${words.round} went on without it, and its late work ${fate}`;
  }
  return seat.committed ? "awaiting a verdict" : "no commitment yet";
}

function rowsOf(attempts) {
  const rows = new Map();
  attempts.forEach((attempt, column) => {
    for (const seat of attempt.seats) {
      const key = `${seat.pipeline}/${seat.stage}/${seat.address}`;
      if (!rows.has(key)) rows.set(key, { key, seat, cells: [] });
      rows.get(key).cells[column] = { key: `${attempt.offset}/${seat.address}`, seat, attempt };
    }
  });
  const order = (a, b) => a.pipeline - b.pipeline || (a.stage ?? -1) - (b.stage ?? -1);
  return [...rows.values()].sort((a, b) => order(a.seat, b.seat));
}

/** The gravest of those that the address names, as far as any matches it. */
function chosen(cells, query) {
  const narrow = (among, wanted) => (among.some(wanted) ? among.filter(wanted) : among);
  const tests = [
    ({ attempt }) => attempt.round === Number(query.round),
    ({ attempt }) => attempt.attempt === Number(query.attempt ?? (query.round && 1)),
    ({ seat }) => seat.address.toLowerCase() === query.seat?.toLowerCase(),
  ];
  return gravest(tests.reduce(narrow, cells));
}

function story(job, cell) {
  const [{ seat, attempt }, { words }] = [cell, job];
  const { challenge } = seat;
  const unanswered = seat.pending ? `answer due ${clock(challenge?.deadline)}` : "never answered";
  const place = [`${words.pipeline} ${seat.pipeline}`, seat.label !== words.pipeline && seat.label];
  const restored = sum(seat.appeals.map((appeal) => appeal.wage_restored));
  const details = [
    [node(seat.address), ", ", joined(place, " "), `, ${attemptName(job, attempt)}`],
    attempt.undone && !attempt.rollback && "undone by a rollback",
    !seat.pending && ["wage ", money(seat.wage, attempt.closed)],
    restored > 0n && [money(restored), " restored"],
    seat.update &&
      words.update && [
        `${words.update} `,
        h("span.hex", { title: seat.update }, short(seat.update)),
      ],
    challenge && [
      traced(
        challenge.source,
        job.service ? "challenged" : `challenged on ${count(challenge.segments, "segment")}`,
      ),
      `: ${challenge.answer ? "answered" : unanswered}`,
    ],
    ...seat.appeals.map((appeal) =>
      traced(appeal.resolved ?? appeal.filed, `appeal ${appeal.id}: ${appeal.ruling ?? "open"}`),
    ),
  ];
  const ruled = ["cleared", "convicted"].includes(seat.on_appeal) && seat.appeals.at(-1).resolved;
  const verdict = traced(
    ruled || (attempt.closed ?? attempt.opened),
    h("strong", capital(stateOf(seat))),
  );
  return [
    glyph(stateOf(seat)),
    h("div", h("p", verdict, `: ${reasonOf(job, cell)}.`), h("p.faint", joined(details, " · "))),
  ];
}

function columnHead(job, attempt) {
  const label = [attempt.round, attempt.attempt > 1 && h("sub", attempt.attempt)];
  const fates = { advanced: "done", failed: "failed", "cut-short": "cut short" };
  const fate = attempt.rollback ? "rolled back" : attempt.undone ? "undone" : fates[attempt.status];
  const title = `${capital(attemptName(job, attempt))}: ${fate ?? "open"}`;
  const link = traced(attempt.closed ?? attempt.opened, h("span", { title }, label));
  const head = { key: attempt.offset, scope: "col" };
  return h(`th.${attempt.undone ? "failed" : attempt.status}`, head, link);
}

function remark(job, cells) {
  const worst = gravest(cells);
  if (gravity(worst) < BY_GRAVITY.indexOf("unverified")) return h("td.remark");
  const text = `${capital(job.words.round)} ${worst.attempt.round}: ${reasonOf(job, worst)}`;
  return h(`td.remark.${stateOf(worst.seat)}`, { title: text }, text);
}

function legend(seats) {
  const states = BY_GRAVITY.filter((each) => seats.some((seat) => stateOf(seat) === each));
  return h(
    "ul.legend",
    states.map((state) => h("li", { key: state }, glyph(state), state)),
    seats.some(disputed) && h("li", "* disputed"),
  );
}

function grid(job, { attempts, page }, query) {
  const rows = rowsOf(attempts);
  const current = chosen(
    rows.flatMap((row) => row.cells.filter(Boolean)),
    query,
  );
  const next = job.rounds_done + 1 + (attempts.at(-1).closed ? 0 : 1);
  const room = page || job.ended || job.stopping ? 0 : PAGE_SIZE - attempts.length;
  const length = Math.min(room, job.rounds + 1 - next);
  const coming = Array.from({ length }, (_, index) => next + index);

  function choose({ key, seat, attempt: { round, attempt } }) {
    document.querySelector(`[data-key="${key}"]`).focus();
    location.replace(attemptHref(job, query, { page, round, attempt, seat: seat.address }));
  }

  function move(event, row, column) {
    const [down, right] = ARROWS[event.key] ?? [];
    if (down === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    for (let [r, c] = [row + down, column + right]; rows[r] && attempts[c]; r += down, c += right) {
      if (rows[r].cells[c]) return choose(rows[r].cells[c]);
    }
  }

  function box(cell, row, column) {
    const key = attempts[column].offset;
    if (!cell) return h("td", { key });
    const { seat } = cell;
    const place = `${short(seat.address)}, ${attemptName(job, cell.attempt)}`;
    const label = `${place}: ${stateOf(seat)}, ${reasonOf(job, cell)}`;
    const button = h(
      `button${disputed(seat) ? ".disputed" : ""}`,
      { "data-key": cell.key, "aria-label": label, "aria-pressed": cell === current, title: label },
      { tabindex: cell === current ? 0 : -1 },
      { click: () => choose(cell), keydown: (event) => move(event, row, column) },
      glyph(stateOf(seat)),
    );
    return h("td", { key }, button);
  }

  function line({ key, seat, cells }, row) {
    const first = rows[row - 1]?.seat.pipeline !== seat.pipeline;
    const place = [
      first ? pipelineMark(job, seat.pipeline) : h("span.pipeline"),
      h("span.place", seat.role === "server" ? "server" : seat.label),
    ];
    return h(
      `tr${first ? ".first" : ""}`,
      { key },
      h("th", { scope: "row" }, place, node(seat.address)),
      attempts.map((_, column) => box(cells[column], row, column)),
      coming.map(() => h("td")),
      remark(job, cells.filter(Boolean)),
    );
  }

  const head = h(
    "tr",
    h("th", { scope: "col" }, capital(job.words.round)),
    attempts.map((attempt) => columnHead(job, attempt)),
    coming.map((round) => h("th.coming", { scope: "col" }, round)),
    h("td.remark"),
  );
  return [
    h("div.scroll", h("table.grid", h("thead", head), h("tbody", rows.map(line)))),
    h("div.inspector", { "aria-live": "polite", tabindex: -1 }, story(job, current)),
  ];
}

/** `shown` is what `loadAttempts` gave. */
export function verdicts(job, shown, query) {
  const seats = shown.attempts.flatMap((attempt) => attempt.seats);
  const none = `No ${job.words.round} ${job.ended ? "was opened" : "has opened yet"}.`;
  return section(
    "Verdicts",
    legend(seats),
    seats.length ? grid(job, shown, query) : empty(none),
    attemptPager(job, shown, query),
  );
}
