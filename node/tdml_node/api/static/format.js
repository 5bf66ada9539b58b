// Figures as people read them. Wei stay BigInt, since a Number would round them.

const UNITS = [
  [10n ** 13n, 18, "ETH"],
  [10n ** 6n, 9, "gwei"],
  [0n, 0, "wei"],
];

let units = UNITS;

/** A deployment can pay in a token. */
export function setCurrency({ symbol, decimals } = { symbol: "ether" }) {
  units = symbol === "ether" ? UNITS : [[0n, decimals, symbol]];
}

export function exact(wei) {
  return units === UNITS ? `${wei} wei` : `${wei} of the smallest unit of ${units[0][2]}`;
}

/** The number and its unit, rounded to four decimals or, below 1, four figures. */
export function ether(wei) {
  const amount = BigInt(wei);
  if (amount === 0n) return ["0", units[0][2]];
  const [, places, unit] = units.find(([least]) => amount >= least);
  const step = 10n ** BigInt(Math.max(0, Math.min(places, `${amount}`.length) - 4));
  const [rounded, one] = [((amount + step / 2n) / step) * step, 10n ** BigInt(places)];
  const decimals = `${rounded % one}`.padStart(places, "0").replace(/0+$/, "");
  return [(rounded / one).toLocaleString("en") + (decimals && `.${decimals}`), unit];
}

export function sum(amounts) {
  return amounts.reduce((total, wei) => total + BigInt(wei), 0n);
}

export function decimal(value) {
  const size = Math.abs(value);
  return size >= 1e5 || (size && size < 1e-3) ? value.toExponential(2) : value.toPrecision(4);
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

export function clock(seconds) {
  const date = new Date(seconds * 1000);
  const time = date.toLocaleTimeString("en-GB");
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${time}`;
}

export function short(hex) {
  return `${hex.slice(0, 6)}…${hex.slice(-4)}`;
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function capital(text) {
  return text[0].toUpperCase() + text.slice(1);
}
