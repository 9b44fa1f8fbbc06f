// Chooses the view from the address's fragment, so that Back works and a view can be linked to.

function viewAt(fragment) {
  const [name, ...ids] = fragment.slice(1).split("/");
  const runs = present(ids.map((id) => /^\d+$/.test(id) && RUNS[id]));
  if (RUNS.length === 1) return { content: runView(RUNS[0]), isTop: true };
  if (name === "run" && runs.length === 1) return { content: runView(runs[0]) };
  if (name === "pair" && runs.length === 2) return { content: pairView(...runs) };
  return { content: historyView(), isTop: true };
}

async function route() {
  const [main, fragment] = [document.querySelector("main"), location.hash];
  const focused = document.activeElement?.id;
  main.ariaBusy = "true";
  const view = viewAt(fragment);
  const content = await view.content;
  // The reader may have gone on while a run was unpacked.
  if (fragment !== location.hash) return;
  put(main, content);
  put(document.querySelector("nav"), !view.isTop && html("a", { href: "#" }, `← All ${RUNS.length} runs`));
  document.title = `${main.querySelector("h1").textContent} · commtrace`;
  hideTip();
  redraw();
  scrollTo(0, 0);
  ((focused && document.getElementById(focused)) || main).focus({ preventScroll: true });
  main.ariaBusy = "false";
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const themeButton = document.getElementById("theme");

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  themeButton.textContent = isDark ? "Light theme" : "Dark theme";
  themeButton.hidden = false;
  redraw();
}

themeButton.addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
addEventListener("resize", () => redraw());
addEventListener("scroll", hideTip);
addEventListener("hashchange", route);
setTheme(prefersDark.matches);
route();
