// Creates DOM elements. No string is ever parsed as HTML, so labels and file names cannot inject markup.

const OMITTED_CHILDREN = [null, undefined, false, ""];

function setProperties(element, properties) {
  for (const [name, value] of Object.entries(properties)) {
    if (name === "style") Object.assign(element.style, value);
    else element[name] = value;
  }
}

/**
 * Create an element from `selector` ("tag.class"; the default tag is div), as in hyperscript. A plain object among
 * `children` sets the element's properties, and arrays are flattened.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const child of children.flat(Infinity)) {
    if (OMITTED_CHILDREN.includes(child)) continue;
    if (child.constructor === Object) setProperties(element, child);
    else element.append(child);
  }
  return element;
}

/**
 * Create an element whose children are `render(selectState(overview))`. `updateViews` renders it again only when the
 * state changes, and keeps the keyboard focus on an element with an id.
 */
export function createView(selector, selectState, render) {
  const element = h(selector);
  let renderedJson;
  element.dataset.view = "";
  element.update = (overview) => {
    const state = selectState(overview);
    const json = JSON.stringify(state);
    if (json === renderedJson) return;
    renderedJson = json;
    const focusedId = element.contains(document.activeElement) && document.activeElement.id;
    const content = h("", render(state));
    element.replaceChildren(...content.childNodes);
    if (focusedId) document.getElementById(focusedId)?.focus();
  };
  return element;
}

export function updateViews(root, overview) {
  for (const view of root.querySelectorAll("[data-view]")) view.update(overview);
}
