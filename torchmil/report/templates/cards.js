// The list of results, a page of cards at a time.
const PAGE = 24;
const natural = new Intl.Collator("en", { numeric: true });

// The numbers of the items that the filters let through, in their order. Those with no call come first.
function listed(state) {
  const chosen = state.term === "" ? null : Number(state.term);
  const among = chosen === null ? every : [chosen];
  const inMistakes = state.tab === "mistakes";
  const wanted = (item) => {
    if (state.cell) return item.cell?.join("-") === state.cell;
    if (inMistakes) return fault(item, among) !== null;
    return item.noCall || chosen === null || state.near === "1" || item.terms.includes(chosen) || item.truth?.[chosen] === "1";
  };
  const keys = {
    doubt: (item) => Math.min(...among.map((t) => margin(item, t))),
    confidence: (item) => -Math.max(...among.map((t) => item.scores[t])),
    warnings: (item) => -item.warnings.length,
  };
  const key = inMistakes ? (item) => -fault(item, among) : keys[state.order] ?? (() => 0);
  const search = state.search.toLowerCase();
  return items
    .flatMap((item, i) => (wanted(item) && item.name.toLowerCase().includes(search) ? [[item.noCall ? 0 : key(item), i]] : []))
    .sort(([a, i], [b, j]) => items[j].noCall - items[i].noCall || a - b || natural.compare(items[i].name, items[j].name))
    .map(([, i]) => i);
}

// The picture under its mask, or for an outcome under its heat map.
function thumbnail(item) {
  const [x, y, width, height] = item.box;
  const frame = svg("svg", { viewBox: item.box.join(" "), class: "thumbnail", "aria-hidden": true });
  const layer = (href, opacity) => svg("image", { href, opacity, x, y, width, height, preserveAspectRatio: "none" });
  frame.append(layer(item.picture, 1));
  if (item.noCall) return frame;
  if (rule === "outcome") {
    frame.append(layer(item.heat[0], DEFAULTS.opacity));
    return frame;
  }
  for (const [t, rings] of Object.entries(item.mask)) {
    const d = rings.map((ring) => `M${ring.join(" ")}Z`).join("");
    const [path, casing] = [svg("path", { d, color: rgb(colours[t]) }), svg("path", { d, class: "casing" })];
    frame.append(strokeInside(path, casing), path, casing);
  }
  return frame;
}

function termBar(item, t) {
  const [fill, tick] = [make("div", ""), make("i", "")];
  fill.style.width = `${100 * item.scores[t]}%`;
  tick.hidden = rule === "top-k";
  tick.style.left = `${100 * toBeat(item, t)}%`;
  const word = verdict(item, t);
  const [confidence, threshold] = figuresOf(item, t);
  const needs = rule === "thresholds" ? make("span", "quiet", ` needs ${threshold}`) : "";
  return make("div", item.terms.includes(t) ? "term predicted" : "term", make("span", `verdict ${word}`, word),
    swatch(t), `${terms[t]} `, make("b", "", confidence), needs, make("div", "bar", fill, tick));
}

// The chosen term, the given and the true ones, and the closest call.
function notableTerms(item, state) {
  if (rule === "outcome" || item.noCall) return [];
  const ranked = byConfidence(item);
  const closest = rule === "likeliest" ? ranked[1] : ranked.reduce((a, b) => (margin(item, b) < margin(item, a) ? b : a));
  const notable = ranked.filter((t) => verdict(item, t) || String(t) === state.term || (t === closest && margin(item, t) < 0.5));
  return notable.length ? notable : ranked.slice(0, 1);
}

function card(i, state) {
  const item = items[i];
  const link = make("a", "", ...(item.picture ? [thumbnail(item)] : []), make("h2", "", item.name));
  Object.assign(link, { href: addressWith({ ...CLOSED, open: item.key }), id: `card-${i}` });
  return make("article", "card", link, ...statements(item), ...notableTerms(item, state).map((t) => termBar(item, t)));
}

function showCards(found, state) {
  const page = Math.max(0, Math.min(Number(state.page) || 0, Math.ceil(found.length / PAGE) - 1));
  const [start, stop] = [page * PAGE, Math.min((page + 1) * PAGE, found.length)];
  $("cards").replaceChildren(...found.slice(start, stop).map((i) => card(i, state)));
  for (const count of document.querySelectorAll(".count")) {
    count.textContent = found.length ? `${start + 1}–${stop} of ${found.length}` : "No matches";
  }
  for (const button of document.querySelectorAll("[data-turn]")) {
    const target = page + Number(button.dataset.turn);
    offer(button, target >= 0 && target * PAGE < found.length, () => go({ page: target }));
  }
  const cell = [...document.querySelectorAll("[data-cell]")].find((link) => link.dataset.cell === state.cell);
  Object.assign($("cell"), { hidden: !cell, textContent: cell?.title });
}

// Unlike a disabled button, one that is only marked so keeps the focus.
function offer(button, possible, action) {
  button.setAttribute("aria-disabled", !possible);
  button.onclick = possible ? action : null;
}
