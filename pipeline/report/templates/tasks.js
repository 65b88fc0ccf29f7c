"use strict";
// The task table. What it shows is decided by the address alone, so Back, reloading and bookmarks all work.
// Only one page of rows is ever in the document, and all text goes in as text.
const PAGE_SIZE = 100;
const SIGNS = { error: "!", excluded: "–", rescued: "↑", lost: "↓", resolved: "✓", unresolved: "✗" };
const MISTAKES = { any_false_accept: "false accept", any_false_reject: "false reject" };
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const tagSets = data.tagSets.map((tags) => new Set(tags));
const modelLabels = new Map(data.models);

const rows = data.rows.map(([task, model, tier, labels, cost, seconds, remark, listed]) => {
  const trials = listed.map(([number, tags, page]) => ({ number, tags: tagSets[tags], page }));
  const [scored, first, passed] = ["scored", "first_passes", "resolved"]
    .map((tag) => trials.filter((trial) => trial.tags.has(tag)).length);
  return { task, model: data.models[model][0], tier, labels, cost, seconds, remark, trials, scored, first, passed };
});
const rates = new Map(data.models.map(([name]) => [name, new Map()]));
for (const row of rows) if (row.scored) rates.get(row.model).set(row.task, row.passed / row.scored);
const rate = (model, task) => rates.get(model)?.get(task);
const isShared = (task) => data.models.every(([name]) => rate(name, task) !== undefined);

let state = new URLSearchParams();
let pagesMissing = false;
let leftAt = 0; // how far down the report was when a trial's page took its place

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Filters

const FILTERS = {
  search: (row, text) => [row.task, modelLabels.get(row.model), row.remark]
    .some((own) => own.toLowerCase().includes(text.trim().toLowerCase())),
  model: (row, name) => row.model === name,
  tier: (row, name) => data.tiers[row.tier] === name,
  with: (row, tag) => row.trials.some((trial) => trial.tags.has(tag)),
  task: (row, id) => row.task === id,
  better: (row, name) => [name, state.get("worse")].includes(row.model)
    && rate(name, row.task) > rate(state.get("worse"), row.task),
  shared: (row) => isShared(row.task),
  alone: (row, name) => row.model === name && row.scored && !isShared(row.task),
  ...Object.fromEntries(data.labelKeys.map((key, n) => [`label.${key}`, (row, value) => row.labels[n] === value])),
};
// Those that only a link sets have no control, so they are put in words.
const LIMITS = {
  task: (id) => `Only ${id}.`,
  better: (name) => `Only where ${name} passes more often than ${state.get("worse")}.`,
  shared: () => "Only tasks that both scored.",
  alone: (name) => `Only tasks that ${name} alone scored.`,
};
const controls = new Map([["search", byId("search")]]);

function addChoice(key, title, options) {
  if (options.length < 2) return;
  const select = Object.assign(element("select"), { id: key, autocomplete: "off" });
  for (const [value, text] of [["", "Any"], ...options]) select.add(new Option(text, value));
  byId("filters").appendChild(element("label", `${title} `)).append(select);
  controls.set(key, select);
}

// Columns

function badge({ number, tags, page }) {
  const story = Object.keys(SIGNS).find((tag) => tags.has(tag));
  const mistakes = Object.keys(MISTAKES).filter((tag) => tags.has(tag)).map((tag) => MISTAKES[tag]);
  const opens = page && !pagesMissing;
  const mark = element(opens ? "a" : "span", SIGNS[story] + (mistakes.length ? "*" : ""), `badge ${story}`);
  mark.classList.toggle("other", state.has("with") && !tags.has(state.get("with")));
  if (!opens) mark.setAttribute("role", "img");
  else if (data.pages.folder) mark.href = `${data.pages.folder}/${page}.html?${state}`;
  else mark.href = `#${new URLSearchParams([...state, ["trial", page]])}`;
  mark.title = [`Trial ${number}: ${story}`, ...mistakes].join(", ");
  mark.setAttribute("aria-label", mark.title);
  return mark;
}

