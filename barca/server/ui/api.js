// Requests to the server. Every path is relative, so the page works behind any prefix.

import { recall } from "./storage.js";

const PATIENCE_MS = 120_000;
const GATEWAY_ERRORS = [502, 504];

export class ApiError extends Error {
  /** `status` is 0 when the server was not reached. */
  constructor(status, message, remediation = "") {
    super(message);
    Object.assign(this, { status, remediation });
  }
}

export function query(path, parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** Resolves to `{data, headers}`. `data` is undefined while `etag` still holds, and a blob for a `file`. */
export async function request(path, { method = "GET", body, etag, file, token, patience } = {}) {
  const headers = { Authorization: `Bearer ${token ?? recall("token") ?? ""}` };
  if (body) headers["Content-Type"] = "application/json";
  if (etag) headers["If-None-Match"] = etag;
  let response, data;
  try {
    const signal = file ? null : AbortSignal.timeout(patience ?? PATIENCE_MS);
    response = await fetch(path, { method, headers, signal, cache: "no-store", body: body && JSON.stringify(body) });
    if (response.status === 304) return { headers: response.headers };
    if (file && response.ok) return { data: await response.blob(), headers: response.headers };
    data = response.headers.get("Content-Type")?.includes("json") ? await response.json() : null;
  } catch {
    throw unreachable();
  }
  if (response.ok && data) return { data, headers: response.headers };
  if (data?.error) throw new ApiError(response.status, data.error, data.remediation);
  if (GATEWAY_ERRORS.includes(response.status)) throw unreachable();
  throw new ApiError(response.status, `Unexpected response from the server (HTTP ${response.status}).`);
}

function unreachable() {
  return new ApiError(0, "The server does not answer.");
}
