"use strict";
// The status page's form for sending a text or an image to a model. It uses status.js's helpers.

const SHOWN_NUMBERS = 8;
const SHOWN_LABELS = 5;
const form = document.querySelector("#try form");
const fields = form.elements;
let tasks = new Map();

function showFields() {
  const task = tasks.get(fields.model.value);
  if (!task) return;
  fields.query.parentNode.hidden = task.method !== "rerank";
  fields.text.parentNode.hidden = !task.takes_text;
  fields.image.parentNode.hidden = !task.takes_images;
  fields.text.previousElementSibling.textContent = task.method === "rerank" ? "Texts, one to a line" : "Text";
}

// Called at each poll.
function offerModels(models) {
  tasks = new Map(models.filter((model) => model.task).map((model) => [model.name, model.task]));
  document.getElementById("try").hidden = !tasks.size;
  const chosen = fields.model.value;
  update(fields.model, [...tasks.keys()].map((name) => new Option(name, name)));
  if (tasks.has(chosen)) fields.model.value = chosen;
  showFields();
}

function bodyFor(task) {
  const file = fields.image.files[0];
  if (task.takes_images && (file || !task.takes_text)) return file;
  if (task.method !== "rerank") return JSON.stringify({ inputs: fields.text.value });
  const texts = fields.text.value.split("\n").filter((line) => line.trim());
  return JSON.stringify({ query: fields.query.value, texts, return_text: true });
}

function answerOf(method, reply) {
  const scored = (heading, items, name) =>
    table([heading, "Score"], items.map((item) => [name(item), rounded(item.score)]));
  if (method === "rerank") return scored("Text", reply, (item) => text(item.text));
  if (method === "classify") return scored("Label", reply.flat().slice(0, SHOWN_LABELS), (item) => text(item.label));
  if (method === "tag") return scored("Span", reply, (item) => [text(item.word), " ", text(item.entity_group, "label")]);
  return element("p", "", `${reply[0].length} numbers: ${reply[0].slice(0, SHOWN_NUMBERS).map(rounded).join(", ")} …`);
}

async function send() {
  const model = fields.model.value;
  const task = tasks.get(model);
  const body = bodyFor(task);
  if (!body) throw new Error("Choose an image first.");
  const started = performance.now();
  const response = await fetch(`models/${encodeURIComponent(model)}`, { method: "POST", body });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error);
  const cut = response.headers.has("Torchd-Truncated") ? " The text was too long, and was cut." : "";
  const time = duration((performance.now() - started) / 1000);
  return [
    element("p", "quiet", `Version ${response.headers.get("Torchd-Version")} answered in ${time}.${cut}`),
    answerOf(task.method, reply),
  ];
}

fields.model.addEventListener("change", showFields);
// A model such as CLIP takes either, so the one that was given last counts.
fields.text.addEventListener("input", () => (fields.image.value = ""));
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const shown = await send().catch((error) => [element("p", "problem", text(error.message))]);
  document.getElementById("answer").replaceChildren(...shown);
});
