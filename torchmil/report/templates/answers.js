// What the model said, and how firm and how right that was.
const $ = (id) => document.getElementById(id);
const { terms, colours, rule, thresholds, heat, sets, side, isFolder, items } = JSON.parse($("data").textContent);
const every = terms.map((_, t) => t);
const figures = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 6 });
const rgb = (colour) => `rgb(${colour})`;

// An address names an item, so that it holds in a later report with more of them. A repeated name gets a number.
const byKey = new Map();
for (const [i, item] of items.entries()) {
  item.key = byKey.has(item.name) ? `${item.name}~${i}` : item.name;
  byKey.set(item.key, i);
}

// Users' text only ever goes in as text nodes.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

// The confidence that a term needs: its threshold, or that of the strongest other class. Top-k has no such number.
function toBeat(item, t) {
  if (rule !== "likeliest") return rule === "thresholds" ? thresholds[t] : null;
  return Math.max(...item.scores.filter((_, other) => other !== t));
}

// A confidence and what it had to beat, with two decimals, or as many as tell them apart.
function figuresOf(item, t) {
  const pair = [item.scores[t], toBeat(item, t) ?? NaN];
  const digits = [2, 3, 4, 5, 6].find((count) => pair[0].toFixed(count) !== pair[1].toFixed(count)) ?? 2;
  return pair.map((value) => value.toFixed(digits));
}

// How firm a decision is: 0 is a toss-up, 1 is certain.
function margin(item, t) {
  if (rule === "top-k") return item.terms.includes(t) ? item.scores[t] : 1 - item.scores[t];
  const gap = item.scores[t] - toBeat(item, t);
  if (rule === "likeliest" || gap === 0) return Math.abs(gap);
  return gap > 0 ? gap / (1 - thresholds[t]) : -gap / thresholds[t]; // a share of the room on that side
}

function verdict(item, t) {
  const predicted = item.terms.includes(t);
  if (item.truth?.[t] === "1") return predicted ? "right" : "missed";
  if (item.truth?.[t] === "0" && predicted) return "wrong";
  return predicted ? "given" : "";
}

const isMistaken = (item, t) => ["wrong", "missed"].includes(verdict(item, t));

// How bad the worst mistake among some terms is, or null if there is none.
function fault(item, among) {
  if (item.noCall) return item.truth || item.trueAnswer ? 0 : null;
  if (rule === "outcome") return item.error || null;
  const wrong = among.filter((t) => isMistaken(item, t));
  return wrong.length ? Math.max(...wrong.map((t) => margin(item, t))) : null;
}

const byConfidence = (item) => (item.noCall ? [] : [...every]).sort((a, b) => item.scores[b] - item.scores[a]);

function swatch(t) {
  const element = make("span", "swatch");
  element.style.background = rgb(colours[t]);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Keep a path's stroke inside its twin, so that two terms which share a border each have a side of it.
let clips = 0;
function strokeInside(path, twin) {
  twin.id = `twin-${++clips}`;
  twin.setAttribute("clip-rule", "evenodd");
  path.setAttribute("clip-path", `url(#clip-${clips})`);
  return svg("clipPath", { id: `clip-${clips}` }, svg("use", { href: `#${twin.id}` }));
}

// The answer, the truth and the warnings, as paragraphs.
function statements(item) {
  const listed = (names) => names.join(", ") || "no term";
  const line = (label, text) => make("p", "", make("span", "quiet", `${label} `), text);
  const lines = [line("Predicted", item.noCall ? "no call" : item.answer ?? listed(item.terms.map((t) => terms[t])))];
  if (item.trueAnswer) lines.push(line("Observed", item.trueAnswer));
  for (const [label, text] of item.details ?? []) lines.push(line(label, text));
  if (/[01]/.test(item.truth ?? "")) lines.push(line("True", listed(terms.filter((_, t) => item.truth[t] === "1"))));
  if (sets && !item.noCall) lines.push(line(`${figures(100 * sets.coverage)}% set`, listed(sets.of[item.input])));
  if (item.trainedOn) lines.push(make("p", "quiet", "The model was trained on this one."));
  return [...lines, ...item.warnings.map((text) => make("p", "warning", text))];
}
