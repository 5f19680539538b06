// Filtering and ordering the runs.

const NUMBER = /(\d+(?:\.\d+)?(?:e[-+]?\d+)?)/i;
const COMPARISON = /^([^<>=!]+)(<=|>=|!=|[<>=])(.+)$/;

const plain = (text) => text.replaceAll("`", "").toLowerCase();

/** Numbers within names count by their value, so that `lr=0.03` comes before `lr=0.1`. */
export function inOrder(one, other) {
  const [a, b] = [one.split(NUMBER), other.split(NUMBER)];
  const orders = a.map((part, index) => (index >= b.length ? 1 : index % 2 ? part - b[index] : part.localeCompare(b[index])));
  return orders.find(Boolean) ?? a.length - b.length;
}

function holds(value, operator, wanted) {
  const areNumbers = typeof value === "number" && !Number.isNaN(Number(wanted));
  const isNear = areNumbers && Math.abs(value - wanted) <= (Number.isInteger(value) ? 0 : 0.005 * Math.abs(value)); // As shown.
  const order = areNumbers ? (isNear ? 0 : value - wanted) : inOrder(plain(String(value)), wanted);
  return { "=": order === 0, "!=": order !== 0, "<": order < 0, ">": order > 0, "<=": order <= 0, ">=": order >= 0 }[operator];
}

/** Every word of `search` has to be in `text` or, like `lr>1e-3`, hold for one of `values`. */
export function matches(search, text, values) {
  const known = new Map(Object.entries(values).map(([name, value]) => [plain(name), value]));
  const words = plain(search).replace(/\s*(<=|>=|!=|[<>=])\s*/g, "$1").split(/\s+/);
  return words.every((word) => {
    const [, name, operator, wanted] = word.match(COMPARISON) ?? [];
    return (known.get(name) ?? null) === null ? plain(text).includes(word) : holds(known.get(name), operator, wanted);
  });
}