function remark(row) {
  if (row.remark.length <= 120) return row.remark;
  const whole = element("details");
  whole.append(element("summary", `${row.remark.slice(0, 80)}…`), row.remark);
  return whole;
}

function lead(row) {
  const others = state.has("better") ? [state.get("better"), state.get("worse")] : [...rates.keys()];
  const theirs = others.filter((name) => name !== row.model).map((name) => rate(name, row.task))
    .filter((known) => known !== undefined);
  return row.scored && theirs.length ? row.passed / row.scored - Math.max(...theirs) : null;
}

const words = (id, title, show, key = show) => ({ id, title, text: true, key, show });
const passes = (id, title) => ({
  id,
  title,
  key: (row) => (row.scored ? row[id] / row.scored : null),
  show: (row) => (row.scored ? `${row[id]}/${row.scored}` : "n/a"),
});
const amount = (id, title, format, key = (row) => row[id], unknown = "unknown") => ({
  id,
  title,
  key,
  show: (row) => (key(row) !== null ? format(key(row)) : row.scored ? unknown : "n/a"),
});
const dollars = (cost) =>
  (cost > 0 && cost < 0.0001 ? "<$0.0001" : `$${cost.toFixed(cost > 0 && cost < 1 ? 4 : 2)}`);
const points = (change) => `${change > 0 ? "+" : ""}${Math.round(100 * change)}`;
const several = data.models.length > 1;
const columns = [
  words("task", "Task", (row) => row.task),
  several && words("model", "Model", (row) => modelLabels.get(row.model)),
  words("trials", "Trials", (row) => row.trials.map(badge), (row) => row.trials.length),
  passes("first", "First claim"),
  passes("passed", "Submitted"),
  several && amount("lead", "Lead, points", points, lead, "n/a"),
  words("tier", "Tier", (row) => data.tiers[row.tier], (row) => row.tier),
  amount("cost", "Cost a trial", dollars),
  amount("seconds", "Time a trial", (seconds) => `${seconds.toFixed(1)} s`),
  words("remark", "Remarks", remark, (row) => row.remark),
].filter(Boolean);

// Drawing

function matchingRows() {
  const tests = [...state].filter(([key]) => Object.hasOwn(FILTERS, key));
  const found = rows.filter((row) => tests.every(([key, value]) => FILTERS[key](row, value)));
  const column = columns.find(({ id }) => id === state.get("sort"));
  if (!column) return found;
  const sign = state.has("descending") ? -1 : 1;
  return found.map((row) => [column.key(row), row])
    .sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : sign * ((a > b) - (a < b))))
    .map(([, row]) => row); // unknown goes last either way
}

function line(row) {
  const drawn = element("tr");
  for (const column of columns) {
    const cell = drawn.appendChild(element("td", "", `${column.id}${column.text ? " text" : ""}`));
    cell.dataset.title = column.title;
    cell.append(...[column.show(row)].flat().filter(Boolean));
    if (["model", "tier"].includes(column.id)) cell.title = cell.textContent; // a long name is cut short
  }
  return drawn;
}

function drawTable() {
  const found = matchingRows();
  const pages = Math.max(1, Math.ceil(found.length / PAGE_SIZE));
  const page = Math.min(Math.max(parseInt(state.get("page"), 10) || 1, 1), pages);
  byId("task-table").tBodies[0].replaceChildren(...found.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE).map(line));

  const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
  const trials = found.flatMap((row) => row.trials)
    .filter(({ tags }) => !state.has("with") || tags.has(state.get("with")));
  const tasks = new Set(found.map((row) => row.task));
  byId("shown").textContent =
    found.length ? `${count(trials.length, "trial")} of ${count(tasks.size, "task")}.` : "No task matches.";
  byId("limits").textContent =
    Object.keys(LIMITS).filter((key) => state.has(key)).map((key) => LIMITS[key](state.get(key))).join(" ");
  byId("clear").hidden = !Object.keys(FILTERS).some((key) => state.has(key));
  byId("page").textContent = `Page ${page} of ${pages}`;
  for (const [id, target] of [["previous", page - 1], ["next", page + 1]]) {
    Object.assign(byId(id), { disabled: target < 1 || target > pages, value: target });
  }
  for (const [key, control] of controls) control.value = state.get(key) ?? "";
  for (const { id, heading } of columns) {
    const order = state.has("descending") ? "descending" : "ascending";
    heading.setAttribute("aria-sort", id === state.get("sort") ? order : "none");
  }
}

