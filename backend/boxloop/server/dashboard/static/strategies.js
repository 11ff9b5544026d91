// Describes the query strategies beside the Strategy menu.

import { createView, h } from "./dom.js";

const DEFAULT_DESCRIPTION =
  "Typical images that are unlike the labeled ones, uncertain, and rich in classes that the labels lack.";

/** What each built-in strategy puts first in the queue. */
const DESCRIPTIONS = {
  default: `${DEFAULT_DESCRIPTION} Prefers those that need few corrections.`,
  blend: `${DEFAULT_DESCRIPTION} Ignores how many corrections they need.`,
  thrifty: `${DEFAULT_DESCRIPTION} Strongly prefers those that need few corrections.`,
  "image-coverage": "The image that represents most of the pool that is not yet covered.",
  "object-coverage": "The image whose detected objects represent most of those that are not yet covered.",
  cald:
    "Images whose boxes are only halfway consistent under augmentation; " +
    "among those, images with classes that the labels lack. Needs a trained model.",
  "ls+c": "Images with boxes that move under noise, beside a box that is uncertain. Needs a trained model.",
  "lt/c":
    "Images with a box that is confident but far from its proposal, or uncertain but close to it. " +
    "Needs a trained quick or faster-rcnn model.",
  entropy: "The image with the box whose class, background included, is least decided. Needs a trained model.",
  uncertainty: "The image with the box whose confidence is nearest to 0.4. Needs a trained model.",
  confidence: "The image with the most confident box, which is the quickest to verify. Needs a trained model.",
  schedule: "Confident boxes at first, and uncertain ones from 100 labeled images. Needs a trained model.",
  random: "Any image, in random order.",
};

function describeStrategy(name) {
  const key = name.toLowerCase();
  return Object.hasOwn(DESCRIPTIONS, key)
    ? DESCRIPTIONS[key]
    : "The images that this plugin ranks highest; see its documentation.";
}

const renderDefinition = (name) => [h("dt", name), h("dd", describeStrategy(name))];

export function createStrategyHelp() {
  const renderCurrent = (name) => `First in the queue: ${describeStrategy(name)}`;
  const renderAll = (names) => names.map(renderDefinition);
  const currentView = createView("p.muted", (overview) => overview.status.strategy, renderCurrent);
  const listView = createView("dl", (overview) => overview.options.strategy, renderAll);
  return h(".strategy-help", currentView, h("details", h("summary", "Compare all strategies"), listView));
}
