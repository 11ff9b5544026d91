// Thumbnails and the boxes on them. Box coordinates are [left, top, right, bottom], normalized to 0..1.

import { getImageUrl } from "./api.js";
import { h } from "./dom.js";

const THUMBNAIL_ASPECT_RATIO = 4 / 3; // as in style.css
const FOCUS_BOX_FRACTION = 0.5; // of the thumbnail's width or height
const MAX_ZOOM = 5;

const formatPercent = (fraction) => `${100 * fraction}%`;

const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

export function createBox([left, top, right, bottom], color, title, { isDashed = false } = {}) {
  const style = {
    left: formatPercent(left),
    top: formatPercent(top),
    width: formatPercent(right - left),
    height: formatPercent(bottom - top),
    color,
    borderStyle: isDashed ? "dashed" : "solid",
  };
  return h(".box", { style, title });
}

/** Create an element that covers the overlay and draws a polygon of [x, y] `points`, normalized to 0..1. */
export function createOutline(points, color, title) {
  const polygon = createSvgElement("polygon", {
    points: points.join(" "),
    fill: "none",
    stroke: "currentColor",
    "stroke-width": 2,
    "vector-effect": "non-scaling-stroke",
    "pointer-events": "all",
  });
  const svg = createSvgElement("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", width: "100%", height: "100%" });
  svg.append(polygon);
  return h(".box", { style: { inset: 0, border: "none", color, pointerEvents: "none" }, title }, svg);
}

function createSvgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/**
 * Return the image's offset along one axis. The offset and the image's `size` are fractions of the thumbnail. An image
 * that fits is centered; in a larger one, the normalized coordinate `center` is centered as far as its edges allow.
 */
function computeOffset(size, center) {
  return size <= 1 ? (1 - size) / 2 : clamp(0.5 - center * size, 1 - size, 0);
}

/** Return the CSS size and position that fit `image` into the thumbnail and zoom in on `focusBox`. */
function computeImageStyle(image, [left, top, right, bottom]) {
  const relativeAspectRatio = image.naturalWidth / image.naturalHeight / THUMBNAIL_ASPECT_RATIO;
  const fittedWidth = Math.min(relativeAspectRatio, 1);
  const fittedHeight = Math.min(1 / relativeAspectRatio, 1);
  const boxSize = Math.max((right - left) * fittedWidth, (bottom - top) * fittedHeight);
  const zoom = clamp(FOCUS_BOX_FRACTION / boxSize, 1, MAX_ZOOM);
  const width = fittedWidth * zoom;
  const height = fittedHeight * zoom;
  return {
    width: formatPercent(width),
    height: formatPercent(height),
    left: formatPercent(computeOffset(width, (left + right) / 2)),
    top: formatPercent(computeOffset(height, (top + bottom) / 2)),
  };
}

/** Create a thumbnail that is zoomed in on `focusBox`. Boxes are appended to its `overlay` property. */
export function createThumbnail(path, alt, focusBox = [0, 0, 1, 1]) {
  const image = h("img", { alt });
  const overlay = h(".overlay", image);
  const thumbnail = h(".thumbnail", overlay);
  thumbnail.overlay = overlay;
  image.onload = () => {
    Object.assign(overlay.style, computeImageStyle(image, focusBox));
    thumbnail.classList.add("loaded");
  };
  const showImage = (url) => {
    image.src = url;
  };
  const showError = (error) => thumbnail.replaceChildren(h("span", error.message));
  getImageUrl(path).then(showImage, showError);
  return thumbnail;
}
