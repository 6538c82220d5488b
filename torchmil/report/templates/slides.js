// The slide viewer. It runs after report.js, and shares its data and its helpers.
const slides = items.filter((item) => item.slide);
const place = (x, y) => [-y, x]; // a map unit is a full-resolution pixel, and Leaflet's y points up
const box = (x, y, width, height) => L.latLngBounds(place(x, y), place(x + width, y + height));
const figures = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 6 });
const viewer = L.map("viewer", { crs: L.CRS.Simple, minZoom: -14, maxZoom: 3, zoomSnap: 0, attributionControl: false });
const layers = L.layerGroup().addTo(viewer);
const scaleBar = make("div", "leaflet-control-scale-line");
let shownSlide = null;

function drawScaleBar() {
  const { mpp } = shownSlide.slide;
  const perPixel = (mpp ?? 1) / 2 ** viewer.getZoom();
  const power = 10 ** Math.floor(Math.log10(160 * perPixel));
  const length = power * [5, 2, 1].find((step) => step * power <= 160 * perPixel);
  scaleBar.style.width = `${length / perPixel}px`;
  if (!mpp) scaleBar.textContent = `${figures(length)} pixels`;
  else scaleBar.textContent = length >= 1000 ? `${figures(length / 1000)} mm` : `${figures(length)} µm`;
}

function termRow(item, t, chosen) {
  const { share, colour } = item.slide.terms[t];
  const button = make("button", "", terms[t]);
  button.style.setProperty("--term", `rgb(${colour})`);
  button.setAttribute("aria-pressed", t === chosen);
  button.onclick = () => {
    $("term").value = t;
    $("term").dispatchEvent(new Event("input"));
  };
  const area = item.slide.tissueArea === null ? "–" : figures(share * item.slide.tissueArea);
  const cells = [button, item.scores[t].toFixed(2), `${(100 * share).toFixed(1)}%`, area];
  return make("tr", "", ...cells.map((cell) => make("td", "", cell)));
}

function topTile({ x, y, score, picture: address }, extent) {
  const face = address ? Object.assign(new Image(), { src: address, alt: "" }) : `(${Math.round(x)}, ${Math.round(y)}) `;
  const button = make("button", "", face, score.toFixed(2));
  button.onclick = () => viewer.fitBounds(box(x, y, extent, extent).pad(1));
  return button;
}

function showSlide() {
  if (tab !== "slides") return;
  const item = slides[$("slide").value];
  const { slide } = item;
  const asked = Number($("term").value);
  const chosen = asked >= 0 ? asked : item.scores.indexOf(Math.max(...item.scores));
  const { heat: heatMap, tiles } = slide.terms[chosen];
  viewer.invalidateSize();
  if (shownSlide !== item) {
    shownSlide = item;
    viewer.fitBounds(box(0, 0, ...slide.size), { animate: false });
    drawScaleBar();
  }
  layers.clearLayers();
  L.imageOverlay(slide.picture, box(0, 0, ...slide.size), { zIndex: 1 }).addTo(layers);
  for (const { x, y, picture: address } of tiles) {
    if (address) L.imageOverlay(address, box(x, y, slide.extent, slide.extent), { zIndex: 2 }).addTo(layers);
  }
  const layer = { heat: heatMap, kept: slide.kept }[$("layer").value];
  const options = { opacity: Number($("opacity").value), className: "cells", zIndex: 3 };
  if (layer) L.imageOverlay(layer, box(0, 0, ...slide.gridSize), options).addTo(layers);
  for (const t of !$("outlined").checked ? [] : asked >= 0 ? [asked] : every) {
    const rings = slide.terms[t].rings.map((ring) => ring.map(([x, y]) => place(x, y)));
    const style = { color: `rgb(${slide.terms[t].colour})`, weight: 2, fill: false, interactive: false };
    if (rings.length) L.polygon(rings, style).addTo(layers);
  }
  $("heat-key").hidden = $("layer").value !== "heat";
  $("kept-key").hidden = $("layer").value !== "kept";
  const area = slide.tissueArea === null ? "" : `, ${figures(slide.tissueArea)} mm² of tissue`;
  $("slide-facts").textContent = `${slide.count.toLocaleString("en")} tiles${area}. `
    + `Predicted: ${item.answer ?? (item.terms.map((t) => terms[t]).join(", ") || "no term")}.`;
  const head = make("tr", "", ...["Term", "Score", "Tissue", "mm²"].map((text) => make("th", "", text)));
  $("slide-terms").replaceChildren(head, ...every.map((t) => termRow(item, t, chosen)));
  $("top-title").textContent = `Top tiles for ${terms[chosen]}`;
  $("top-tiles").replaceChildren(...tiles.map((tile) => topTile(tile, slide.extent)));
}

Object.assign(L.control({ position: "bottomleft" }), { onAdd: () => scaleBar }).addTo(viewer);
viewer.on("zoomend", drawScaleBar);
$("slide").append(...slides.map((item, i) => new Option(item.name, i)));
$("colour-bar").style.background = $("scale").style.background;
for (const id of ["slide", "term", "layer", "outlined", "opacity"]) $(id).addEventListener("input", showSlide);
const slidesTab = document.querySelector("[data-tab=slides]");
slidesTab.addEventListener("click", showSlide);
slidesTab.click();
