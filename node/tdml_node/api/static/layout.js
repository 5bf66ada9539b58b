// Who sits where in a job, in the shape of its mode.

import { h } from "./dom.js";
import { capital } from "./format.js";
import { empty, node, section, theirs } from "./parts.js";

/** A short name for a pipeline, such as P0 or, for a replica, R0. */
export function pipelineMark({ words }, index) {
  const title = `${capital(words.pipeline)} ${index}`;
  return h("span.pipeline", { title }, `${title[0]}${index}`);
}

function seat(job, { address, label, device, serves, note }) {
  const vacancy = job.ended ? "empty" : "vacant";
  return h(
    `li.seat${serves ? ".server" : ""}${address ? "" : ".vacant"}`,
    { key: label, title: device },
    h("span.faint", label),
    address ? node(address) : h("span", vacancy),
    note && h("span.faint", note),
  );
}

function trainer(job, { trainer, label, device }, suffix = "") {
  return seat(job, { address: trainer, label: label + suffix, device });
}

/** Each server with its trainers, through which the rows pass in turn. */
function chains(job, pipelines) {
  const share = (each, all) => (all.length > 1 ? ` · ${Math.round(each.share_bps / 100)}%` : "");
  const line = ({ pipeline, server, stages, hiring }) =>
    h(
      "div.pipeline-row",
      { key: pipeline },
      pipelineMark(job, pipeline),
      h(
        "ol",
        seat(job, { address: server, label: "server", serves: true }),
        stages.map((each) => trainer(job, each, share(each, stages))),
        !stages.length && seat(job, { label: hiring ? "hiring trainers" : "trainers" }),
      ),
    );
  return pipelines.map(line);
}

/** Every trainer exchanges gradients and parameters with every server. */
function tiers(job, pipelines) {
  const servers = pipelines.map(({ pipeline, server }) =>
    seat(job, { address: server, label: `${job.words.server} ${pipeline}`, serves: true }),
  );
  const places = pipelines.flatMap((each) => each.stages).toSorted((a, b) => a.stage - b.stage);
  const trainers = places.map((each) => trainer(job, each));
  return [
    h("ul.tier", { "aria-label": "Parameter servers" }, servers),
    h("p.exchange", "gradients ↑ ↓ parameters"),
    h(
      "ul.tier",
      { "aria-label": "Trainers" },
      trainers.length ? trainers : seat(job, { label: "trainers" }),
    ),
  ];
}

/** Members train apart, each on rows of its own. A server only hires one and posts for it. */
function members(job, pipelines) {
  const member = ({ pipeline, server, stages: [place] }) =>
    seat(job, {
      address: place?.trainer,
      label: `member ${pipeline}`,
      device: place?.device,
      note: server && ["server ", node(server)],
    });
  return h("ul.tier", pipelines.map(member));
}

const SHAPES = {
  gradient: { draw: tiers, title: "Servers and trainers", setting: "steps" },
  federated: { draw: members, setting: "dataset" },
  "local-steps": { draw: chains, setting: "aggregate" },
};

export function layout(job) {
  const { draw = chains, title, setting } = SHAPES[job.mode] ?? {};
  const filled = job.pipelines.filter((each) => each.server || each.stages.some((s) => s.trainer));
  // A service has room for more replicas than it may ever want.
  const pipelines = job.ended || job.service ? filled : job.pipelines;
  const said = job.settings[setting];
  const aside = job.service
    ? `room for ${job.terms.pipelines}`
    : said && [setting === "aggregate" ? "" : `${setting}: `, theirs(said)];
  const nobody = job.attempts ? "No seat was still filled at the end." : "Nobody was hired.";
  return section(
    title ?? `${capital(job.words.pipeline)}s`,
    aside,
    pipelines.length
      ? h("div.pipelines", draw(job, pipelines))
      : empty(job.ended ? nobody : "No replica is hired."),
  );
}
