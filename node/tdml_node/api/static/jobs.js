// The list of jobs, with one of them in full beside it.

import { get, network, orRefusal } from "./api.js";
import { deploymentMenu, elsewhere, menu, searchBox } from "./controls.js";
import { h } from "./dom.js";
import { capital, count } from "./format.js";
import { draw as drawJob, load as loadJob, nameOf } from "./job.js";
import { facts, failure, glyph, href, money, pager, section } from "./parts.js";
import { route } from "./route.js";

const PAGE = 12;

/** Asks each deployment, since two can have a job of the same number. */
async function list({ q, status, contract, jobs: cursor }) {
  const contracts = contract ? [contract] : network.deployments.map((each) => each.contract);
  const read = (contract) => get("v1/jobs", { q, status, contract, cursor, limit: PAGE });
  const pages = await Promise.all((contracts.length ? contracts : [null]).map(read));
  const all = pages.flatMap((page) => page.items).sort((a, b) => b.id - a.id);
  const last = all[Math.min(PAGE, all.length) - 1]?.id;
  const items = all.filter((job) => job.id >= last);
  const more = items.length < all.length || pages.some((page) => page.next_cursor);
  return { items, next_cursor: more ? `${last}` : null };
}

export async function load(id, query) {
  const [overview, jobs] = await Promise.all([get("v1/overview"), list(query)]);
  const [first] = jobs.items;
  const contract = query.of || query.contract || (id ? null : first?.contract);
  id ||= first?.id;
  return { overview, jobs, ...(id && (await orRefusal(loadJob(id, { ...query, contract })))) };
}

export function draw(data, query) {
  const { job, refusal } = data;
  const shown = job ? drawJob(data, query) : refusal ? failure(refusal) : nothing(data);
  return h("div.split", rail(data, query), h("div", { key: job && keyOf(job) }, shown));
}

const keyOf = ({ contract, id }) => `${contract}/${id}`;
const total = (counts) => Object.values(counts).reduce((a, b) => a + b);

function item(job, shown, { q, status, contract, jobs }) {
  const several = network.deployments.length > 1;
  const of = several && !contract && job.contract;
  const version = several ? ` · v${job.contracts_version}` : "";
  const convicted = { role: "img", "aria-label": "Has a conviction", title: "Has a conviction" };
  return h(
    "a.job",
    { key: keyOf(job), href: href(`/jobs/${job.id}`, { q, status, contract, jobs, of }) },
    { "aria-current": job === shown ? "true" : null },
    h("span.name", nameOf(job)),
    job.convicted.length > 0 && h("span", convicted, glyph("fraud")),
    h("span.state", `#${job.id}${version} · ${job.state}`),
    h("span.state.done", job.service ? job.rounds_done : `${job.rounds_done}/${job.rounds}`),
    h("span.state.kind", job.mode_title),
    !job.service && h("progress", { max: job.rounds, value: job.rounds_done, "aria-hidden": "true" }),
  );
}

function rail({ overview, jobs, job }, query) {
  // The job was read after the list, and may have moved on.
  const items = jobs.items.map((each) => (job && keyOf(each) === keyOf(job) ? job : each));
  const statuses = Object.keys(overview.jobs).map((status) => [status, capital(status)]);
  const { id } = route();
  return h(
    "aside.rail",
    { "aria-label": "Jobs and network" },
    total(overview.jobs) > 0 &&
      section(
        "Jobs",
        null,
        h(
          "div.filters",
          searchBox(query, "Name, number or address"),
          menu(query, "status", "Status", [["", "Any status"], ...statuses]),
          deploymentMenu(query, network.deployments),
        ),
        h(
          "div.jobs",
          items.map((each) => item(each, job, query)),
        ),
        pager(jobs, id ? `/jobs/${id}` : "/jobs", query, ["Newest", "Older"], "jobs"),
      ),
    section("Network", null, totals(overview)),
  );
}

function totals(overview) {
  const link = (path, filter, content) => h("a.traced", { href: href(path, filter) }, content);
  const role = (role) => [`${capital(role)}s`, link("/nodes", { role }, overview.nodes[role])];
  const ofNodes = (name) => [capital(name), link("/nodes", {}, money(overview[name]))];
  return facts([
    ...["trainer", "server", "validator"].map(role),
    ...["earned", "pending", "withdrawable", "staked", "slashed"].map(ofNodes),
    ["In escrow", link("/ledger", { kind: "JobPosted" }, money(overview.escrow))],
    ["Burnt", link("/ledger", { kind: "Burnt" }, money(overview.burnt))],
  ]);
}

function nothing({ overview }) {
  if (total(overview.jobs) > 0) {
    const all = h("a", { href: "#/jobs" }, "Show all jobs");
    return h("div.blank", h("h1", "No job matches"), elsewhere(route().query), all);
  }
  const nodes = count(total(overview.nodes), "node");
  return h(
    "div.blank",
    h("h1", "No jobs yet"),
    h("p", `${nodes} registered so far. A job shows here as soon as it is posted:`),
    h("code", "tdml submit job.py"),
  );
}
