// Shows the view that the URL names, and keeps it current.

import { network, Refusal } from "./api.js";
import { clickFinished, h, show } from "./dom.js";
import { setCurrency } from "./format.js";
import { showHealth } from "./health.js";
import * as jobs from "./jobs.js";
import * as ledger from "./ledger.js";
import { follow } from "./live.js";
import * as nodes from "./nodes.js";
import { failure } from "./parts.js";
import * as rewards from "./rewards.js";
import { route } from "./route.js";

const PAUSE_MS = 500;
const VIEWS = { jobs, nodes, rewards, ledger };

const view = document.getElementById("view");
const state = { status: undefined, failed: false, drawn: null };
let loads = 0;
let busy = false;
let stale = false;
let scrolling = null;

async function read({ name, id, query }) {
  try {
    if (!Object.hasOwn(VIEWS, name)) throw new Refusal(404, "The dashboard has no such page.");
    const data = await VIEWS[name].load(id && encodeURIComponent(id), query);
    return { data, draw: () => VIEWS[name].draw(data, query) };
  } catch (error) {
    return { data: error.message, draw: () => failure(error), failed: !(error instanceof Refusal) };
  }
}

async function load() {
  const [mine, hash, where] = [++loads, location.hash, route()];
  const { data, draw, failed } = await read(where);
  await clickFinished();
  if (mine !== loads || hash !== location.hash) return;
  showHealth(state.status, (state.failed = failed));
  const [before, print] = [state.drawn, JSON.stringify([data, network])];
  if (before?.hash === hash && (failed || before.print === print)) return;
  const id = data.job?.id ?? where.id;
  const place = [where.name, id, where.query.cursor, where.query.transaction].join();
  state.drawn = { hash, print, place };
  show(view, () => h("div", { key: where.name }, draw()));
  document.title = `${view.querySelector("h1").textContent} · TDML`;
  if (before?.hash !== hash) arrive(where.name, before, place);
}

function arrive(name, before, place) {
  for (const link of document.querySelectorAll(".masthead nav a")) {
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  }
  // If the link that led here is gone, the next Tab would start from the masthead again.
  if (before && document.activeElement === document.body) view.focus({ preventScroll: true });
  scrollTo(0, history.state?.top ?? (place === before?.place ? scrollY : 0));
}

/** The browser would restore it before the page has been drawn. */
function rememberScroll() {
  if (state.drawn?.hash === location.hash) history.replaceState({ top: scrollY }, "");
}

/** However many events come, one load runs at a time, with a pause after it. */
async function refresh() {
  stale = true;
  if (busy) return;
  busy = true;
  try {
    while (stale) {
      stale = false;
      await load();
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  } finally {
    busy = false;
  }
}

function onStatus(status) {
  state.status = status;
  if (status) {
    network.deployments = status.deployments;
    setCurrency(status.deployments.at(-1));
  }
  showHealth(status, state.failed);
  if (status && state.failed) refresh();
}

history.scrollRestoration = "manual";
addEventListener("scroll", () => {
  clearTimeout(scrolling);
  scrolling = setTimeout(rememberScroll, 200);
});
addEventListener("click", rememberScroll, true);
addEventListener("hashchange", load);
document.getElementById("skip").addEventListener("click", () => view.focus());
follow(onStatus, refresh);
