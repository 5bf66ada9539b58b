// Says in the masthead whether the page is current, and below it why not.

import { h, show } from "./dom.js";
import { duration } from "./format.js";

const WORDS = {
  connecting: "Connecting",
  live: "Live",
  syncing: "Catching up",
  stalled: "Stalled",
  lagging: "No new blocks",
  failing: "Not updating",
  offline: "Disconnected",
};

function healthOf(status, failed) {
  if (!status) return status === null ? "offline" : "connecting";
  if (status.health !== "live") return status.health;
  return failed ? "failing" : status.lag_seconds ? "lagging" : "live";
}

function troubleOf(health, status) {
  const outdated = "so these figures may be out of date. Trying again.";
  if (health === "offline") return `Cannot reach the API, ${outdated}`;
  if (health === "failing") return `The API fails to answer for this page, ${outdated}`;
  if (health === "lagging") {
    const age = `The RPC node's newest block is ${duration(status.lag_seconds)} old.`;
    return `${age} Either the node lags, or the chain has made none since.`;
  }
  return health === "stalled"
    ? `These figures stop at block ${status.block}. ${status.problem}`
    : "";
}

/** `failed` is whether the page's last load did. */
export function showHealth(status, failed) {
  const health = healthOf(status, failed);
  const [label, trouble] = ["health", "trouble"].map((id) => document.getElementById(id));
  const where = status && ` · chain ${status.chain_id} · block ${status.block}`;
  const behind = status?.confirmations
    ? `, read ${status.confirmations} blocks behind the head`
    : "";
  label.className = `health ${health}`;
  label.title = status ? `Contract ${status.contract}${behind}` : "";
  show(label, () =>
    h("span", h("span", { role: "status" }, WORDS[health]), h("span.where", where)),
  );
  show(trouble, () => troubleOf(health, status));
  trouble.hidden = !trouble.textContent;
}
