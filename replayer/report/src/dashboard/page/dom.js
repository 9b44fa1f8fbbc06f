// Builds elements. A string only ever becomes a text node or an attribute's value, so a trace cannot write markup.

// Flattens a list, and drops what is false, null or empty in it.
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// The contents are the element's children, after an object of attributes and handlers if it has any.
function fill(element, ...contents) {
  const attributes = contents[0]?.constructor === Object ? contents.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (!isKnown(value) || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(contents));
  return element;
}

const html = (tag, ...contents) => fill(document.createElement(tag), ...contents);
const svg = (tag, ...contents) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...contents);
const put = (element, ...children) => element.replaceChildren(...present(children));

const code = (text) => text && html("code", text);
const note = (...children) => html("p", { class: "note" }, children);
const empty = (...children) => html("p", { class: "empty" }, children);
const button = (text, onclick, attributes) => html("button", { type: "button", onclick, ...attributes }, text);
const badge = (kind, text) => html("span", { class: `badge ${kind}` }, text);
const halves = (...children) => html("div", { class: "halves" }, children);
const labelled = (text, control) => html("label", html("span", text), control);
const caption = (title, about, ...rest) => html("figcaption", html("h3", title), html("span", about), rest);

const checkbox = (checked, onchange, attributes) =>
  html("input", { type: "checkbox", checked, onchange: ({ target }) => onchange(target.checked), ...attributes });

// `chosen` and what `onchange` is given are places in `texts`.
function choice(texts, chosen, onchange, attributes) {
  const options = texts.map((text, at) => html("option", { selected: at === chosen }, text));
  return html("select", { onchange: ({ target }) => onchange(target.selectedIndex), ...attributes }, options);
}

function section(id, title, about, ...children) {
  const heading = html("header", html("h2", title), about && html("p", about));
  return html("section", { id, class: "card" }, heading, children);
}

// Each entry is a swatch's class and its text.
const legend = (entries) =>
  html(
    "ul",
    { class: "legend" },
    entries.map(([kind, text]) => html("li", html("i", { class: kind }), text)),
  );

// Each entry is a name and its value. One that lacks the value is left out.
function facts(entries) {
  const fact = ([name, ...value]) => html("div", html("dt", name), html("dd", value));
  return html("dl", { class: "facts" }, entries.filter((entry) => entry?.[1]).map(fact));
}

// A title that begins with ">" is that of a column of numbers.
function table(titles, rows) {
  const kind = (at) => (titles[at].startsWith(">") ? "number" : null);
  const head = titles.map((title, at) => html("th", { scope: "col", class: kind(at) }, title.replace(/^>/, "")));
  const body = rows.map((cells) =>
    html(
      "tr",
      cells.map((cell, at) => html("td", { class: kind(at) }, cell ?? "–")),
    ),
  );
  const whole = html("table", html("thead", html("tr", head)), html("tbody", body));
  return html("div", { class: "scrolls", tabindex: 0 }, whole);
}

// Says how much of a list the page had no room for, and which command has it all.
const leftOut = ({ shown, total }, noun, command) =>
  total > shown.length && note(`${count(total - shown.length, `more ${noun}`)} left out. See `, code(command), ".");
