// The list of jobs, with one of them in full beside it.

import { get } from "./api.js";
import { h } from "./dom.js";
import { capital, count } from "./format.js";
import { draw as drawJob, load as loadJob, nameOf, stateOf } from "./job.js";
import { facts, glyph, href, money, pager, section } from "./parts.js";

export async function load(id, query) {
  const [overview, jobs] = await Promise.all([
    get("v1/overview"),
    get("v1/jobs", { limit: 12, cursor: query.jobs }),
  ]);
  id ||= jobs.items[0]?.id;
  return { overview, jobs, ...(id && (await loadJob(id, query))) };
}

export function draw(data, query) {
  return h("div.split", rail(data, query), data.job ? drawJob(data, query) : welcome(data));
}

function progress(job) {
  return h("progress", { max: job.rounds, value: job.rounds_done, "aria-label": "Rounds done" });
}

function rail({ overview, jobs, job }, query) {
  const item = (each) =>
    h(
      "a.job",
      { href: href(`/jobs/${each.id}`, { jobs: query.jobs }) },
      { "aria-current": each.id === job.id ? "true" : null },
      h("span.name", nameOf(each)),
      each.convicted.length > 0 && h("span", { title: "Has a conviction" }, glyph("fraud")),
      h("span.state", `#${each.id} · ${stateOf(each)}`),
      h("span.state.done", `${each.rounds_done}/${each.rounds}`),
      progress(each),
    );
  const link = (path, filter, content) => h("a.traced", { href: href(path, filter) }, content);
  const role = (role) => [`${capital(role)}s`, link("/nodes", { role }, overview.nodes[role])];
  const totals = facts([
    ...["trainer", "server", "validator"].map(role),
    ["Staked", link("/nodes", {}, money(overview.staked))],
    ["In escrow", link("/ledger", { kind: "JobPosted" }, money(overview.escrow))],
    ["Paid", link("/rewards", { status: "paid" }, money(overview.paid))],
    ["Burnt", link("/ledger", { kind: "Burnt" }, money(overview.burnt))],
  ]);
  return h(
    "aside.rail",
    job &&
      section(
        "Jobs",
        null,
        h("div.jobs", { "data-key": "jobs" }, jobs.items.map(item)),
        pager(jobs, `/jobs/${job.id}`, query, ["Newest", "Older"], "jobs"),
      ),
    section("Network", null, totals),
  );
}

function welcome({ overview }) {
  const nodes = Object.values(overview.nodes).reduce((a, b) => a + b);
  return h(
    "div.blank",
    h("h1", "No jobs yet"),
    h("p", `${count(nodes, "node")} registered so far. A job shows here as soon as it is posted:`),
    h("code", "tdml submit job.py"),
  );
}
