"use strict";
const element = (id) => document.getElementById(id);
const slices = JSON.parse(element("slices").textContent);
const tint = element("picture").dataset.tint.split(",").map(Number);
const fullTint = Number(element("picture").dataset.fullTint);
const PLOT_WIDTH = 600;
// Less than one notch of any mouse wheel, but several of a touchpad's small steps.
const WHEEL_STEP = 30;
let current = 0;
let wheeled = 0;

const percent = (share) => `${(100 * share).toFixed(0)}%`;
const nameOf = (slice) => slice.name ?? `Slice ${slices.indexOf(slice) + 1}`;

// The map to draw: a class, "" for opacity, or null for none.
function layerOf(slice) {
  if (!slice.maps || !slice.jpeg || !element("overlay").checked) return null;
  return element("layer").selectedIndex ? element("layer").value : slice.suspected;
}

function drawMap(context, slice, layer) {
  const [rows, columns] = slice.grid;
  const cells = new ImageData(columns, rows);
  [...atob(slice.maps[layer])].forEach((level, cell) =>
    cells.data.set([...tint, level.charCodeAt(0) * fullTint], 4 * cell));
  const map = Object.assign(document.createElement("canvas"), { width: columns, height: rows });
  map.getContext("2d").putImageData(cells, 0, 0);
  const [x, y, across, down] = slice.window;
  const [top, left, height, width] = slice.crop;
  context.imageSmoothingQuality = "high";
  context.drawImage(map, x * columns, y * rows, across * columns, down * rows, left, top, width, height);
}

function draw(canvas, slice) {
  const context = canvas.getContext("2d");
  const picture = (canvas.wanted = new Image());
  canvas.ariaBusy = Boolean(slice.jpeg);
  if (!slice.jpeg) return context.clearRect(0, 0, canvas.width, canvas.height);
  picture.onload = () => {
    // Pictures may finish decoding out of order.
    if (canvas.wanted !== picture) return;
    [canvas.width, canvas.height] = slice.size;
    context.drawImage(picture, 0, 0, ...slice.size);
    if (layerOf(slice) !== null) drawMap(context, slice, layerOf(slice));
    canvas.ariaBusy = false;
  };
  picture.src = `data:image/jpeg;base64,${slice.jpeg}`;
}

function show(index) {
  current = Math.max(0, Math.min(index, slices.length - 1));
  const slice = slices[current];
  const layer = layerOf(slice);
  const write = (id, ...lines) => (element(id).textContent = lines.filter(Boolean).join("\n"));
  write("place", nameOf(slice), `${current + 1} / ${slices.length}`,
    slice.position !== null && `z ${slice.position.toFixed(1)} mm`);
  write("finding",
    ...Object.entries(slice.probabilities ?? {}).map(([name, share]) => `${name} ${percent(share)}`),
    typeof slice.opacity === "number" && `opacity ${percent(slice.opacity / 100)}`);
  write("mark", slice.key && "Key slice",
    slice.mark === "contradicting" && `Contradicting: ${slice.label}`,
    slice.mark === "skipped" && `Skipped: ${slice.reason}`,
    !slice.jpeg && "No picture");
  write("legend", layer !== null && `■ ${layer ? `evidence for ${layer}` : "opacity"}`);
  write("path", slice.path);
  element("mark").className = slice.mark;
  element("left").hidden = element("right").hidden = !slice.sided;
  element("slider").value = current;
  element("cursor").setAttribute("transform", `translate(${PLOT_WIDTH * slice.x})`);
  draw(element("picture"), slice);
}

function showNext(mark) {
  const later = slices.findIndex((slice, index) => index > current && slice.mark === mark);
  const index = later < 0 ? slices.findIndex((slice) => slice.mark === mark) : later;
  if (index >= 0) show(index);
}

function showKeySlices() {
  element("keys").replaceChildren(...slices.filter((slice) => slice.key).map((slice) => {
    const button = document.createElement("button");
    draw(button.appendChild(document.createElement("canvas")), slice);
    button.append(nameOf(slice));
    button.onclick = () => show(slices.indexOf(slice));
    return button;
  }));
}

function onWheel(event) {
  if (event.ctrlKey) return;  // The browser's zoom.
  event.preventDefault();
  wheeled += event.deltaMode === event.DOM_DELTA_PIXEL ? event.deltaY : WHEEL_STEP * event.deltaY;
  if (Math.abs(wheeled) < WHEEL_STEP) return;
  show(current + Math.sign(wheeled));
  wheeled = 0;
}

function onPlot(event) {
  const point = new DOMPoint(event.clientX, event.clientY);
  const x = point.matrixTransform(element("plot").getScreenCTM().inverse()).x / PLOT_WIDTH;
  const distances = slices.map((slice) => Math.abs(slice.x - x));
  show(distances.indexOf(Math.min(...distances)));
}

const step = (by) => () => show(current + by);
const keys = {
  arrowup: step(-1), arrowleft: step(-1), arrowdown: step(1), arrowright: step(1),
  pageup: step(-10), pagedown: step(10), home: step(-Infinity), end: step(Infinity),
  o: () => element("overlay").click(),
  c: () => showNext("contradicting"),
  s: () => showNext("skipped"),
};
document.onkeydown = (event) => {
  const action = keys[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};
for (const id of ["screen", "plot"]) element(id).addEventListener("wheel", onWheel, { passive: false });
for (const mark of ["contradicting", "skipped"]) element(mark).onclick = () => showNext(mark);
element("plot").onclick = onPlot;
element("plot").onpointermove = (event) => event.buttons && onPlot(event);
element("slider").oninput = (event) => show(Number(event.target.value));
element("overlay").onchange = element("layer").onchange = () => {
  show(current);
  showKeySlices();
};

// Open on the key slice with most disease.
const illness = slices.map((slice) => (slice.key ? slice.probabilities[slice.suspected] : -1));
show(illness.indexOf(Math.max(...illness)));
showKeySlices();
