// Holds the conversation, and sends it with the form's settings to the server's own API.

import { Candidate, element, showAlternatives } from "./answer.js";

const ALTERNATIVES = 5;
const RAW_TOKENS = 256;
// A larger picture is shrunk, so that a few of them fit the server's limit on a body.
const PICTURE_BYTES = 500_000;
const PICTURE_SIDE = 1536;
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

const $ = (id) => document.getElementById(id);
let models = [];
let turns = [];
let picture = null;
let running = null;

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
    label.hidden = label.querySelector("input").disabled = !label.dataset.for.split(" ").includes(strategy());
  }
}

function showConstraint() {
  const kind = $("kind").value;
  $("constraint").hidden = !kind;
  $("constraint").value = EXAMPLES[kind] ?? "";
}

function showMode() {
  $("chat-fields").hidden = !$("chat").checked;
  $("tools").hidden = !$("tool-choice").value;
}

function jsonIn(id, what) {
  try {
    return JSON.parse($(id).value);
  } catch (error) {
    throw new Error(`${what} is not valid JSON: ${error.message}`);
  }
}

function constraintField() {
  const kind = $("kind").value;
  const text = $("constraint").value;
  if (kind === "choice") return { choice: text.split("\n").filter(Boolean) };
  if (kind === "schema") return { schema: jsonIn("constraint", "The schema") };
  return kind ? { [kind]: text } : {};
}

function settings() {
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  const sampling = { temperature: number("temperature"), seed: number("seed") };
  return {
    model: $("models").value || null,
    stream: true,
    stream_options: { include_usage: true },
    trace: true,
    max_tokens: number("max-tokens"),
    ...constraintField(),
    ...{
      greedy: { temperature: 0 },
      sample: { ...sampling, top_p: number("top-p"), n: number("samples") },
      beams: { beams: number("beams"), n: number("beams") },
      particles: { ...sampling, particles: number("particles") },
    }[strategy()],
  };
}

function request(earlier, question) {
  if (question?.raw) {
    const body = { ...settings(), prompt: question.text, logprobs: ALTERNATIVES };
    // The API stops free text at 16 tokens by default, which is too little to read.
    if (!$("kind").value) body.max_tokens ??= RAW_TOKENS;
    return ["v1/completions", body];
  }
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const toolChoice = $("tool-choice").value;
  const body = {
    ...settings(),
    messages: [...system, ...earlier.flatMap((turn) => turn.messages()), ...messagesOf(question)],
    reasoning: JSON.parse($("reasoning").value),
    ...(toolChoice && { tool_choice: toolChoice, tools: jsonIn("tools", "The list of tools") }),
    logprobs: true,
    top_logprobs: ALTERNATIVES,
  };
  return ["v1/chat/completions", body];
}

