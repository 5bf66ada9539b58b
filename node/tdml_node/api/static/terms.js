// What a job pays its seats, and the terms and settings that it was posted with.

import { h, joined } from "./dom.js";
import { capital, count, duration, short } from "./format.js";
import { facts, money, node, section, table, theirs, traced } from "./parts.js";

const digest = (hex) => h("span.hex", { title: hex }, short(hex));
const percent = (bps) => `${bps / 100}%`;

export function prices(job) {
  const { words } = job;
  const seats = job.pipelines.flatMap(({ pipeline, server, server_pay, stages }) => {
    const within = `${capital(words.pipeline)} ${pipeline}`;
    const place = (label) => (label === words.pipeline ? within : `${within}, ${label}`);
    return [
      { address: server, place: place(words.server), ...server_pay },
      ...stages.map((each) => ({ address: each.trainer, place: place(each.label), ...each.pay })),
    ];
  });
  const applicants = job.ended ? [] : job.applicants;
  const lines = [
    ...seats.filter((each) => each.address),
    ...applicants.map(({ address, role, ask }) => ({
      address,
      place: `Applied as a ${role}`,
      ask,
    })),
  ];
  if (!lines.length) return null;
  const amount = (wei) => (wei ? money(wei) : h("span.faint.none", "–"));
  const columns = [
    ["Node", (line) => node(line.address), ".bare"],
    ["Seat", (line) => line.place, ".bare.ends-line"],
    lines.some((line) => line.ask) && ["Asks", (line) => amount(line.ask), ".number"],
    ["Wage", (line) => amount(line.wage), ".number"],
    ["Cap", (line) => amount(line.cap), ".number"],
  ];
  const aside = `for one ${words.round}${job.terms.metered_bps ? " at full usage" : ""}`;
  return section("Prices", aside, h("div.capped", table("prices", columns, lines)));
}

function moneyTerms({ terms, words, ...job }) {
  return [
    !job.ended && ["Reserve", money(job.reserve, job.updated)],
    [`Cap for a ${words.pipeline}`, money(terms.pipeline_wage)],
    ["Server's share", percent(terms.server_share_bps)],
    terms.metered_bps > 0 && ["Metered", `${percent(terms.metered_bps)} of a wage`],
    ["Validator's fee", money(terms.validator_fee)],
    terms.standby && ["Standby's fee", money(terms.standby_fee)],
    ["Bond", money(terms.bond)],
    ["Validator's bond", money(terms.validator_bond)],
  ];
}

function timeTerms({ terms, words, ...job }) {
  const round = capital(words.round);
  const interval = terms.round_interval_seconds;
  return [
    !job.service && [`${round} timeout`, duration(terms.round_timeout_seconds)],
    interval > 0 && [`${round} interval`, `${duration(interval)} or more`],
    job.deadline_extensions > 0 && ["Judging extended", count(job.deadline_extensions, "time")],
    terms.quorum > 0 && ["Quorum", `${terms.quorum} of ${count(terms.pipelines, words.pipeline)}`],
    terms.quorum > 0 && [
      "Late work",
      `${count(job.late_work, "time")}, at ${percent(terms.late_share_bps)} of a wage`,
    ],
  ];
}

function judges({ terms, taken_over }) {
  const named = terms.panel.length ? joined(terms.panel.map(node), " ") : null;
  const panel = terms.panel_pool ? "drawn for each appeal" : named;
  return [
    taken_over && ["First validator", node(terms.validator)],
    terms.standby && ["Standby", [node(terms.standby), taken_over && ", took over"]],
    ["Panel", panel ?? "none"],
    panel && ["Time to appeal", `${duration(terms.appeal_window_seconds)} after the end`],
    ["Open to", terms.allow.length ? count(terms.allow.length, "named node") : "anyone"],
  ];
}

function models(job) {
  if (!job.words.trains && job.model === job.terms.model) return [["Model", digest(job.model)]];
  return [
    ["First model", digest(job.terms.model)],
    [job.ended ? "Last model" : "Current model", digest(job.model)],
  ];
}

export function terms(job) {
  const settings = Object.entries(job.settings).map(([label, text]) => [
    capital(label),
    theirs(text),
  ]);
  const all = [...settings, ...moneyTerms(job), ...timeTerms(job), ...judges(job), ...models(job)];
  return section("Terms", traced(job.posted, "as posted"), h("div.columns", facts(all)));
}
