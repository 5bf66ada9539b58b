// The API's reference page, drawn from its OpenAPI document.

import { get } from "./api.js";
import { h, joined } from "./dom.js";
import { empty, section, table } from "./parts.js";

const view = document.getElementById("view");

function prose(text = "") {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

function typeOf(schema, named) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    if (named[name].enum) return typeOf(named[name], named);
    return h("a", { href: `#${name}` }, named[name].title);
  }
  if (schema.anyOf) {
    const [nulls, rest] = [true, false].map((is) =>
      schema.anyOf.filter((s) => (s.type === "null") === is),
    );
    return joined(
      [...rest, ...nulls].map((each) => typeOf(each, named)),
      " or ",
    );
  }
  if (schema.enum)
    return joined(
      schema.enum.map((value) => h("code", value)),
      " ",
    );
  if (schema.items) return ["list of ", typeOf(schema.items, named)];
  if (schema.additionalProperties) return ["map of ", typeOf(schema.additionalProperties, named)];
  return schema.type;
}

function fields(key, rows, named) {
  const note = ({ description, anyOf }) =>
    description ?? anyOf?.find((s) => s.description)?.description;
  const columns = [
    ["Name", ([name]) => h("span.hex", name), ".field.bare"],
    ["Type", ([, schema]) => typeOf(schema, named), ".type.bare"],
    [
      "Notes",
      ([, schema]) => [prose(note(schema)), "default" in schema && ` Default: ${schema.default}.`],
      ".prose",
    ],
  ];
  return rows.length > 0 && table(key, columns, rows);
}

function route(
  [
    path,
    {
      get: { description, parameters = [], responses },
    },
  ],
  named,
) {
  const outcome = ([status, { description, content }]) => {
    const schema = content?.["application/json"]?.schema;
    return h("li", h("span.hex", status), ` ${description} `, schema && typeOf(schema, named));
  };
  return section(
    `GET ${path}`,
    h("a", { href: `.${path.replace("{id}", "1").replace("/{address}", "")}` }, "Try it"),
    h("p", prose(description)),
    fields(
      path,
      parameters.map(({ name, schema }) => [name, schema]),
      named,
    ),
    h("ul.faint", Object.entries(responses).map(outcome)),
  );
}

function record([name, { title, description, properties }], named) {
  const body = [h("p", prose(description)), fields(name, Object.entries(properties), named)];
  return h("div", { id: name }, section(title, null, body));
}

try {
  const { paths, components } = await get("openapi.json");
  const named = components.schemas;
  const records = Object.entries(named).filter(([, schema]) => schema.properties);
  view.append(
    ...Object.entries(paths).map((each) => route(each, named)),
    h("h1", "Records"),
    ...records.map((each) => record(each, named)),
  );
} catch (error) {
  view.append(empty(`Cannot load openapi.json: ${error.message}`));
}
