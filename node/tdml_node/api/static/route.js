// The URL holds all that says what a page shows, so that Back, a reload and a shared link work.

/** The address of a view, without the parameters that are not set. */
export function href(path, parameters = {}) {
  const set = Object.entries(parameters).filter(([, value]) => value);
  return `#${path}${set.length ? `?${new URLSearchParams(set)}` : ""}`;
}

export function route() {
  const [, path, search] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const [, name, id] = path.split("/");
  const query = Object.fromEntries(new URLSearchParams(search));
  return { name: name || "jobs", id: id?.replaceAll("%20", ""), query };
}
