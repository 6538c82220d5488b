// Draw the page from its address.
const FILTERS = ["term", "order", "search", "near"];
const tabs = [...document.querySelectorAll("[data-tab]")];
let drawn = null; // the part of the address that the page under the viewer was drawn from
let found = [];

function showPage(state) {
  const isList = state.tab === "images" || state.tab === "mistakes";
  for (const section of document.querySelectorAll("section")) section.hidden = section.id !== (isList ? "listing" : state.tab);
  for (const block of document.querySelectorAll("[data-term]")) block.hidden = state.term !== "" && block.dataset.term !== state.term;
  for (const tab of tabs) {
    tab.href = addressWith({ ...CLOSED, tab: tab.dataset.tab, page: 0, cell: "" });
    tab.setAttribute("aria-current", tab.dataset.tab === (state.cell ? "confusion" : state.tab));
  }
  const hasTerms = terms.length > 1 || rule !== "outcome";
  const byTerm = hasTerms && !state.cell && (isList || state.tab === "plots" || state.tab === "prototypes");
  const applies = { term: byTerm, order: state.tab === "images", search: isList, near: byTerm && state.tab === "images" && state.term !== "" };
  for (const id of FILTERS) $(id).parentNode.hidden = !applies[id];
  found = isList ? listed(state) : [];
  showCards(found, state);
}

function render() {
  const state = currentState();
  if (!tabs.some((tab) => tab.dataset.tab === state.tab)) state.tab = DEFAULTS.tab;
  if (!(state.term in terms)) state.term = "";
  setControls(FILTERS, state);
  const key = JSON.stringify([state.tab, state.page, state.cell, ...FILTERS.map((id) => state[id])]);
  if (key !== drawn) {
    showPage(state);
    if (drawn !== null) scrollTo(0, Math.min(scrollY, $("top").offsetTop));
    drawn = key;
  }
  showViewer(found, state);
}

$("filters").oninput = ({ target }) => (target.id === "search" ? type : go)({ [target.id]: valueOf(target), page: 0 });
$("search").onblur = () => history.replaceState(null, "");
$("filters").onsubmit = (event) => event.preventDefault();
// A link goes through `go`, since the browser would look for its place on the page, and drop the focus.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']:not(.leaflet-control a)");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go({ ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(link.hash.slice(1))) });
  if (link.dataset.cell) $("cards").querySelector("a")?.focus();
});
for (const event of ["popstate", "pageshow"]) addEventListener(event, render);
render();
