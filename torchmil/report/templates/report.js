"use strict";
const { terms, rule, thresholds, heat, items } = JSON.parse(document.getElementById("data").textContent);
const PAGE = 24;
const $ = (id) => document.getElementById(id);
const every = terms.map((_, t) => t);
let tab = "images";
let page = 0;

// Users' text only ever goes in as text nodes.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function picture(kind, data) {
  return Object.assign(new Image(), { alt: "", src: `data:image/${kind};base64,${data}` });
}

// The confidence that a term needs: its threshold, or that of the strongest other class. Top-k has no such number.
function toBeat(item, t) {
  if (rule !== "likeliest") return rule === "thresholds" ? thresholds[t] : null;
  const [best] = item.terms;
  return t === best ? Math.max(...item.scores.filter((_, other) => other !== t)) : item.scores[best];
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
  return predicted ? "" : "not predicted";
}

const isMistake = (item, t) => ["wrong", "missed"].includes(verdict(item, t));

function heatColour(score) {
  const at = Math.min(score * (heat.length - 1), heat.length - 1.0001);
  const low = Math.floor(at);
  return heat[low].map((value, c) => value + (at - low) * (heat[low + 1][c] - value));
}

async function paint(canvas, item, t) {
  const layers = [picture("png", item.regions), picture("jpeg", item.picture)];
  await Promise.all(layers.map((layer) => layer.decode()));
  Object.assign(canvas, { width: layers[0].width, height: layers[0].height });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  const [regions, photo] = layers.map((layer) => {
    context.drawImage(layer, 0, 0);
    return context.getImageData(0, 0, canvas.width, canvas.height);
  });
  const scores = atob(item.heat);
  const colours = Array.from({ length: scores.length / terms.length }, (_, region) =>
    heatColour(scores.charCodeAt(region * terms.length + t) / 255));
  const [numbers, pixels] = [regions.data, photo.data];
  for (let i = 0; i < pixels.length; i += 4) {
    const colour = colours[numbers[i] + 256 * ((numbers[i + 2] - numbers[i]) & 255)] ?? colours[0];
    const grey = (pixels[i] + pixels[i + 1] + pixels[i + 2]) / 3;
    for (let c = 0; c < 3; c++) pixels[i + c] = 0.4 * grey + 0.6 * colour[c];
  }
  context.putImageData(photo, 0, 0);
}

function termFigure(item, t) {
  const view = item.best ? make("ol", "", ...item.best[t].map((text) => make("li", "", text))) : make("canvas", "");
  if (!item.best) paint(view, item, t);
  if (item.answer) return make("figure", "", view, make("figcaption", "", item.answer));
  const [fill, tick] = [make("div", ""), make("i", "")];
  fill.style.width = `${100 * item.scores[t]}%`;
  tick.hidden = rule === "top-k";
  tick.style.left = `${100 * toBeat(item, t)}%`;
  const word = verdict(item, t);
  const caption = make("figcaption", "", make("span", `verdict ${word}`, word), `${terms[t]} `,
    make("b", "", item.scores[t].toFixed(2)), make("div", "bar", fill, tick));
  return make("figure", item.terms.includes(t) ? "predicted" : "", view, caption);
}

function card(item, chosen) {
  const ranked = [...every].sort((a, b) => item.scores[b] - item.scores[a]);
  const closest = rule === "likeliest" ? ranked[1] : ranked.reduce((a, b) => (margin(item, b) < margin(item, a) ? b : a));
  const notable = (t) => item.terms.includes(t) || item.truth?.[t] === "1" || (t === closest && margin(item, t) < 0.5);
  const shown = new Set([...(chosen < 0 ? [] : [chosen]), ...ranked.filter(notable)]);
  if (!shown.size) shown.add(ranked[0]);
  const more = make("select", "more", new Option("Another term…", ""),
    ...ranked.filter((t) => !shown.has(t)).map((t) => new Option(`${terms[t]} ${item.scores[t].toFixed(2)}`, t)));
  more.setAttribute("aria-label", "Show another term");
  more.hidden = more.length === 1;
  const first = make("figure", "", ...(item.picture ? [picture("jpeg", item.picture)] : []), more);
  const row = make("div", "row", first, ...[...shown].map((t) => termFigure(item, t)));
  more.onchange = () => {
    row.append(termFigure(item, Number(more.value)));
    more.remove(more.selectedIndex);
  };
  return make("article", "card", make("h2", "", item.name), row);
}

function listed(chosen) {
  const among = chosen < 0 ? every : [chosen];
  const most = (value) => Math.max(...among.map(value));
  const key = {
    mistakes: (item) => -most((t) => (isMistake(item, t) ? margin(item, t) : -1)),
    doubt: (item) => -most((t) => -margin(item, t)),
    confidence: (item) => -most((t) => item.scores[t]),
    name: () => 0,
  }[tab === "mistakes" ? tab : $("order").value];
  const search = $("search").value.toLowerCase();
  const wanted = (item) => {
    if (tab === "mistakes") return among.some((t) => isMistake(item, t));
    return chosen < 0 || $("near").checked || item.terms.includes(chosen) || item.truth?.[chosen] === "1";
  };
  return items.filter((item) => wanted(item) && item.name.toLowerCase().includes(search))
    .map((item) => [key(item), item])
    .sort((a, b) => a[0] - b[0] || (a[1].name < b[1].name ? -1 : 1))
    .map(([, item]) => item);
}

function render() {
  const chosen = Number($("term").value);
  const listing = tab === "images" || tab === "mistakes";
  for (const button of document.querySelectorAll("[data-tab]")) button.setAttribute("aria-pressed", button.dataset.tab === tab);
  for (const section of document.querySelectorAll("section")) section.hidden = section.id !== (listing ? "listing" : tab);
  for (const label of document.querySelectorAll(".listing")) label.hidden = !listing;
  for (const block of document.querySelectorAll("[data-term]")) block.hidden = chosen >= 0 && Number(block.dataset.term) !== chosen;
  $("term").parentNode.hidden = tab === "confusion";
  if (!listing) return;
  $("order").parentNode.hidden = tab === "mistakes";
  $("near").parentNode.hidden = tab === "mistakes" || chosen < 0;
  const found = listed(chosen);
  const [start, stop] = [page * PAGE, Math.min((page + 1) * PAGE, found.length)];
  $("cards").replaceChildren(...found.slice(start, stop).map((item) => card(item, chosen)));
  $("count").textContent = found.length ? `${start + 1}–${stop} of ${found.length}` : "No images";
  $("previous").disabled = page === 0;
  $("next").disabled = stop === found.length;
}

function turnTo(number) {
  page = number;
  render();
}

for (const id of ["term", "order", "search", "near"]) $(id).oninput = () => turnTo(0);
for (const button of document.querySelectorAll("[data-tab]")) {
  button.onclick = () => {
    tab = button.dataset.tab;
    turnTo(0);
  };
}
$("previous").onclick = () => turnTo(page - 1);
$("next").onclick = () => turnTo(page + 1);
$("scale").style.background = `linear-gradient(to right, ${heat.map((colour) => `rgb(${colour})`)})`;
render();
