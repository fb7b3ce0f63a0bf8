"use strict";

const WARP = 32, BANKS = 32, BANK_BYTES = 4, PICTURE_PIXELS = 640;

// Pointing at a line marks all that comes from the same statement. A click also brings it into view.
function linkLines(article) {
  const mark = (name, source) => {
    for (const row of article.querySelectorAll("." + name)) row.classList.remove(name);
    if (!source) return;
    for (const row of article.querySelectorAll(`.row[data-from="${source.dataset.from}"]`)) row.classList.add(name);
  };
  article.addEventListener("mouseover", (event) => mark("near", event.target.closest("[data-from]")));
  article.addEventListener("click", (event) => {
    const source = event.target.closest("[data-from]");
    if (!source) return;
    const again = source.classList.contains("chosen");
    mark("chosen", source);
    for (const pane of article.querySelectorAll(".pane")) {
      if (!pane.contains(source)) reveal(pane, again);
    }
    if (!source.closest(".pane")) article.querySelector(".panes").scrollIntoView({ block: "nearest" });
  });
}

// A statement may become several pieces of code. The longest is shown first, and each further click goes to the next.
function reveal(pane, again) {
  const length = (row) => (row?.classList.contains("chosen") ? 1 + length(row.nextElementSibling) : 0);
  const pieces = [...pane.querySelectorAll(":not(.chosen) + .chosen")], lengths = pieces.map(length);
  if (pieces.length === 0) return;
  pane.dataset.piece = again ? (Number(pane.dataset.piece ?? 0) + 1) % pieces.length : lengths.indexOf(Math.max(...lengths));
  pane.scrollTop = pieces[pane.dataset.piece].offsetTop - pane.clientHeight / 3;
}

// What the picture shows of an element: its colour, the group that is marked with it, and its description.
function fragmentView({ threads, slots, copies }) {
  return {
    // Steps of the golden angle keep neighbouring warps apart.
    colour: (n) => `hsl(${209 + Math.floor(threads[n] / WARP) * 137.5} 70% ${84 - (threads[n] % WARP) - (threads[n] % 2) * 7}%)`,
    group: (n) => threads[n],
    describe: (n) =>
      `thread ${threads[n]} (warp ${Math.floor(threads[n] / WARP)}, lane ${threads[n] % WARP}), slot ${slots[n]}` +
      (copies > 1 ? `; the first of ${copies} copies` : ""),
  };
}

function sharedView({ bytes }) {
  const bank = (n) => Math.floor(bytes[n] / BANK_BYTES) % BANKS;
  return {
    colour: (n) => `hsl(${Math.floor(bank(n) / 4) * 45} 62% ${76 - (bank(n) % 4) * 3}%)`,
    group: bank,
    describe: (n) => `byte ${bytes[n]}, bank ${bank(n)}`,
  };
}

function drawLayout(figure) {
  const tile = JSON.parse(figure.querySelector("script").textContent);
  const view = tile.threads ? fragmentView(tile) : sharedView(tile);
  const count = tile.rows * tile.columns;
  // A row that is too long for the page is folded.
  const columns = tile.columns > PICTURE_PIXELS ? 256 : tile.columns, rows = Math.ceil(count / columns);
  const width = Math.max(1, Math.min(16, Math.floor(PICTURE_PIXELS / Math.max(columns, rows * 1.25))));
  const height = rows <= 4 ? 20 : width;
  const canvas = figure.querySelector("canvas"), output = figure.querySelector("output");
  Object.assign(canvas, { width: columns * width, height: rows * height });
  const pen = canvas.getContext("2d");
  const fill = (n) => pen.fillRect((n % columns) * width, Math.floor(n / columns) * height, width, height);
  for (let n = 0; n < count; ++n) {
    pen.fillStyle = view.colour(n);
    fill(n);
  }
  const plain = pen.getImageData(0, 0, canvas.width, canvas.height);
  const clear = () => {
    pen.putImageData(plain, 0, 0);
    output.textContent = "";
  };
  canvas.addEventListener("mouseleave", clear);
  canvas.addEventListener("mousemove", (event) => {
    const along = (offset, pixels, cells) => Math.max(0, Math.min(cells - 1, Math.floor((offset / pixels) * cells)));
    const at = along(event.offsetY, canvas.clientHeight, rows) * columns + along(event.offsetX, canvas.clientWidth, columns);
    clear();
    if (at >= count) return;
    pen.fillStyle = "#111";
    for (let n = 0; n < count; ++n) if (view.group(n) === view.group(at)) fill(n);
    const indices = tile.shape.map((extent, d) => Math.floor(at / tile.shape.slice(d + 1).reduce((a, b) => a * b, 1)) % extent);
    output.textContent = `[${indices.join(", ")}]: ${view.describe(at)}`;
  });
}

document.querySelectorAll("article").forEach(linkLines);
document.querySelectorAll("figure").forEach(drawLayout);
