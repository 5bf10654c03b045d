// Requests to the gateway. Paths are relative, so the page works under a proxy's prefix.

export const key = {
  get: () => sessionStorage.getItem("key") ?? "",
  set: (value) => sessionStorage.setItem("key", value),
};

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// A seed may have more digits than a JavaScript number holds, so it is kept as text until here.
export function encode(body) {
  const { seed, ...rest } = body;
  const json = JSON.stringify(rest);
  return seed ? `${json.slice(0, -1)},"seed":${BigInt(seed)}}` : json;
}

export async function request(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if (key.get()) headers.authorization = `Bearer ${key.get()}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server answered ${response.status}.`;
  throw new ApiError(message, response.status);
}

// Yields the data of each server-sent event. EventSource could send neither a body nor a key.
export async function* stream(path, body, signal) {
  const response = await request(path, { method: "POST", body: encode(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw new ApiError(data.error.message);
      yield data;
    }
  }
}

export const explain = (error) =>
  error instanceof ApiError ? error.message : "The connection to the server failed.";
