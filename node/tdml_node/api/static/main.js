// Shows the view that the address names, and keeps it current.

import { network, Refusal } from "./api.js";
import { clickFinished, h, show } from "./dom.js";
import { setCurrency } from "./format.js";
import * as jobs from "./jobs.js";
import * as ledger from "./ledger.js";
import * as nodes from "./nodes.js";
import * as rewards from "./rewards.js";

const PAUSE_MS = 700;
const RECONNECT_MS = 1500;
const VIEWS = { jobs, nodes, rewards, ledger };
const UNREACHABLE = "Cannot reach the API, so these figures may be out of date. Trying again.";

const view = document.getElementById("view");
const state = { status: null, offline: false, drawn: null, place: null };
let stream = null;
let loads = 0;
let busy = false;
let stale = false;

function route() {
  const [path, search] = location.hash.slice(1).split("?");
  const [, name, id] = path.split("/");
  return { name: name || "jobs", id, query: Object.fromEntries(new URLSearchParams(search)) };
}

function failure(title, detail) {
  return h("div.blank", h("h1", title), h("p", detail), h("a", { href: "#/" }, "Go to the jobs"));
}

async function load() {
  const [mine, hash, { name, id, query }] = [++loads, location.hash, route()];
  let data, draw;
  try {
    if (!Object.hasOwn(VIEWS, name)) throw new Refusal(404, "The dashboard has no such page.");
    data = await VIEWS[name].load(id && encodeURIComponent(id), query);
    draw = () => VIEWS[name].draw(data, query);
  } catch (error) {
    if (!(error instanceof Refusal)) {
      setOffline();
      if (state.drawn?.hash === hash) return;
    }
    const title = {
      404: "Not found",
      409: "The chain has changed",
      422: "That filter is not valid",
    };
    data = error instanceof Refusal ? error.message : "The API did not answer.";
    draw = () => failure(title[error.status] ?? "No connection", data);
  }
  await clickFinished();
  const print = JSON.stringify(data);
  if (mine !== loads || (state.drawn?.hash === hash && state.drawn.print === print)) return;
  state.drawn = { hash, print };
  show(view, () => h("div", { key: `${name}/${id}` }, draw()));
  const place = [name, id, query.cursor, query.transaction].join();
  if (place !== state.place) scrollTo(0, 0);
  state.place = place;
  document.title = `${view.querySelector("h1").textContent} · TDML`;
  for (const link of document.querySelectorAll(".masthead nav a")) {
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  }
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

function showHealth() {
  const { status, offline } = state;
  const health = offline ? "offline" : status.health;
  const label = document.getElementById("health");
  label.className = `health ${health}`;
  const words = { live: "Live", syncing: "Catching up", stalled: "Stalled", offline: "Offline" };
  const where = status && h("span.where", ` · chain ${status.chain_id} · block ${status.block}`);
  show(label, () => h("span", words[health], where));
  label.title = status ? `Contract ${status.contract}` : "";
  const trouble = document.getElementById("trouble");
  const behind =
    health === "stalled" && `These figures stop at block ${status.block}. ${status.problem}`;
  trouble.textContent = offline ? UNREACHABLE : behind || "";
  trouble.hidden = !trouble.textContent;
}

function setOffline() {
  state.offline = true;
  showHealth();
  if (!stream) return;
  // A browser gives up on a stream that a proxy answers with an error, so this does the retrying.
  stream.close();
  stream = null;
  setTimeout(() => stream || listen(), RECONNECT_MS);
}

function listen() {
  stream?.close();
  // A browser allows six connections to one server, and hidden tabs must not hold them all.
  stream = document.hidden ? null : new EventSource("v1/stream");
  if (!stream) return;
  let known = null;
  const onStatus = (event) => {
    Object.assign(state, { status: JSON.parse(event.data), offline: false });
    network.deployments = state.status.deployments;
    if (setCurrency(state.status.deployments.at(-1))) state.drawn = null;
    showHealth();
    if (event.type === "reset" || known !== state.status.health) refresh();
    known = state.status.health;
  };
  stream.addEventListener("status", onStatus);
  stream.addEventListener("reset", onStatus);
  stream.addEventListener("entry", (event) => {
    state.status.block = Math.max(state.status.block, JSON.parse(event.data).source.block);
    showHealth();
    refresh();
  });
  stream.addEventListener("error", setOffline);
}

addEventListener("hashchange", load);
document.addEventListener("visibilitychange", listen);
listen();
if (document.hidden) load();
