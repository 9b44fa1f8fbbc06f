// What charts and canvases share: when they are drawn, their colours, and the tip that follows the pointer.

// Drawings need their width, so they are made once they are in the page, and again when it or the theme changes.
const drawings = new WeakMap();

function drawn(element, draw) {
  element.classList.add("drawn");
  drawings.set(element, draw);
  return element;
}

function redraw(root = document) {
  for (const element of root.querySelectorAll(".drawn")) drawings.get(element)(element.clientWidth);
}

const FONT_FAMILY = getComputedStyle(document.body).fontFamily;
const canvasFont = (weight = 400) => `${weight} 11px ${FONT_FAMILY}`;
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// A canvas has a pixel for each of the screen's, and its pen counts in the page's.
function sizeCanvas(canvas, width, height) {
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
}

function penOf(canvas) {
  const pen = canvas.getContext("2d");
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  return pen;
}

// Shows some lines beside the pointer, or hides them.
function tip(event, lines) {
  const box = document.getElementById("tip");
  box.hidden = !lines;
  if (!lines) return;
  put(
    box,
    present(lines).map((line) => html("div", line)),
  );
  const left = Math.max(4, Math.min(event.clientX + 14, innerWidth - box.offsetWidth - 20));
  const fitsBelow = event.clientY + box.offsetHeight + 24 < innerHeight;
  const top = fitsBelow ? event.clientY + 16 : event.clientY - box.offsetHeight - 10;
  Object.assign(box.style, { left: `${left}px`, top: `${top}px` });
}

const hideTip = () => tip(null, null);
const tipped = (lines) => ({ onpointermove: (event) => tip(event, lines()), onpointerleave: hideTip });
