// The picture that pans and zooms. A unit of the map is a full-resolution pixel, and Leaflet's y points up.
const place = (x, y) => [-y, x];
const bounds = ([x, y, width, height]) => L.latLngBounds(place(x, y), place(x + width, y + height));
const map = L.map("map", {
  crs: L.CRS.Simple, minZoom: -16, maxZoom: 4, zoomSnap: 0, zoomAnimation: false, fadeAnimation: false,
  maxBoundsViscosity: 1, trackResize: false, attributionControl: false,
});
const [pixelLayers, markLayers] = [L.layerGroup().addTo(map), L.layerGroup().addTo(map)];
const [scaleBar, detailNote] = [make("div", "leaflet-control-scale-line"), make("div", "detail")];
const CELLS_SHOW = 1.5; // microns per dot, below which a mask has no fill, so that the stain keeps its colour
map.createPane("backdrop").style.zIndex = 100;
map.createPane("layers").style.zIndex = 300;
Object.assign(L.control({ position: "bottomleft" }), { onAdd: () => scaleBar }).addTo(map);
Object.assign(L.control({ position: "topright" }), { onAdd: () => detailNote }).addTo(map);

// Full-resolution pixels in one of the item's overview.
const overviewStep = (item) => Math.max(1, Math.max(item.box[2], item.box[3]) / side);

// Where a level has no square, as beside the tiles, a part of a coarser one stands in.
function square({ side: size, levels, squares }, { x, y, z }) {
  const element = make("div", "");
  for (let level = -z, parts = 1; level <= levels[0] && !element.style.background; level++, parts *= 2) {
    const address = squares[`${level}/${Math.floor(x / parts)}/${Math.floor(y / parts)}`];
    if (address) element.style.background = `url("${address}") ${-size * (x % parts)}px ${-size * (y % parts)}px / ${size * parts}px`;
  }
  return element;
}

function squaresLayer(pyramid) {
  const { side: tileSize, levels } = pyramid;
  return Object.assign(L.gridLayer({ tileSize, minZoom: -32, minNativeZoom: -levels[0], maxNativeZoom: -levels.at(-1) }), {
    createTile: (place) => square(pyramid, place),
    // Leaflet would round to the nearest level, which may be a blurred one.
    _clampZoom: () => Math.max(-levels[0], Math.min(Math.ceil(map.getZoom()), -levels.at(-1))),
  });
}

// Full-resolution pixels in one of the finest that the report has, and whether that is all there is to see.
function detailOf(item) {
  const step = Math.min(overviewStep(item), 2 ** (item.pyramid?.levels.at(-1) ?? Infinity));
  return { step, complete: step === 1 || Boolean(item.pyramid?.complete) };
}

function showPixels(item) {
  pixelLayers.clearLayers();
  L.imageOverlay(item.picture, bounds(item.box), { pane: "backdrop" }).addTo(pixelLayers);
  if (item.pyramid && 2 ** item.pyramid.levels.at(-1) <= overviewStep(item)) squaresLayer(item.pyramid).addTo(pixelLayers);
}

function outline(mask, only, style) {
  for (const [t, rings] of Object.entries(mask ?? {}).filter(([t]) => only === null || Number(t) === only)) {
    const points = rings.map((ring) => ring.flatMap((x, i) => (i % 2 ? [] : [place(x, ring[i + 1])])));
    const draw = (options) => L.polygon(points, { interactive: false, lineCap: "butt", ...options }).addTo(markLayers).getElement();
    const path = draw({ color: rgb(colours[t]), weight: 8, ...style });
    const casing = draw({ color: "#000", weight: 1.5, fill: false, dashArray: style.dashArray });
    path.ownerSVGElement.append(strokeInside(path, casing));
  }
}

function showMarks(item, t, state) {
  markLayers.clearLayers();
  for (const clip of $("map").querySelectorAll("clipPath")) clip.remove();
  const only = state.alone === "1" ? t : null;
  const overlay = (address, box, options) => L.imageOverlay(address, bounds(box), { pane: "layers", ...options }).addTo(markLayers);
  const best = item.best?.[t] ?? [];
  for (const tile of detailOf(item).complete ? [] : best) if (tile.picture) overlay(tile.picture, tile.box, {});
  const tint = { opacity: Number(state.opacity), zIndex: 2 };
  if (state.heat === "1" && item.heat[t]) overlay(item.heat[t], item.box, { ...tint, className: item.slide ? "heat cells" : "heat" });
  if (state.leftOut === "1" && item.leftOut) overlay(item.leftOut, item.box, { ...tint, className: "cells" });
  if (state.mask === "1") outline(item.mask, only, { className: "mask", fillOpacity: state.heat === "1" ? 0 : tint.opacity * 0.4 });
  if (state.truth === "1") outline(item.trueMask, only, { className: "true-mask", fill: false, dashArray: "7 7" });
  if (best[state.tile]) {
    for (const [color, weight] of [["#000", 6], ["#fff", 3]]) {
      L.rectangle(bounds(best[state.tile].box), { className: "frame", color, weight, fill: false, interactive: false }).addTo(markLayers);
    }
  }
}

function showScale(item) {
  const mpp = item.slide?.mpp;
  const distance = (pixels) => {
    if (!mpp) return `${figures(pixels)} px`;
    return pixels * mpp >= 1000 ? `${figures(pixels * mpp / 1000)} mm` : `${figures(pixels * mpp)} µm`;
  };
  const perScreenPixel = 2 ** -map.getZoom();
  const longest = 160 * perScreenPixel * (mpp ?? 1);
  const power = 10 ** Math.floor(Math.log10(longest));
  const pixels = power * [5, 2, 1].find((step) => step * power <= longest) / (mpp ?? 1);
  scaleBar.style.width = `${pixels / perScreenPixel}px`;
  scaleBar.textContent = distance(pixels);
  $("map").classList.toggle("close-up", Boolean(mpp) && perScreenPixel * mpp < CELLS_SHOW);
  const { step, complete } = detailOf(item);
  const unseen = item.slide && !item.slide.pictured;
  detailNote.hidden = !unseen && (complete || perScreenPixel > step / 1.5);
  const advice = isFolder ? "" : " A report that is a folder (--report DIR/) keeps more.";
  detailNote.textContent = unseen
    ? "The slide itself was not at hand, so only its tiles are shown."
    : `Detail ends here, at ${distance(step)} per dot.${advice}`;
}

// The address has the zoom and the middle. Without them, the chosen tile or else the whole picture is in view.
function moveTo(item, t, state) {
  map.invalidateSize({ pan: false });
  const [room, [, , width, height]] = [map.getSize(), item.box];
  map.options.minZoom = Math.min(Math.log2(Math.min(room.x / width, room.y / height)) - 1, map.options.maxZoom - 1);
  map.options.maxBounds = bounds(item.box).pad(1); // setMaxBounds would pan by itself, and later
  const [zoom, x, y] = state.view.split("_").map(Number);
  const tile = item.best?.[t]?.[state.tile];
  if ([zoom, x, y].every(Number.isFinite)) map.setView(place(x, y), zoom, { animate: false });
  else map.fitBounds(tile ? bounds(tile.box).pad(1) : bounds(item.box).pad(0.02), { animate: false });
}

function viewText() {
  const { lat, lng } = map.getCenter();
  return [map.getZoom().toFixed(3), lng.toFixed(1), (-lat).toFixed(1)].join("_");
}
