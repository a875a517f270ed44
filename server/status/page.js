"use strict";
// Everything that the daemon sends is shown through text nodes, and never parsed as markup.

const POLL_MS = 1000;
const MAX_POINTS = 120;
const MIN_POINTS = 20;

const points = [];
let previous = null;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child !== null));
  return node;
}

// Isolated, so that right-to-left text cannot reorder what is around it.
const text = (value, className = "") => element("bdi", className, value);
const badge = (word) => element("span", `badge ${word}`, word);
const quiet = (words) => element("span", "quiet", words);

function table(headings, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", ...[cell].flat())));
  return element("table", "", row("th", headings), ...rows.map((cells) => row("td", cells)));
}

// Leaves alone what has not changed, so that its text can be selected.
function update(parent, children) {
  if (parent.childNodes.length !== children.length) return parent.replaceChildren(...children);
  children.forEach((child, i) => {
    const old = parent.childNodes[i];
    if (child.nodeType === Node.ELEMENT_NODE && old.cloneNode().isEqualNode(child.cloneNode())) {
      update(old, [...child.childNodes]);
    } else if (!old.isEqualNode(child)) {
      old.replaceWith(child);
    }
  });
}

const rounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const perSecond = (rate) => `${rounded(rate)}/s`;
const duration = (seconds) => (seconds < 1 ? `${rounded(seconds * 1000)} ms` : `${rounded(seconds)} s`);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, Math.abs(bytes))) / 10));
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function when(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return (isToday ? "" : `${date.toLocaleDateString("en-CA")} `) + date.toLocaleTimeString("en-GB");
}

