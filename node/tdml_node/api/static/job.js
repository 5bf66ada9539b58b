// One job in full.

import { get } from "./api.js";
import { lossChart } from "./chart.js";
import { h, joined } from "./dom.js";
import { bytes, clock, count, decimal, duration, short, sum } from "./format.js";
import { ATTEMPTS_SHOWN, legend, verdictGrid } from "./grid.js";
import { entryTable } from "./ledger.js";
import { notices, waiting } from "./notices.js";
import {
  account,
  empty,
  facts,
  figures,
  href,
  money,
  node,
  pager,
  section,
  theirs,
  traced,
  when,
} from "./parts.js";
import { rewardTable } from "./rewards.js";

export async function load(id, query) {
  const { contract } = query;
  const job = await get(`v1/jobs/${id}`, { contract });
  const latest = { order: "desc", limit: ATTEMPTS_SHOWN, cursor: query.rounds };
  const [rounds, losses, rewards, entries] = await Promise.all([
    get(`v1/jobs/${id}/rounds`, { ...latest, contract }),
    get(`v1/jobs/${id}/losses`, { contract }),
    get("v1/rewards", { job: id, limit: 500, contract }),
    get("v1/ledger", { job: id, limit: 6 }),
  ]);
  return { job, rounds, losses, rewards, entries };
}

export function nameOf(job) {
  return job.name?.trim() ? theirs(job.name) : `Job ${job.id}`;
}

export function stateOf(job) {
  if (job.service && job.status === "judging") return "serving";
  if (job.stopping && job.status === "hiring") return "finishing";
  return job.end_reason?.replaceAll("-", " ") ?? job.status;
}

export function draw({ job, rounds, losses, rewards, entries }, query) {
  const attempts = rounds.items.toReversed();
  const all = h("a", { href: href("/ledger", { job: job.id }) }, "All entries");
  const curve = losses.items.length
    ? h("div.plot", lossChart(losses.items, job.rounds))
    : empty(job.ended ? "No round reported a loss." : "The curve starts when a round closes.");
  return h(
    "article",
    heading(job),
    waiting(job),
    headline(job, losses.items, rewards.items),
    job.service
      ? section("Replicas", `at most ${job.terms.pipelines}`, layout(job))
      : h(
          "div.pair",
          section("Validation loss", "by round", curve),
          section("Pipelines", job.notice && `top ${job.notice.top_k} aggregated`, layout(job)),
        ),
    section(
      "Verdicts",
      legend(attempts),
      attempts.length ? verdictGrid(job, attempts, !query.rounds) : empty("No round has opened."),
      pager(rounds, `/jobs/${job.id}`, query, ["Latest rounds", "Earlier rounds"], "rounds"),
    ),
    notices(job),
    section(
      "Rewards",
      job.settled ? "settled" : "released at settlement",
      rewardTable(rewards.items, "job"),
    ),
    section("Ledger", all, entryTable(entries.items, "job")),
    section("Terms", traced(job.posted, "as posted"), terms(job)),
  );
}

function heading(job) {
  const mood = !job.end_reason ? ".running" : job.end_reason === "completed" ? "" : ".stopped";
  const about = [
    `Job ${job.id}`,
    ["posted ", when(job.posted), " by ", account(job.client)],
    ["validator ", node(job.validator)],
  ];
  return h(
    "header.title",
    h("div", h("h1", nameOf(job)), traced(job.updated, h(`span.badge${mood}`, stateOf(job)))),
    h("p.lede", joined(about, " · ")),
  );
}

function headline(job, losses, rewards) {
  const [first, last] = [losses[0], losses.at(-1)];
  const lost = sum(rewards.map((line) => (job.settled ? line.slashed : line.bond_at_risk)));
  const due = job.ended ? "settles after" : "deadline";
  const timing = job.settled ? ["settled ", when(job.settled)] : `${due} ${clock(job.deadline)}`;
  const loss = job.loss === null ? h("span.faint", "–") : traced(last?.source, decimal(job.loss));
  const lines = h("a.traced", { href: href("/rewards", { job: job.id }) }, money(lost));
  const done = traced(job.updated, job.rounds_done, h("span.unit", ` of ${job.rounds}`));
  const { service } = job;
  return figures([
    [service ? "Windows" : "Rounds", done, timing],
    service
      ? ["Window", duration(service.window_seconds), `${count(service.rows_per_window, "row")} each`]
      : ["Loss", loss, first !== last && ["from ", traced(first.source, decimal(first.loss))]],
    [
      "Budget",
      money(job.budget, job.posted),
      job.settled
        ? [money(job.refund, job.settled), " refunded"]
        : [money(job.reserve, job.updated), " in reserve"],
    ],
    [
      job.settled ? "Slashed" : "To be slashed",
      h(
        `span${job.convicted.length ? ".fraud" : ""}`,
        job.settled ? money(lost, job.settled) : lines,
      ),
      job.convicted.length ? count(job.convicted.length, "conviction") : "no convictions",
    ],
  ]);
}

function layout(job) {
  const seat = (address, label, title) =>
    h(
      `li${address ? "" : ".vacant"}`,
      { title },
      h("span.faint", label),
      address ? node(address) : h("span", "vacant"),
    );
  const stage = ({ stage, trainer, device, share_bps }, _, stages) =>
    seat(
      trainer,
      `stage ${stage}${stages.length > 1 ? ` · ${Math.round(share_bps / 100)}%` : ""}`,
      device,
    );
  const line = ({ pipeline, server, stages, hiring }) =>
    h(
      "div.pipeline-row",
      h("span.pipeline", `P${pipeline}`),
      h(
        "ol",
        seat(server, "server"),
        stages.length ? stages.map(stage) : seat(null, hiring ? "hiring trainers" : "trainers"),
      ),
    );
  const applicants = job.ended ? [] : job.applicants.map((each) => node(each.address));
  return [
    h("div.pipelines", { "data-key": `pipelines ${job.id}` }, job.pipelines.map(line)),
    applicants.length > 0 &&
      h("p.faint.applicants", "Waiting for a seat: ", joined(applicants, ", ")),
  ];
}

function terms({ terms, notice, model, service }) {
  const digest = (hex) => h("span.hex", { title: hex }, short(hex));
  const named = terms.panel.length ? joined(terms.panel.map(node), " ") : null;
  const panel = terms.panel_pool ? "drawn for each appeal" : named;
  const told = notice && [
    ["Arithmetic", notice.arithmetic],
    ["Replay", notice.replay],
    ["Audit rate", `${+(100 * notice.audit_rate).toFixed(2)}% of ${service ? "batches" : notice.audit}`],
    !service && ["Aggregator", theirs(notice.aggregator)],
    ["Least memory", bytes(notice.memory_bytes)],
  ];
  return h(
    "div.columns",
    facts([
      ["Pipeline wage", money(terms.pipeline_wage)],
      ["Server's share", `${terms.server_share_bps / 100}%`],
      ["Validator's fee", money(terms.validator_fee)],
      ["Bond", money(terms.bond)],
      ["Validator's bond", money(terms.validator_bond)],
      service
        ? ["Metered", `${terms.metered_bps / 100}% of a wage`]
        : ["Round timeout", duration(terms.round_timeout_seconds)],
      terms.standby && ["Standby", node(terms.standby)],
      ["Panel", panel ?? "none"],
      panel && ["Appeal window", duration(terms.appeal_window_seconds)],
      ["Open to", terms.allow.length ? count(terms.allow.length, "named node") : "anyone"],
      ...(told ?? [["Notice", "unreadable"]]),
      ["First model", digest(terms.model)],
      ["Current model", digest(model)],
    ]),
  );
}
