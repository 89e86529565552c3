// A node's keys as the server sends them: an axis per dimension, and run-length states. A key is its
// index in the product of the axes, and no label is made until it is needed.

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

  /** Returns the indexes of the keys in `state`, if one is given, that have each word of `text` in some part. */
  matching(text, state) {
    const holds = (word) =>
      this.axes.map(({ name, keys }) => {
        const wanted = word.startsWith(`${name.toLowerCase()}=`) ? `\0${word.slice(name.length + 1)}` : word;
        return keys.map((key) => `\0${key.toLowerCase()}`.includes(wanted));
      });
    const words = text.toLowerCase().split(/\s+/).filter(Boolean).map(holds);
    const has = (index, axes) => {
      for (let axis = axes.length - 1; axis >= 0; axis--) {
        if (axes[axis][index % axes[axis].length]) return true;
        index = Math.floor(index / axes[axis].length);
      }
      return false;
    };
    const found = [];
    for (let index = 0; index < this.length; index++) {
      if ((!state || this.states[index] === state) && words.every((axes) => has(index, axes))) found.push(index);
    }
    return found;
  }
}
