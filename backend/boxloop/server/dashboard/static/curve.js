// The learning curve: AP against the number of labeled tasks, drawn by Plotly.

import { createCard, createEmptyState, getLabelColor } from "./components.js";
import { createView, h } from "./dom.js";

/** The values of `score.basis`, each of which has its own line. */
const BASES = [
  { basis: "recent", description: "recent images", dash: "dot" },
  { basis: "controls", description: "the validation set", dash: "solid" },
  { basis: "test", description: "your test set", dash: "dash" },
];
const MAX_MARKER_COUNT = 30;
// The opacities of the error bands, as the last two digits of a hexadecimal color.
const OVERALL_BAND_ALPHA = "2a";
const CLASS_BAND_ALPHA = "18";
const PLOT_LABEL = "AP against the number of labels. The table of versions has the figures.";
const CAPTION =
  "Bands are one standard error. Dotted: recent images, which are no random sample. " +
  "Solid: the validation set, a random sample that no model was trained on, from about 100 labels. " +
  "Dashed: a test set that you have pinned.";

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
let plotlyLoaded;

/** Load Plotly on first use: it is large, so the page is rendered without it first. */
function loadPlotly() {
  plotlyLoaded ??= new Promise((resolve) => document.head.append(h("script", { src: "charts.js", onload: resolve })));
  return plotlyLoaded;
}

/** Escape `text` for Plotly, which interprets a subset of HTML. */
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const getThemeColor = (property) => getComputedStyle(document.body).getPropertyValue(property).trim();

/**
 * Return an error band and a line for each basis. `getPoint(score)` returns `[ap, standardError]`, or a falsy value
 * if the score has no point in this series.
 */
function createTraces(versions, { name, color, bandAlpha, getPoint }) {
  const hasRecentScores = versions.some(({ score }) => score.basis === "recent");
  return BASES.flatMap(({ basis, description, dash }) => {
    const scoredVersions = versions.filter(({ score }) => score.basis === basis && getPoint(score));
    if (!scoredVersions.length) return [];
    const x = scoredVersions.map((version) => version.labels_used);
    const points = scoredVersions.map((version) => getPoint(version.score));
    const computeY = (sign) => points.map(([ap, standardError]) => Math.max(0, ap + sign * standardError));
    const legend = { legendgroup: name, name: escapeHtml(name) };
    const band = {
      ...legend,
      x: [...x, ...x.toReversed()],
      y: [...computeY(1), ...computeY(-1).reverse()],
      fill: "toself",
      fillcolor: color + bandAlpha,
      mode: "none",
      hoverinfo: "skip",
      showlegend: false,
    };
    const line = {
      ...legend,
      x,
      y: computeY(0),
      customdata: points.map(([, standardError]) => standardError),
      mode: points.length > MAX_MARKER_COUNT ? "lines" : "lines+markers",
      line: { color, width: 2.5, dash },
      showlegend: basis === "recent" || !hasRecentScores,
      hovertemplate: `%{y:.1f} ± %{customdata:.1f} AP at %{x} labels, on ${description}`,
    };
    return [band, line];
  });
}

function createOverallTraces(versions) {
  const getPoint = (score) => [score.ap, score.error];
  const color = getThemeColor("--accent");
  return createTraces(versions, { name: "All classes", color, bandAlpha: OVERALL_BAND_ALPHA, getPoint });
}

function createClassTraces(versions, labels) {
  return labels.flatMap((label) => {
    const getPoint = (score) => Object.hasOwn(score.by_class, label) && score.by_class[label];
    const color = getLabelColor(labels, label);
    return createTraces(versions, { name: label, color, bandAlpha: CLASS_BAND_ALPHA, getPoint });
  });
}

function createAxis(title) {
  return {
    title: { text: title, standoff: 8 },
    gridcolor: getThemeColor("--line"),
    zeroline: false,
    ticklabelstandoff: 6,
    rangemode: "tozero",
    fixedrange: true,
    automargin: true,
  };
}

function createLayout(hasLegend) {
  return {
    xaxis: createAxis("Labeled tasks"),
    yaxis: createAxis("AP"),
    margin: { l: 40, r: 8, t: 8, b: 40 },
    showlegend: hasLegend,
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    font: { color: getThemeColor("--muted"), family: "system-ui, sans-serif" },
  };
}

function selectCurve({ versions, labels }) {
  return { versions: versions.filter((version) => version.score && !version.refusal), labels };
}

export function createCurveCard() {
  const plot = h(".plot", { role: "img", ariaLabel: PLOT_LABEL });
  let isPerClass = false;
  let curve = { versions: [], labels: [] };

  async function drawPlot() {
    if (!curve.versions.length) return;
    await loadPlotly();
    const traces = isPerClass ? createClassTraces(curve.versions, curve.labels) : createOverallTraces(curve.versions);
    Plotly.react(plot, traces, createLayout(isPerClass), { displayModeBar: false, responsive: true });
  }

  darkScheme.onchange = drawPlot;
  const onchange = ({ target }) => {
    isPerClass = target.checked;
    drawPlot();
  };
  const toggle = h("label.check", h("input", { type: "checkbox", id: "by-class", onchange }), "Per class");
  const view = createView("", selectCurve, (state) => {
    curve = state;
    if (!curve.versions.length) {
      return createEmptyState(
        "No curve yet",
        "It starts at about 15 labeled tasks, and shows whether more still help.",
      );
    }
    drawPlot();
    return [toggle, plot, h("p.muted", CAPTION)];
  });
  return createCard("Learning curve", view);
}