// A page that is one file holds each trial's page, compressed. Its text was escaped when it was written.
async function drawTrial(name) {
  const bytes = Uint8Array.from(atob(data.pages.embedded[name]), (char) => char.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  byId("trial").innerHTML = await new Response(unpacked).text();
  leadBack(`${state}`);
  scrollTo(0, 0);
}

function readAddress() {
  state = new URLSearchParams(location.hash.slice(1));
  const trial = state.get("trial");
  const isOpen = Object.hasOwn(data.pages?.embedded ?? {}, trial);
  for (const key of ["trial", "tasks"]) state.delete(key);
  const wasOpen = byId("report").hidden;
  if (!wasOpen) leftAt = scrollY;
  byId("report").hidden = isOpen;
  byId("trial").hidden = !isOpen;
  byId("trial").replaceChildren();
  if (isOpen) drawTrial(trial);
  else drawTable();
  if (wasOpen && !isOpen) scrollTo(0, leftAt);
}

function change(values) {
  for (const [key, value] of Object.entries({ page: "", ...values })) {
    if (value) state.set(key, value);
    else state.delete(key);
  }
  history.replaceState(null, "", `#${`${state}` || "tasks"}`);
  drawTable();
}

// Setting up

const distinct = (values) => [...new Set(values)].sort().map((value) => [value, value]);
const titled = (key) => (key === "repo" ? "Repository" : key[0].toUpperCase() + key.slice(1));
const present = new Set(data.tagSets.flat());
addChoice("model", "Model", data.models);
addChoice("tier", "Tier", data.tiers.map((tier) => [tier, tier]));
data.labelKeys.forEach((key, n) =>
  addChoice(`label.${key}`, titled(key), distinct(rows.map((row) => row.labels[n]))));
addChoice("with", "With a trial that", [
  ...data.tags.filter(([tag]) => present.delete(tag)),
  ...distinct(present).map(([tag]) => [tag, `has the outcome ${tag}`]),
]);
for (const [key, control] of controls) control.addEventListener("input", () => change({ [key]: control.value }));
for (const column of columns) {
  column.heading = byId("task-table").tHead.rows[0].appendChild(element("th", "", column.text ? "text" : ""));
  column.heading.scope = "col";
  column.heading.appendChild(element("button", column.title)).addEventListener("click", () => {
    const isAscending = state.get("sort") === column.id && !state.has("descending");
    change({ sort: column.id, descending: isAscending && "yes" });
  });
}
for (const id of ["previous", "next"]) {
  byId(id).addEventListener("click", () => {
    change({ page: byId(id).value });
    byId("tasks").scrollIntoView();
  });
}
for (const [story, sign] of Object.entries(SIGNS).reverse()) {
  byId("legend").append(element("span", sign, `badge ${story}`), ` ${story}\u2003`);
}
byId("legend").append("* the critic and the hidden tests disagreed on a claim.");
if (several) byId("legend").append(" The lead is over the best of the other models on that task.");

document.addEventListener("click", (event) => {
  const link = event.target.closest("a.count, #trial a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const leadsToTable = link.matches("#back, .count");
  if (leadsToTable) {
    history.pushState(null, "", link.hash);
    readAddress();
  }
  byId(leadsToTable ? "tasks" : link.hash.slice(1)).scrollIntoView();
});
addEventListener("hashchange", readAddress);

if (data.pages?.marker) {
  const marker = Object.assign(new Image(), { src: `${data.pages.folder}/${data.pages.marker}` });
  marker.addEventListener("error", () => {
    pagesMissing = true;
    byId("alone").querySelector("code").textContent = decodeURIComponent(data.pages.folder);
    byId("alone").hidden = false;
    drawTable();
  });
}
readAddress();
if (location.hash && performance.getEntriesByType("navigation")[0]?.type === "navigate") {
  byId("tasks").scrollIntoView();
}
