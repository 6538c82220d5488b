// The whole view lives in the address after "#". Controls only change the address, and the page is drawn from it.
const DEFAULTS = {
  tab: "images", term: "", order: $("order").options[0].value, search: "", near: "0", page: "0", cell: "",
  open: "", shown: "", truth: "1", alone: "0", leftOut: "0", opacity: "0.55", tile: "", view: "",
  // An outcome's mask holds only what raises it, where its heat map shows what lowers it too.
  ...(rule === "outcome" ? { mask: "0", heat: "1" } : { mask: "1", heat: "0" }),
};
const LAYERS = ["mask", "alone", "truth", "heat", "leftOut", "opacity"];
const CLOSED = Object.fromEntries(["open", "shown", "tile", "view", ...LAYERS].map((key) => [key, DEFAULTS[key]]));

function currentState() {
  return { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

function addressWith(changes) {
  const entries = Object.entries({ ...currentState(), ...changes });
  return `#${new URLSearchParams(entries.filter(([key, value]) => String(value) !== DEFAULTS[key]))}`;
}

// A step that Back undoes.
function go(changes) {
  history.pushState(null, "", addressWith(changes));
  render();
}

// A change that is too small to be a step of its own.
function adjust(changes) {
  history.replaceState(null, "", addressWith(changes));
  render();
}

// All the keys of one search are one step.
function type(changes) {
  history[history.state === "typing" ? "replaceState" : "pushState"]("typing", "", addressWith(changes));
  render();
}

const valueOf = (control) => (control.type === "checkbox" ? Number(control.checked) : control.value);

function setControls(ids, state) {
  for (const id of ids) {
    if ($(id).type === "checkbox") $(id).checked = state[id] === "1";
    else if ($(id).value !== state[id]) $(id).value = state[id];
  }
}
