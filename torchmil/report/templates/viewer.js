// One viewer for photographs, slides and bags, over the page.
const TITLE = document.title;
let opened = null;
let placing = false; // while the map follows the address, it must not write to it

const mappedTerms = (item) => byConfidence(item).filter((t) => t in (item.heat ?? item.best));

// The term that the user chose; else, among the mistakes, the worst one; else the likeliest.
function shownTerm(item, state) {
  const mapped = mappedTerms(item);
  const chosen = [state.shown, state.term].filter(Boolean).map(Number).filter((t) => mapped.includes(t));
  const mistaken = state.tab === "mistakes" ? mapped.filter((t) => isMistaken(item, t)) : [];
  mistaken.sort((a, b) => margin(item, b) - margin(item, a));
  return chosen[0] ?? mistaken[0] ?? mapped[0];
}

function termRow(item, t) {
  const choice = Object.assign(make("input", ""), { type: "radio", name: "shown", value: t });
  choice.disabled = !(t in (item.heat ?? item.best));
  const cells = [make("label", "", choice, swatch(t), terms[t])];
  const [confidence, threshold] = figuresOf(item, t);
  if (rule !== "outcome") cells.push(confidence);
  if (rule === "thresholds") cells.push(threshold);
  if (item.shares) cells.push(`${(100 * item.shares[t]).toFixed(1)}%`);
  if (item.slide?.mm2) cells.push(figures(item.shares[t] * item.slide.mm2));
  if (rule !== "outcome") cells.push(make("span", `verdict ${verdict(item, t)}`, verdict(item, t)));
  return make("tr", "", ...cells.map((cell) => make("td", "", cell)));
}

function describe(item) {
  Object.assign($("name"), { textContent: item.name, title: item.name });
  document.title = `${item.name} – ${TITLE}`;
  const facts = statements(item);
  if (item.slide) {
    const { tiles, mm2 } = item.slide;
    const area = mm2 ? `, ${figures(mm2)} mm² of tissue` : "";
    facts.push(make("p", "quiet", `${tiles.toLocaleString("en")} ${tiles === 1 ? "tile" : "tiles"}${area}`));
  }
  $("facts").replaceChildren(...facts);
  const columns = ["Term", rule !== "outcome" && "Confidence", rule === "thresholds" && "Threshold",
    item.shares && (rule === "outcome" ? "Area that raises it" : "Area"), item.slide?.mm2 && "mm²"];
  const mapped = mappedTerms(item);
  const others = byConfidence(item).filter((t) => !mapped.includes(t)).slice(0, 5);
  $("terms").replaceChildren(make("tr", "", ...columns.filter(Boolean).map((text) => make("th", "", text))),
    ...[...mapped, ...others].map((t) => termRow(item, t)));
  $("terms").hidden = item.noCall;
  const unlisted = terms.length - mapped.length - others.length;
  const more = unlisted ? `And ${unlisted} more. ` : "";
  $("unlisted").textContent = others.length ? `${more}Only the given, the true and the likeliest terms, and the closest call, can be chosen.` : "";
  $("viewer").classList.toggle("plain", !item.picture);
  $("alone").parentNode.hidden = terms.length < 2;
  $("truth").parentNode.hidden = !item.trueMask;
  $("leftOut").parentNode.hidden = !item.slide?.pictured;
}

function bestEntry({ number, box, picture, score }, i) {
  if (!box) return make("p", "", `#${number}: ${score.toFixed(2)}`);
  const face = picture ? Object.assign(new Image(), { src: picture, alt: "" }) : `(${box.slice(0, 2).map(Math.round).join(", ")}) `;
  const button = make("button", "", face, score.toFixed(2));
  button.setAttribute("aria-label", `Go to tile ${i + 1}, which scores ${score.toFixed(2)}`);
  button.onclick = () => go({ tile: i, view: "" });
  return button;
}

function showBest(item, t, state) {
  const best = item.best?.[t] ?? [];
  const key = `${state.open}/${t}`;
  if ($("best").dataset.of !== key) $("best").replaceChildren(...best.map(bestEntry));
  $("best").dataset.of = key;
  $("best-title").hidden = !best.length;
  $("best-title").textContent = `Top ${item.slide ? "tiles" : "instances"} for ${terms[t]}`;
  $("best").querySelectorAll("button").forEach((button, i) => button.setAttribute("aria-pressed", String(i) === state.tile));
}

function showViewer(found, state) {
  const item = items[byKey.get(state.open)];
  if (!item) return closeViewer();
  if (!$("viewer").open) $("viewer").showModal();
  const isNew = opened !== item;
  opened = item;
  if (isNew) describe(item);
  const t = shownTerm(item, state);
  if (!item.noCall) $("terms").querySelector(`[value="${t}"]`).checked = true;
  setControls(LAYERS, state);
  $("heat-key").hidden = state.heat !== "1";
  showBest(item, t, state);
  const position = found.indexOf(byKey.get(state.open));
  for (const button of document.querySelectorAll("[data-step]")) {
    const target = position + Number(button.dataset.step);
    const step = () => go({ ...CLOSED, open: items[found[target]].key, page: Math.floor(target / PAGE) });
    offer(button, position >= 0 && target in found, step);
  }
  if (!item.picture) return;
  placing = true;
  if (isNew) pixelLayers.clearLayers();
  moveTo(item, t, state);
  placing = false;
  if (isNew) showPixels(item);
  showMarks(item, t, state);
  showScale(item);
}

function closeViewer() {
  if (!opened) return;
  $("viewer").close();
  document.title = TITLE;
  $(`card-${items.indexOf(opened)}`)?.focus();
  opened = null;
}

map.on("moveend", () => {
  if (placing || !opened?.picture) return;
  history.replaceState(null, "", addressWith({ view: viewText() }));
  showScale(opened);
});
addEventListener("resize", () => opened && render());
$("layers").oninput = ({ target }) => {
  adjust(target.name === "shown" ? { shown: target.value, heat: 1, tile: "", view: opened.picture ? viewText() : "" } : { [target.id]: valueOf(target) });
};
$("layers").onsubmit = (event) => event.preventDefault();
$("fit").onclick = () => go({ tile: "", view: "" });
$("close").onclick = () => go(CLOSED);
$("viewer").oncancel = (event) => {
  event.preventDefault();
  go(CLOSED);
};
$("colour-bar").style.background = `linear-gradient(to right, ${heat.map(rgb)})`;