// What some models did since the last poll.
function activity(models, data) {
  const counts = [...data.latency_bounds, Infinity].map(() => 0);
  let seconds = 0;
  for (const model of models) {
    const before = previous?.models.find((old) => old.name === model.name);
    if (!before || before.requests > model.requests) continue;
    seconds += model.seconds - before.seconds;
    counts.forEach((_, i) => (counts[i] += model.counts_up_to[i] - before.counts_up_to[i]));
  }
  const requests = counts.at(-1);
  if (!requests) return { rate: 0, mean: null, p99: null };
  // As Prometheus does it: in a straight line within the bucket.
  const bucket = counts.findIndex((count) => count >= 0.99 * requests);
  const low = data.latency_bounds[bucket - 1] ?? 0;
  const high = data.latency_bounds[bucket] ?? low;
  const below = counts[bucket - 1] ?? 0;
  const p99 = low + ((high - low) * (0.99 * requests - below)) / (counts[bucket] - below);
  return { rate: requests / (data.time - previous.time), mean: seconds / requests, p99 };
}

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// `series` names one or two members of the points, each with its word for the legend.
function plot(id, format, series) {
  const keys = Object.keys(series);
  const peak = Math.max(0, ...points.flatMap((point) => keys.map((key) => point[key] ?? 0)));
  const width = Math.max(MIN_POINTS, points.length) - 1;
  const svg = shape("svg", { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", "aria-hidden": true });
  const legend = [];
  keys.forEach((key, index) => {
    const colour = index ? "second" : "first";
    const line = points
      .map((point, i) => [width + 1 - points.length + i, point[key]])
      .filter(([, value]) => value !== null)
      .map(([x, value]) => [x, 98 - (peak ? (90 * value) / peak : 0)]);
    legend.push(element("span", `pair ${colour}`, series[key]));
    if (!line.length) return;
    const area = [[line[0][0], 100], ...line, [line.at(-1)[0], 100]];
    if (!index) svg.append(shape("polygon", { class: colour, points: area.join(" ") }));
    svg.append(shape("polyline", { class: colour, points: line.join(" ") }));
  });
  const figure = document.getElementById(id);
  const latest = points.at(-1)[keys[0]];
  figure.querySelector("b").textContent = latest === null ? "–" : format(latest);
  figure.querySelector("div").replaceChildren(svg);
  update(figure.querySelector("p"), [...legend, element("span", "", `peak ${format(peak)}`)]);
}

// What it gets of the requests that name no version.
function routing(version) {
  if (version.copied_percent) return quiet(`copies of ${version.copied_percent}%`);
  if (version.percent) return `${rounded(version.percent)}%`;
  return quiet(version.requests === undefined ? "" : "by name");
}

// Each version's part of all the model's requests since the last poll; empty if there were none.
function shares(model) {
  const before = previous?.models.find((old) => old.name === model.name)?.versions ?? [];
  const counts = model.versions.map(({ number, requests }) =>
    Math.max(0, (requests ?? 0) - (before.find((old) => old.number === number)?.requests ?? 0)),
  );
  const total = counts.reduce((sum, count) => sum + count, 0);
  return before.length && total ? counts.map((count) => count / total) : [];
}

function traffic(share) {
  if (share === undefined) return quiet("idle");
  const bar = element("progress");
  bar.value = share;
  return [bar, `${Math.round(100 * share)}%`];
}

function versionRow(version, share) {
  const isInMemory = version.requests !== undefined;
  const hidden = version.metadata_keys - version.metadata.length;
  return [
    [`${version.number} `, badge(version.role), ...version.labels.map((label) => text(label, "label"))],
    routing(version),
    isInMemory ? traffic(share) : "",
    !isInMemory ? "" : [
      version.requests.toLocaleString("en"),
      version.errors ? element("div", "problem", `${version.errors.toLocaleString("en")} failed`) : null,
    ],
    isInMemory ? size(version.weight_bytes) : "",
    [`${when(version.created)} `, quiet(version.origin)],
    [
      ...version.metadata.map(([key, value]) => element("span", "pair", text(key, "quiet"), " ", text(value))),
      hidden ? quiet(`and ${hidden} more`) : null,
      version.message ? element("div", "", element("q", "", text(version.message))) : null,
    ],
  ];
}

function modelCard(model, data) {
  const { rate, mean } = activity([model], data);
  const parts = shares(model);
  const rows = model.versions.map((version, i) => versionRow(version, parts[i]));
  const hidden = model.version_count - model.versions.length;
  const totals = mean === null ? "" : `${perSecond(rate)}, mean ${duration(mean)}`;
  const headings = ["Version", "Routed", "Traffic now", "Requests", "Weights", "Made", "Metadata"];
  return element(
    "article",
    "",
    element(
      "div",
      "title",
      element("h3", "", text(model.name)),
      badge(model.state),
      model.held ? badge("held") : null,
      element("span", "totals quiet", totals),
    ),
    model.problem ? element("p", "problem", text(model.problem)) : null,
    rows.length ? table(headings, rows) : null,
    hidden > 0 ? element("p", "quiet", `and ${hidden} more in the store`) : null,
  );
}

function eventList(events) {
  if (!events) return quiet("Events are shown only where admin calls are allowed.");
  if (!events.length) return quiet("None yet.");
  const rows = events.map((event) => [
    when(event.time),
    text(event.model),
    element("span", event.action === "refused" || event.action === "auto-rollback" ? "problem" : "", event.action),
    [text(event.detail), " ", event.message ? element("q", "quiet", text(event.message)) : null],
  ]);
  return table(["Time", "Model", "Action", "What happened"], rows);
}

function showHealth(words, className) {
  const health = document.getElementById("health");
  if (health.textContent !== words) health.textContent = words;
  health.className = `badge ${className}`;
  document.body.classList.toggle("stale", className === "down");
}

function show(data) {
  const weights = Object.fromEntries(data.memory).weights;
  const recent = previous ? activity(data.models, data) : { rate: null, mean: null, p99: null };
  points.push({ ...recent, resident: data.resident_bytes, weights });
  if (points.length > MAX_POINTS) points.shift();
  plot("rate", perSecond, { rate: "all models" });
  plot("latency", duration, { mean: "mean", p99: "p99" });
  plot("memory", size, { resident: "resident", weights: "weights" });

  document.getElementById("release").textContent = data.version;
  showHealth(data.ready ? "ready" : "not ready", data.ready ? "ready" : "loading");
  const cards = data.models.map((model) => modelCard(model, data));
  update(document.getElementById("models"), cards.length ? cards : [element("article", "", quiet("None yet."))]);
  offerModels(data.models);
  update(document.getElementById("events"), [element("article", "", eventList(data.events))]);
  previous = data;
}

async function poll() {
  const data = await fetch("status.json", { signal: AbortSignal.timeout(10 * POLL_MS) })
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
  setTimeout(poll, POLL_MS);
  if (data) return show(data);
  previous = null;
  showHealth("unreachable", "down");
}

poll();
