// Describes pages, and has Preact patch the document to match. Strings only ever become text, so
// nothing from the chain can be markup.

import { createElement, isValidElement, render } from "./vendor/preact/preact-10.29.8.js";

const LONGEST_PRESS_MS = 5000;

const shown = new Map();
let press = null;

const isAttributes = (part) => part?.constructor === Object && !isValidElement(part);

/**
 * `h("a.quiet", {href}, "text")`. Objects are attributes, or listeners if they hold functions.
 *
 * An item of a list that can change needs a `key`, by which it keeps its element. Null, false and
 * an array each take one place among the children, so they may come and go without a key.
 */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const attributes = Object.assign({}, ...parts.filter(isAttributes));
  const properties = { key: attributes["data-key"], class: classes.join(" ") || undefined };
  for (const [name, value] of Object.entries(attributes)) {
    properties[typeof value === "function" ? `on${name}` : name] = value;
  }
  return createElement(tag, properties, ...parts.filter((part) => !isAttributes(part)));
}

/** Preact takes the namespace from the enclosing `svg` element. */
export const svg = h;

export function joined(items, separator) {
  return items.filter(Boolean).flatMap((item, index) => (index ? [separator, item] : [item]));
}

/** Makes `parent` show what `draw` returns, now and at each `redraw`. */
export function show(parent, draw) {
  if (!shown.has(parent)) parent.replaceChildren();
  shown.set(parent, draw);
  patch(parent);
}

/** For a view whose own state has changed. The document is current when this returns. */
export function redraw() {
  for (const parent of shown.keys()) patch(parent);
}

/** Resolves when no click is half made. What moved from under the pointer would miss its click. */
export async function clickFinished() {
  while (press) await press.finished;
}

function patch(parent) {
  const focused = document.activeElement;
  const before = selected();
  render(shown.get(parent)(), parent);
  // A browser drops focus and selection from an element that is moved, or whose text is set.
  if (focused?.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
  const after = selected();
  if (before?.some((part, index) => part !== after?.[index])) select(...before);
}

function selected() {
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = getSelection();
  return isCollapsed ? null : [anchorNode, anchorOffset, focusNode, focusOffset];
}

function select(anchor, anchorOffset, focus, focusOffset) {
  if (![anchor, focus].every((node) => node instanceof Text && node.isConnected)) return;
  const [from, to] = [Math.min(anchorOffset, anchor.length), Math.min(focusOffset, focus.length)];
  getSelection().setBaseAndExtent(anchor, from, focus, to);
}

function beginPress({ target }) {
  if (!target.closest("a, button, summary")) return;
  press?.finish();
  const mine = (press = {});
  mine.finished = new Promise((resolve) => {
    mine.finish = () => {
      if (press === mine) press = null;
      resolve();
    };
  });
  setTimeout(mine.finish, LONGEST_PRESS_MS);
}

addEventListener("pointerdown", beginPress, true);
// A finger's click can come well after it is lifted, so that alone does not end the press.
addEventListener("pointerup", () => press && setTimeout(press.finish, 350), true);
for (const end of ["click", "auxclick", "contextmenu", "pointercancel"]) {
  addEventListener(end, () => press && setTimeout(press.finish), true);
}
