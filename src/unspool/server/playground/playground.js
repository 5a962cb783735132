// Sends the form to the server's own API and shows the stream. Text enters the page only through textContent.

const ALTERNATIVES = 5;
const EXAMPLES = {
  schema: `{
  "type": "object",
  "properties": {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "city": {"type": "string"}
  },
  "required": ["name", "age", "city"],
  "additionalProperties": false
}`,
  regex: "[A-Z][a-z]+ is [0-9]{1,3} years old\\.",
  choice: "Lisbon\nPorto\nMadrid",
  grammar: 'start: "She lives in " CITY "."\nCITY: /[A-Z][a-z]+/',
};
const ENDINGS = { stop: "finished", length: "cut off at the limit", closed: "closed early to fit the limit" };

const $ = (id) => document.getElementById(id);
const tokenOf = new WeakMap();
let running = null;

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function headers() {
  const key = $("key").value.trim();
  return { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

// The form

const strategy = () => $("request").elements.strategy.value;

function showStrategy() {
  for (const label of document.querySelectorAll("[data-for]")) {
    label.hidden = label.querySelector("input").disabled = label.dataset.for !== strategy();
  }
}

function showConstraint() {
  const kind = $("kind").value;
  $("constraint").hidden = !kind;
  $("constraint").value = EXAMPLES[kind] ?? "";
}

function constraintField() {
  const kind = $("kind").value;
  const text = $("constraint").value;
  if (kind === "choice") return { choice: text.split("\n").filter(Boolean) };
  if (kind !== "schema") return kind ? { [kind]: text } : {};
  try {
    return { schema: JSON.parse(text) };
  } catch (error) {
    throw new Error(`The schema is not valid JSON: ${error.message}`);
  }
}

function request() {
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  const body = {
    stream: true,
    stream_options: { include_usage: true },
    trace: true,
    max_tokens: number("max-tokens"),
    ...constraintField(),
    ...{
      greedy: { temperature: 0 },
      sample: { temperature: number("temperature"), top_p: number("top-p"), n: number("samples"), seed: number("seed") },
      beams: { beams: number("beams"), n: number("beams") },
    }[strategy()],
  };
  const prompt = $("prompt").value;
  if (!$("chat").checked) return ["v1/completions", { ...body, prompt, logprobs: ALTERNATIVES }];
  const messages = [{ role: "user", content: prompt }];
  return ["v1/chat/completions", { ...body, messages, logprobs: true, top_logprobs: ALTERNATIVES }];
}

async function showModel() {
  const response = await fetch("v1/models", { headers: headers() });
  if (response.status === 401) $("key-field").hidden = false;
  if (!response.ok) return;
  const [model] = (await response.json()).data;
  $("model").textContent = [model.id, model.backend, model.precision].filter(Boolean).join(" · ");
  if (!model.chat) Object.assign($("chat"), { checked: false, disabled: true });
}

// The stream

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The server ended the stream early.");
}

function bytesOf(name) {
  if (/^bytes:(\\x[0-9a-f]{2})+$/.test(name)) return name.split("\\x").slice(1).map((pair) => parseInt(pair, 16));
  return new TextEncoder().encode(name);
}

/** The new tokens of a choice, from either endpoint's shape of log-probabilities. */
function tokensOf({ logprobs, trace }) {
  if (!logprobs) return [];
  const entries =
    logprobs.content ??
    logprobs.tokens.map((token, at) => ({
      token,
      logprob: logprobs.token_logprobs[at],
      top_logprobs: Object.entries(logprobs.top_logprobs[at]).map(([token, logprob]) => ({ token, logprob })),
    }));
  return entries.map((entry, at) => ({ ...entry, source: trace[at].source }));
}

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;

class Candidate {
  constructor(title, order) {
    this.title = title;
    this.heading = element("h2", "", title);
    this.text = element("div", "text");
    // One character may take several tokens; it shows on the last of them.
    this.decoder = new TextDecoder();
    const card = element("article", "candidate");
    card.style.order = order;
    card.append(this.heading, this.text);
    $("candidates").append(card);
  }

  add(token) {
    const text = this.decoder.decode(Uint8Array.from(token.bytes ?? bytesOf(token.token)), { stream: true });
    const span = element("span", "token", text);
    span.classList.toggle("forced", token.source === "forced");
    span.classList.toggle("drafted", token.source === "drafted");
    span.classList.toggle("line-break", text.startsWith("\n"));
    span.style.setProperty("--probability", percent(token.logprob));
    span.tabIndex = 0;
    tokenOf.set(span, token);
    this.text.append(span);
  }

  finish(choice) {
    this.text.lastChild?.append(this.decoder.decode());
    const score = choice.rank_score === undefined ? null : `score ${choice.rank_score.toFixed(3)}`;
    const ending = ENDINGS[choice.closed ? "closed" : choice.finish_reason];
    this.heading.textContent = [this.title, score, ending].filter(Boolean).join(" · ");
  }
}

function showFigures(figures) {
  const items = Object.entries(figures).map(([name, value]) => {
    const item = element("div");
    item.append(element("dt", "", name), element("dd", "", value));
    return item;
  });
  $("figures").replaceChildren(...items);
}

function speed(tokens, seconds, secondsToFirst) {
  return {
    "tokens": tokens,
    "tokens a second": (tokens / seconds).toFixed(0),
    "first token": `${(1000 * secondsToFirst).toFixed(0)} ms`,
  };
}

function finalFigures({ usage, stats, seed }, sampled) {
  return {
    ...speed(usage.completion_tokens, stats.seconds, stats.seconds_to_first_token ?? stats.seconds),
    "model calls": stats.model_calls,
    "forced": stats.forced_tokens,
    "drafts accepted": `${stats.accepted_tokens} of ${stats.drafted_tokens}`,
    ...(sampled && { seed }),
  };
}

async function generate(signal) {
  const [url, body] = request();
  const chosen = strategy();
  const started = performance.now();
  const response = await fetch(url, { method: "POST", headers: headers(), body: JSON.stringify(body), signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  $("candidates").replaceChildren();
  const title = (index) => ({ greedy: "Greedy", sample: `Sample ${index + 1}`, beams: `Beam ${index + 1}` })[chosen];
  const candidates = [];
  let count = 0;
  let first = null;
  for await (const event of eventsOf(response)) {
    if (event.error) throw new Error(event.error.message);
    for (const choice of event.choices) {
      const candidate = (candidates[choice.index] ??= new Candidate(title(choice.index), choice.index));
      for (const token of tokensOf(choice)) {
        candidate.add(token);
        count += 1;
      }
      if (choice.finish_reason) candidate.finish(choice);
    }
    const seconds = (performance.now() - started) / 1000;
    first ??= seconds;
    showFigures(event.stats ? finalFigures(event, chosen === "sample") : speed(count, seconds, first));
  }
}

async function submit(event) {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  [$("generate").disabled, $("stop").disabled] = [true, false];
  showError("");
  try {
    await generate(running.signal);
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  }
  running = null;
  [$("generate").disabled, $("stop").disabled] = [false, true];
}

// The alternatives

function showAlternatives({ target }) {
  const token = tokenOf.get(target);
  const box = $("alternatives");
  box.hidden = !token;
  if (!token) return;
  const others = token.top_logprobs.filter((other) => other.token !== token.token);
  const rows = [token, ...others].sort((a, b) => b.logprob - a.logprob).map((entry) => {
    const row = element("div", entry === token ? "alternative chosen" : "alternative");
    const visible = entry.token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
    row.append(element("span", "", visible), element("span", "", percent(entry.logprob)));
    row.style.setProperty("--probability", percent(entry.logprob));
    return row;
  });
  const origin = { forced: "Forced by the constraint", drafted: "Drafted and accepted" }[token.source] ?? "Chosen";
  box.replaceChildren(element("p", "", origin), ...rows);
  const place = target.getBoundingClientRect();
  const fitsBelow = place.bottom + box.offsetHeight + 12 < innerHeight;
  box.style.left = `${Math.max(4, Math.min(place.left, innerWidth - box.offsetWidth - 20))}px`;
  box.style.top = `${fitsBelow ? place.bottom + 6 : place.top - box.offsetHeight - 6}px`;
}

$("request").addEventListener("submit", submit);
$("request").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("request").requestSubmit();
});
$("stop").addEventListener("click", () => running?.abort());
$("strategy").addEventListener("change", showStrategy);
$("kind").addEventListener("change", showConstraint);
$("constraint").addEventListener("input", () => (EXAMPLES[$("kind").value] = $("constraint").value));
$("key").addEventListener("change", showModel);
document.addEventListener("mouseover", showAlternatives);
document.addEventListener("focusin", showAlternatives);
showStrategy();
showConstraint();
showModel();
