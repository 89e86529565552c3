// What this browser remembers. Servers behind different prefixes of one host keep theirs apart.

const prefix = `barca ${new URL(".", location.href).pathname} `;
const fallback = new Map(); // where the browser refuses storage

export function recall(name) {
  try {
    return localStorage.getItem(prefix + name) ?? fallback.get(name) ?? null;
  } catch {
    return fallback.get(name) ?? null;
  }
}

export function remember(name, value) {
  try {
    if (value === null) localStorage.removeItem(prefix + name);
    else localStorage.setItem(prefix + name, value);
  } catch {
    fallback.set(name, value);
  }
}
