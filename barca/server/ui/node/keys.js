// A node's keys as the server sends them: an axis per dimension, and run-length states. A key is its
// index in the product of the axes, and no label is made until it is needed.

const LISTED = 1000;

export class Keys {
  constructor({ digest, axes, states, keys_known: known }, earlier) {
    Object.assign(this, { digest, known, axes: axes ?? earlier.axes });
    this.length = states.reduce((sum, [, size]) => sum + size, 0);
    this.counts = new Map();
    this.states = new Array(this.length);
    let start = 0;
    for (const [state, size] of states) {
      this.states.fill(state, start, (start += size));
      this.counts.set(state, (this.counts.get(state) ?? 0) + size);
    }
  }

  /** Returns a key's `[dimension, value]` pairs, in the declared order. */
  parts(index) {
    const parts = this.axes.toReversed().map(({ name, keys }) => {
      const value = keys[index % keys.length];
      index = Math.floor(index / keys.length);
      return [name, value];
    });
    return parts.reverse();
  }

  /** Returns a key's label as the ledger stores it. */
  label(index) {
    const parts = this.parts(index).sort(([a], [b]) => (a < b ? -1 : 1));
    return parts.map(([name, value]) => `${name}=${value}`).join(",");
  }

  /** Returns the index of the key with this label, or -1. */
  indexOf(label) {
    const found = this.#where(this.axes.map(({ name, keys }) => keys.map((key) => label.includes(`${name}=${key}`))));
    return found.find((index) => this.label(index) === label) ?? -1;
  }

  /**
   * Returns the indexes of the keys that have each word of `text` in some part, are in one of `states` if any
   * is given, and lie within `ranges`, which has a `[from, to]` for each axis.
   */
  matching(text, states, ranges) {
    const holds = (word) =>
      this.axes.map(({ name, keys }) => {
        const wanted = word.startsWith(`${name.toLowerCase()}=`) ? `\0${word.slice(name.length + 1)}` : word;
        return keys.map((key) => `\0${key.toLowerCase()}`.includes(wanted));
      });
    const words = text.toLowerCase().split(/\s+/).filter(Boolean).map(holds);
    const spans = this.axes.map(({ keys }, axis) => span(keys, ...ranges[axis]));
    const inside = this.axes.map(({ keys }, axis) => keys.map((_, at) => spans[axis][0] <= at && at <= spans[axis][1]));
    return this.#where(inside, words).filter((index) => !states.length || states.includes(this.states[index]));
  }

  /** Returns the `partition` of a request for just these keys. A dimension that is chosen whole is left out. */
  partition(indexes) {
    const parts = indexes.map((index) => this.parts(index));
    const used = this.axes.map((_, axis) => [...new Set(parts.map((key) => key[axis][1]))]);
    if (used.reduce((size, values) => size * values.length, 1) === indexes.length) {
      const narrowed = this.axes.flatMap(({ name, keys }, axis) =>
        used[axis].length < keys.length ? [[name, shortened(used[axis], keys)]] : [],
      );
      return Object.fromEntries(narrowed);
    }
    const longest = used.indexOf(used.toSorted((a, b) => b.length - a.length)[0]);
    const rows = Map.groupBy(parts, (key) => JSON.stringify(key.toSpliced(longest, 1)));
    return [...rows.values()].map((keys) => ({
      ...Object.fromEntries(keys[0]),
      [this.axes[longest].name]: shortened(
        keys.map((key) => key[longest][1]),
        this.axes[longest].keys,
      ),
    }));
  }

  /**
   * Returns the indexes of the keys that have all their parts flagged in the mask `every`, and some part in each
   * mask of `some`. A mask has a flag for each value of each axis.
   */
  #where(every, some = []) {
    const flags = (index, mask) => {
      let flagged = 0;
      for (let axis = mask.length - 1; axis >= 0; axis--) {
        flagged += mask[axis][index % mask[axis].length];
        index = Math.floor(index / mask[axis].length);
      }
      return flagged;
    };
    const found = [];
    for (let index = 0; index < this.length; index++) {
      if (flags(index, every) === every.length && some.every((mask) => flags(index, mask))) {
        found.push(index);
      }
    }
    return found;
  }
}

/** Returns the first and last place of a range. Each end is a key, the start of some keys, any date, or empty. */
function span(keys, from, to) {
  const places = (text, open) => {
    if (!text) return [open, open];
    const fits = keys.includes(text) ? (key) => key === text : (key) => key.startsWith(text);
    return [keys.findIndex(fits), keys.findLastIndex(fits)];
  };
  const [start, end] = [places(from, 0), places(to, keys.length - 1)];
  if (start[0] < 0 || end[0] < 0) {
    if (!keys.every((key, at) => /^\d{4}-/.test(key) && (!at || keys[at - 1] < key))) return [0, -1];
    const first = keys.findIndex((key) => key >= (from ?? ""));
    return first < 0 ? [0, -1] : [first, keys.findLastIndex((key) => !to || key.slice(0, to.length) <= to)];
  }
  return start[0] <= end[1] ? [start[0], end[1]] : [end[0], start[1]];
}

/** Writes very many of an axis's `keys` as ranges, if it has integers or dates in the order that ranges follow. */
function shortened(chosen, keys) {
  const ascend = (form, value) => keys.every((key, at) => form(key) && (!at || value(keys[at - 1]) < value(key)));
  const isDate = (key) => /^\d{4}-[\dT:-]+$/.test(key) && key.length === keys[0].length;
  if (chosen.length <= LISTED || !(ascend((key) => /^-?\d+$/.test(key), BigInt) || ascend(isDate, String))) {
    return chosen;
  }
  const wanted = new Set(chosen);
  const [firsts, lasts] = [-1, 1].map((way) => keys.filter((key, at) => wanted.has(key) && !wanted.has(keys[at + way])));
  return firsts.map((first, at) => (first === lasts[at] ? first : `${first}..${lasts[at]}`));
}
