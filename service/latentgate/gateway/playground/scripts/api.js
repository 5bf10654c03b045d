// Requests to the gateway. Paths are relative, so the page works under a proxy's prefix.

export const key = {
  get: () => sessionStorage.getItem("key") ?? "",
  set: (value) => sessionStorage.setItem("key", value),
};

// A body with files, which are in `image`, is a form. Any other is JSON.
export function encode({ image, ...fields }) {
  if (image) {
    const form = new FormData();
    for (const [name, value] of Object.entries(fields)) form.append(name, value);
    for (const file of image) form.append("image[]", file);
    return form;
  }
  // A seed may have more digits than a JavaScript number holds, so it is kept as text until here.
  const { seed, ...rest } = fields;
  const json = JSON.stringify(rest);
  return seed ? `${json.slice(0, -1)},"seed":${BigInt(seed)}}` : json;
}

function disconnected(error) {
  const late = error.name === "TimeoutError";
  throw new Error(late ? "The server does not answer." : "The connection to the server failed.");
}

async function request(path, options) {
  const headers = typeof options.body === "string" ? { "content-type": "application/json" } : {};
  if (key.get()) headers.authorization = `Bearer ${key.get()}`;
  const response = await fetch(path, { ...options, headers }).catch(disconnected);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function get(path, timeout) {
  const response = await request(path, { signal: AbortSignal.timeout(timeout) });
  return response.json().catch(disconnected);
}

// Yields the data of each server-sent event. EventSource could send neither a body nor a key.
export async function* stream(path, body, signal) {
  const response = await request(path, { method: "POST", body: encode(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read().catch(disconnected)).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
}
