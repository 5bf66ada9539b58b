// One job in full. The API gives the words of its mode, its state and its penalties.

import { get } from "./api.js";
import { loadAttempts } from "./attempts.js";
import { lossChart } from "./chart.js";
import { h, joined } from "./dom.js";
import { capital, clock, count, decimal, duration, sum } from "./format.js";
import { verdicts } from "./grid.js";
import { layout } from "./layout.js";
import { callouts, notices } from "./notices.js";
import {
  account,
  empty,
  figures,
  href,
  jobLink,
  money,
  node,
  section,
  theirs,
  traced,
  when,
} from "./parts.js";
import { penalties } from "./penalties.js";
import { rewardTable } from "./rewards.js";
import { entryTable } from "./sentences.js";
import { prices, terms } from "./terms.js";

export async function load(id, query) {
  const { contract } = query;
  const job = await get(`v1/jobs/${id}`, { contract });
  const [shown, losses, rewards, entries] = await Promise.all([
    loadAttempts(job, query),
    job.words.trains ? get(`v1/jobs/${id}/losses`, { contract }) : { items: [] },
    get("v1/rewards", { job: id, limit: 500, contract }),
    get("v1/ledger", { job: id, limit: 6 }),
  ]);
  // Another deployment can have a job of the same number.
  entries.items = entries.items.filter((entry) => entry.contract === job.contract);
  return { job, shown, losses, rewards, entries };
}

export function nameOf(job) {
  return job.name?.trim() ? theirs(job.name) : `Job ${job.id}`;
}

export function draw({ job, shown, losses, rewards, entries }, query) {
  const all = h("a", { href: href("/ledger", { job: job.id }) }, "All entries");
  return h(
    "article",
    { "data-mode": job.mode },
    heading(job),
    callouts(job),
    penalties(job, query),
    headline(job, losses.items),
    job.words.trains ? h("div.pair", curve(job, losses.items), layout(job)) : layout(job),
    verdicts(job, shown, query),
    notices(job),
    prices(job),
    section(
      "Rewards",
      job.settled ? "settled" : "released at settlement",
      rewards.items.length || !job.ended
        ? rewardTable(rewards.items, "job")
        : empty("Nobody earned anything in this job."),
    ),
    section("Ledger", all, entryTable(entries.items, "job")),
    terms(job),
  );
}

function heading(job) {
  const ordinary =
    job.end_reason === "completed" || (job.service && job.end_reason === "cancelled");
  const mood = !job.end_reason ? ".running" : ordinary ? "" : ".stopped";
  const about = [
    `Job ${job.id}`,
    h("span.mode", job.mode_title),
    job.extends && ["extends job ", jobLink(job.extends, null)],
    ["posted ", when(job.posted), " by ", account(job.client)],
    job.ended && !job.settled && ["ended ", when(job.ended)],
    ["validator ", node(job.validator), job.taken_over && " (the standby, which took over)"],
  ];
  return h(
    "header.title",
    h("div", h("h1", nameOf(job)), traced(job.updated, h(`span.badge${mood}`, job.state))),
    h("p.lede", joined(about, " · ")),
  );
}

function curve(job, losses) {
  const none = job.ended ? "No round reported a loss." : "The curve starts when a round closes.";
  const reach = job.ended ? losses.at(-1)?.round : job.rounds;
  const plot = losses.length ? h("div.plot", lossChart(losses, reach)) : empty(none);
  return section("Validation loss", "by round", plot);
}

function headline(job, losses) {
  const privacy = job.mode === "federated" && job.notice.epsilon !== null;
  const shown = [
    progress(job),
    job.words.trains ? loss(job, losses) : job.service ? windowLength(job) : workers(job),
    privacy && [
      "Privacy budget",
      `ε ${+job.notice.epsilon.toPrecision(4)}`,
      `at δ ${job.notice.delta}`,
    ],
    cost(job),
    slashed(job),
  ];
  return figures(shown.filter(Boolean));
}

function progress(job) {
  const total = ` of ${job.service ? "at most " : ""}${job.rounds.toLocaleString("en")}`;
  const done = traced(job.updated, job.rounds_done, h("span.unit", total));
  return [`${capital(job.words.round)}s`, done, timing(job)];
}

function timing(job) {
  if (job.settled) return ["settled ", when(job.settled)];
  if (job.ended) return `settles after ${clock(job.deadline)}`;
  return `next deadline ${clock(job.deadline)}`;
}

function loss(job, losses) {
  const [first, last] = [losses[0], losses.at(-1)];
  const now = job.loss === null ? h("span.faint", "–") : traced(last?.source, decimal(job.loss));
  return ["Loss", now, first !== last && ["from ", traced(first.source, decimal(first.loss))]];
}

function windowLength({ service }) {
  const rows = `up to ${count(service.rows_per_window, "row")} a replica`;
  return ["Window", duration(service.window_seconds), rows];
}

function workers(job) {
  const hired = job.pipelines.flatMap((each) => each.stages).filter((each) => each.trainer);
  return ["Trainers", hired.length, job.ended ? "seated at the end" : "seated now"];
}

function cost(job) {
  const budget = ["of ", money(job.budget, job.posted)];
  const refund = job.settled && [", ", money(job.refund, job.settled), " refunded"];
  const label = job.settled ? "Cost" : job.ended ? "Cost, unsettled" : "Cost so far";
  return [label, money(job.cost, job.settled ?? job.updated), [budget, refund]];
}

function slashed(job) {
  const standing = job.penalties.filter((each) => each.stands);
  const convictions = standing.filter((each) => each.kind === "conviction");
  const disputed = convictions.filter((each) => each.standing === "pending").length;
  const lost = money(sum(standing.map((each) => each.amount)));
  const lines = h("a.traced", { href: href("/rewards", { job: job.id }) }, lost);
  const note = [
    convictions.length ? count(convictions.length, "conviction") : "no conviction",
    !convictions.length && job.penalties.some((each) => !each.stands) && " stands",
    disputed > 0 && `, ${disputed} under appeal`,
  ];
  const due = !job.settled && convictions.length > 0;
  const label = !due ? "Slashed" : disputed ? "At stake" : "To be slashed";
  return [label, h(`span${standing.length ? ".fraud" : ""}`, lines), note];
}