async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read.`);
  });
  const scale = Math.min(1, PICTURE_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(element("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  const exact = canvas.toDataURL("image/png");
  return exact.length <= PICTURE_BYTES ? exact : canvas.toDataURL("image/jpeg", 0.85);
}

const thumbnail = (src) => Object.assign(element("img"), { src, alt: "The attached picture" });

async function attach(file) {
  showError("");
  picture = file ? await readPicture(file).catch((error) => showError(error.message)) : null;
  $("preview").replaceChildren(...(picture ? [thumbnail(picture)] : []));
  $("detach").hidden = !picture;
  if (!picture) $("picture").value = "";
}

async function listModels() {
  const response = await fetch("v1/models", { headers: headers() }).catch(() => null);
  if (response?.status === 401) $("key-field").hidden = false;
  if (!response?.ok) return;
  models = (await response.json()).data.filter(({ task }) => task !== "embed" && task !== "rerank");
  const chosen = $("models").value || models.find(({ status }) => status !== "failed")?.id;
  $("models").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
  $("model-field").hidden = models.length < 2;
  showModel();
}

function showModel() {
  const model = models[$("models").selectedIndex];
  if (!model) return showError("This server has no model that writes text.");
  const details = model.status === "loaded" ? [model.backend, model.precision] : [model.status];
  $("model").textContent = [model.id, ...details].filter(Boolean).join(" · ");
  // Whether a model has a chat template is known only once it is loaded.
  const isRaw = model.chat === false;
  if (isRaw !== $("chat").disabled) Object.assign($("chat"), { checked: !isRaw, disabled: isRaw });
  showMode();
}

// The conversation

/** A turn that only hands back the results of calls has no question. */
function messagesOf(question) {
  if (!question) return [];
  const image = question.picture ? [{ type: "image_url", image_url: { url: question.picture } }] : [];
  return [{ role: "user", content: [...image, { type: "text", text: question.text }] }];
}

class Turn {
  candidates = [];
  chosen = 0;

  constructor(question) {
    this.question = question;
    this.strategy = strategy();
    this.grid = element("div", "candidates");
    this.view = element("div", "turn");
    if (question) {
      const asked = element("p", "question", question.text);
      if (question.picture) asked.prepend(thumbnail(question.picture));
      this.view.append(asked);
    }
    this.view.append(this.grid);
  }

  get calls() {
    return this.candidates[this.chosen]?.calls ?? [];
  }

  get tokenCount() {
    return this.candidates.reduce((sum, candidate) => sum + candidate.tokens.list.length, 0);
  }

  candidate(index) {
    if (!this.candidates[index]) {
      const titles = { greedy: "Greedy", sample: `Sample ${index + 1}`, beams: `Beam ${index + 1}`, particles: "Drawn" };
      const { card } = (this.candidates[index] = new Candidate(titles[this.strategy]));
      card.style.order = index;
      for (const kind of ["click", "focusin"]) card.addEventListener(kind, () => this.choose(index));
      this.grid.append(card);
      this.choose(this.chosen);
    }
    return this.candidates[index];
  }

  /** The conversation goes on from this candidate. */
  choose(index) {
    this.chosen = index;
    this.candidates.forEach(({ card }, at) => card.classList.toggle("kept", at === index));
    showButtons();
  }

  messages() {
    const answer = this.candidates[this.chosen];
    return answer && !this.question?.raw ? [...messagesOf(this.question), ...answer.messages()] : [];
  }
}

function showTurns() {
  $("turns").replaceChildren(...turns.map((turn) => turn.view));
  for (const turn of turns) turn.view.classList.toggle("past", turn !== turns.at(-1));
  $("hint").hidden = turns.length > 0;
  showButtons();
}

function showButtons() {
  $("generate").disabled = Boolean(running);
  $("stop").disabled = !running;
  $("again").disabled = $("clear").disabled = Boolean(running) || !turns.length;
  $("results").hidden = Boolean(running) || !turns.at(-1)?.calls.length;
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

/** The conversation changes only once the server has taken the request. */
async function answer(earlier, question, signal) {
  const [url, body] = request(earlier, question);
  const turn = new Turn(question);
  const started = performance.now();
  const response = await fetch(url, { method: "POST", headers: headers(), body: JSON.stringify(body), signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  turns = [...earlier, turn];
  showTurns();
  turn.view.scrollIntoView({ block: "nearest" });
  if (picture && picture === question?.picture) attach(null);
  let first = null;
  for await (const event of eventsOf(response)) {
    if (event.error) throw new Error(event.error.message);
    for (const choice of event.choices) turn.candidate(choice.index).add(choice);
    const seconds = (performance.now() - started) / 1000;
    first ??= seconds;
    showFigures(event.stats ? finalFigures(event, "seed" in body) : speed(turn.tokenCount, seconds, first));
  }
}

async function run(earlier, question) {
  if (running) return;
  running = new AbortController();
  showButtons();
  showError("");
  try {
    await answer(earlier, question, running.signal);
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  }
  running = null;
  showButtons();
  if (models.length > 1) listModels();
}

$("request").addEventListener("submit", (event) => {
  event.preventDefault();
  const raw = !$("chat").checked;
  run(turns, { text: $("prompt").value, picture: raw ? null : picture, raw });
  $("prompt").select(); // Typing replaces it, and a refused one is not lost.
});
$("request").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("request").requestSubmit();
});
$("again").addEventListener("click", () => run(turns.slice(0, -1), turns.at(-1).question));
$("results").addEventListener("click", () => run(turns, null));
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  turns = [];
  showTurns();
});
$("picture").addEventListener("change", () => attach($("picture").files[0]));
$("prompt").addEventListener("paste", ({ clipboardData: { files } }) => files.length && attach(files[0]));
$("detach").addEventListener("click", () => attach(null));
$("chat").addEventListener("change", showMode);
$("tool-choice").addEventListener("change", showMode);
$("strategy").addEventListener("change", showStrategy);
$("kind").addEventListener("change", showConstraint);
$("constraint").addEventListener("input", () => (EXAMPLES[$("kind").value] = $("constraint").value));
$("key").addEventListener("change", listModels);
$("models").addEventListener("change", showModel);
for (const kind of ["mouseover", "focusin"]) {
  document.addEventListener(kind, ({ target }) => showAlternatives($("alternatives"), target));
}
showStrategy();
showConstraint();
showMode();
listModels();
