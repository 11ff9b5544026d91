// The client of the dashboard's API. The login is in sessionStorage and is sent only by this module, so there is no
// cookie that a page of another origin could use.

const LOGIN_KEY = "login";
const RETRY_DELAY_MS = 700;
const MAX_CONCURRENT_REQUESTS = { image: 2, model: 1, annotations: 1 };
const MAX_CACHED_IMAGES = 300;

const requestQueues = new Map();
const imageUrls = new Map();

export class UnauthorizedError extends Error {}

export function signIn(user, password) {
  const utf8Bytes = new TextEncoder().encode(`${user}:${password}`);
  sessionStorage.setItem(LOGIN_KEY, btoa(String.fromCodePoint(...utf8Bytes)));
}

export const hasLogin = () => Boolean(sessionStorage.getItem(LOGIN_KEY));

/** Send a POST request if there is a `body`, else a GET request. Status 429 is retried, and other errors throw. */
async function sendRequest(path, body) {
  const headers = { Authorization: `Basic ${sessionStorage.getItem(LOGIN_KEY)}`, "Content-Type": "application/json" };
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(`api/${path}`, { headers, ...options }).catch(() => {
    throw new Error("boxloop does not answer. Is `boxloop serve` running?");
  });
  if (response.ok) return response;
  if (response.status === 429) {
    await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    return sendRequest(path, body);
  }
  const { error } = await response.json().catch(() => ({})); // a reverse proxy responds with HTML
  const message = error ?? `The request failed with HTTP status ${response.status}.`;
  throw response.status === 401 ? new UnauthorizedError(message) : new Error(message);
}

export async function fetchJson(path, body) {
  const response = await sendRequest(path, body);
  return response.json();
}

/**
 * Call `request(path)` within the concurrency limit of its `kind` and project, so that an annotator's prediction never
 * waits behind the page's requests. A queue holds one promise chain for each concurrent request.
 */
export function enqueueRequest(kind, path, request) {
  const [, projectId] = path.split("/");
  const key = `${kind} ${projectId}`;
  if (!requestQueues.has(key)) requestQueues.set(key, Array(MAX_CONCURRENT_REQUESTS[kind]).fill(Promise.resolve()));
  const queue = requestQueues.get(key);
  const result = queue.shift().then(() => request(path));
  queue.push(result.catch(() => {}));
  return result;
}

async function fetchObjectUrl(path) {
  const response = await sendRequest(path);
  return URL.createObjectURL(await response.blob());
}

function evictOldestImage() {
  const [[path, url]] = imageUrls;
  imageUrls.delete(path);
  url.then(URL.revokeObjectURL, () => {});
}

/** Return a promise of the image's object URL. An `img` element cannot send the login itself. */
export function getImageUrl(path) {
  if (!imageUrls.has(path)) {
    const newUrl = enqueueRequest("image", path, fetchObjectUrl);
    imageUrls.set(path, newUrl);
    newUrl.catch(() => imageUrls.delete(path));
  }
  const url = imageUrls.get(path);
  if (imageUrls.size > MAX_CACHED_IMAGES) evictOldestImage();
  return url;
}
