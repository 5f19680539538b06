// What is on show, kept in the address. TensorBoard's hash is `#tab&key=value`, and it leaves unknown keys alone.

const PREFIX = "nanguard.";
// While a run is open, `runs` keeps the overview's filter.
export const NOWHERE = { run: "", incident: "", at: "", steps: "", channel: "", filter: "", runs: "", order: "" };

export const isOnShow = () => parent.location.hash.slice(1).split("&")[0] === "nanguard";

export function readAddress() {
  const hash = new URLSearchParams(parent.location.hash.slice(1));
  return Object.fromEntries(Object.keys(NOWHERE).map((key) => [key, hash.get(PREFIX + key) ?? ""]));
}

export function addressOf(place) {
  const url = new URL(parent.location.href);
  const [, ...pairs] = url.hash.slice(1).split("&");
  const ours = Object.entries(place).flatMap(([key, value]) => (value ? [`${PREFIX}${key}=${encodeURIComponent(value)}`] : []));
  url.hash = ["nanguard", ...pairs.filter((pair) => !pair.startsWith(PREFIX)), ...ours].join("&");
  return url.href;
}

/** With `isNewPage`, the browser's Back button returns to the place before. */
export function writeAddress(place, isNewPage) {
  if (parent.location.hash && !isOnShow()) return;
  parent.history[isNewPage ? "pushState" : "replaceState"](parent.history.state, "", addressOf(place));
}
