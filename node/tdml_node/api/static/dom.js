// Builds elements. Strings only ever become text nodes, so nothing from the chain can be markup.

function build(element, classes, parts) {
  element.classList.add(...classes);
  for (const part of parts.flat(Infinity)) {
    if (part === null || part === undefined || part === false) continue;
    if (part instanceof Node || typeof part !== "object") {
      element.append(part);
      continue;
    }
    for (const [name, value] of Object.entries(part)) {
      if (typeof value === "function") element.addEventListener(name, value);
      else if (value !== null && value !== undefined) element.setAttribute(name, value);
    }
  }
  return element;
}

/** `h("a.quiet", {href}, "text")`. Objects are attributes, or listeners if they hold functions. */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, parts);
}

export function svg(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, parts);
}

export function joined(items, separator) {
  return items.filter(Boolean).flatMap((item, index) => (index ? [separator, item] : [item]));
}

/** Swaps a view for its successor, and keeps the reader's focus, scrolling and open details. */
export function redraw(parent, content) {
  const keyed = () => [...parent.querySelectorAll("[data-key]")];
  const name = (element) => element.dataset?.key ?? element.getAttribute("href");
  const focused = parent.contains(document.activeElement) && name(document.activeElement);
  const kept = new Map(keyed().map((e) => [e.dataset.key, [e.scrollLeft, e.scrollTop, e.open]]));
  parent.replaceChildren(content);
  for (const element of keyed()) {
    const [left, top, open] = kept.get(element.dataset.key) ?? [];
    if (open) element.open = true;
    if (left || top) element.scrollTo(left, top);
  }
  if (focused) {
    const candidates = [...parent.querySelectorAll("[data-key], a")];
    candidates.find((element) => name(element) === focused)?.focus({ preventScroll: true });
  }
}
