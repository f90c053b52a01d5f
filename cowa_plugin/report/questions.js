// The labeling page. `job.download` is set in `questions.html`, and null under `cowa label`.
// A label is an index into `job.classes`. The server and `commands/queries.py` build `state`.
const DIGIT_KEY_COUNT = 9;  // With at most this many classes, each class has the same key for every image.
const MAX_MATCH_COUNT = 50;
const MAX_ZOOM = 32;
const MIN_CLICK_INTERVAL = 300;  // In milliseconds. Some browsers report a double tap as two single clicks.
const POLL_INTERVAL = 500;

const getElement = id => document.getElementById(id);
const [image, viewport, search, dialog] = ["image", "viewport", "search", "dialog"].map(getElement);
const knownLabels = [...job.classes.keys()].filter(label => label !== job.unknownLabel);
const skippedIds = new Set();
const undoStack = [];
let state = job.state;
let current;
let displayedId;  // The item whose image has loaded. No other item can be labeled.
let isSaving = false;
let zoom = 1;
let lastClickTime = -Infinity;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function showError(message) {
  Object.assign(getElement("error"), {textContent: message, hidden: !message});
}

const getLabel = item => state.labels[item.id] ?? item.givenLabel;
const isPending = item => getLabel(item) === null && !skippedIds.has(item.id);
const findItem = id => state.items.find(item => item.id === id);
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// Storage: the server's CSV file, or one `localStorage` entry per label, so that tabs cannot overwrite each other.

async function sendRequest(method, path, body) {
  const options = {method, headers: {"Content-Type": "application/json"}, body: JSON.stringify(body)};
  const response = await fetch(path, options).catch(() => null);
  const content = await response?.json().catch(() => null);
  if (!content) throw new Error("The server has stopped. Earlier labels are saved: run cowa label again, and open its address.");
  if (!response.ok) throw new Error(content.error);
  if (content.version > state.version) setState(content);
}

function readLocalLabels() {
  const entries = state.items.map(({id}) => [id, JSON.parse(localStorage.getItem(`${job.download.storageKey}:${id}`))]);
  return Object.fromEntries(entries.filter(([, label]) => label !== null));
}

function writeLocalLabel(id, label) {
  localStorage.setItem(`${job.download.storageKey}:${id}`, JSON.stringify(label));
}

function migrateLocalLabels() {  // Version 0.2 stored one list of [path, class name] pairs.
  for (const [path, name] of JSON.parse(localStorage.getItem(job.download.legacyStorageKey) ?? "[]")) {
    const item = state.items.find(item => item.path === path);
    const isUnset = item && localStorage.getItem(`${job.download.storageKey}:${item.id}`) === null;
    if (isUnset && job.classes.includes(name)) writeLocalLabel(item.id, job.classes.indexOf(name));
  }
}

async function saveLabel(id, label) {
  isSaving = true;
  try {
    if (job.download) {
      writeLocalLabel(id, label);
      setState({...state, labels: readLocalLabels()});
    } else {
      await sendRequest("PUT", `labels/${id}`, {label});
    }
    showError("");
    return true;
  } catch (error) {
    showError(`This label was not saved. ${error.message}`);
    return false;
  } finally {
    isSaving = false;
  }
}

function setState(nextState) {
  const previous = state;
  state = nextState;
  if (state.error && state.error !== previous.error) showError(`Adaptation failed: ${state.error}`);
  if (state.items.map(item => item.id).join() !== previous.items.map(item => item.id).join()) createThumbnails();
  const item = findItem(current.id);
  if (item) current = item;
  else showItem(findFirstPending());
  if (JSON.stringify([state.items, state.labels]) !== JSON.stringify([previous.items, previous.labels])) renderLabels();
  if (state.result?.directory !== previous.result?.directory) {
    showItem(findFirstPending());
    showResult();
  }
  renderStatus();
}

// Actions

const findFirstPending = () => state.items.find(isPending) ?? state.items.at(-1);

function showNextItem() {
  showItem(state.items.slice(state.items.indexOf(current) + 1).find(isPending) ?? state.items.find(isPending) ?? current);
}

async function setLabel(label) {
  if (isSaving || (displayedId !== current.id && label !== null)) return;
  const {id} = current;
  const previousLabel = state.labels[id] ?? null;
  if (!await saveLabel(id, label)) return;
  undoStack.push({id, previousLabel, label});
  skippedIds.delete(id);
  if (label !== null && current.id === id) showNextItem();
}

function skipItem() {
  if (isSaving) return;
  undoStack.push({id: current.id});
  skippedIds.add(current.id);
  showNextItem();
}

async function undoAction() {
  if (isSaving || !undoStack.length) return;
  const {id, previousLabel, label} = undoStack.at(-1);
  const isUnchanged = (state.labels[id] ?? null) === label;  // Another tab's later label is kept.
  if (isUnchanged && !await saveLabel(id, previousLabel)) return;
  undoStack.pop();
  skippedIds.delete(id);
  showItem(findItem(id) ?? current);
}

function moveSelection(offset) {
  showItem(state.items[state.items.indexOf(current) + offset] ?? current);
}

function ignoreDoubleClick(action) {
  return event => {
    const isRepeated = event.detail > 1 || (event.detail && event.timeStamp - lastClickTime < MIN_CLICK_INTERVAL);
    if (isRepeated) return;
    lastClickTime = event.timeStamp;
    action();
  };
}

// The file and the output directory are named by their content, so a later download never collides with them.
function downloadLabels() {
  const {classCells, pathCells, command, storageKey} = job.download;
  const quoteCell = text => `"${text.replaceAll('"', '""')}"`;
  const labels = Object.entries(readLocalLabels());
  const rows = labels.map(([id, label]) => [pathCells[id], classCells[label]].map(quoteCell));
  const text = ["path,label", ...rows, ""].join("\r\n");
  const bytes = new TextEncoder().encode(storageKey + text);
  const hash = bytes.reduce((value, byte) => Math.imul(value ^ byte, 0x01000193) >>> 0, 0x811c9dc5);  // FNV-1a.
  const suffix = hash.toString(16).padStart(8, "0");
  const filename = `labels-${suffix}.csv`;
  createElement("a", {href: URL.createObjectURL(new Blob([text], {type: "text/csv"})), download: filename}).click();
  getElement("dialog-title").textContent = `Saved ${formatCount(rows.length, "label")}`;
  getElement("filename").textContent = filename;
  getElement("command").textContent = `${command}-${suffix} --labels ${filename}`;
  dialog.showModal();
}

// Rendering

function showItem(item) {
  const isNewImage = item.id !== current?.id;
  current = item;
  search.value = "";
  search.blur();
  getElement("path").title = getElement("path").firstChild.textContent = item.path;
  if (isNewImage) loadImage(item);
  renderLabels();
  renderStatus();
  getElement("thumbnails").querySelector("[aria-current=true]").scrollIntoView({inline: "center", block: "nearest"});
}

const getImageUrl = (id, route) => job.download ? job.download.images[id] : `${route}/${id}`;

function loadImage(item) {
  const showPlaceholder = textContent => Object.assign(getElement("placeholder"), {textContent, hidden: !textContent});
  image.hidden = true;
  displayedId = undefined;
  if (!job.hasImages) {
    displayedId = item.id;
    return showPlaceholder(`${item.path}: the target is embeddings, so there is no image.`);
  }
  showPlaceholder("");
  image.onerror = () => showPlaceholder("This image cannot be loaded.");
  image.onload = () => {
    image.hidden = false;
    displayedId = item.id;
    setZoom(1);
  };
  image.src = getImageUrl(item.id, "images");
  const next = state.items.slice(state.items.indexOf(item) + 1).find(isPending);
  if (next) new Image().src = getImageUrl(next.id, "images");
}

// `zoom` is relative to the size that fits the viewport. The image point under `anchor` does not move.
function setZoom(value, anchor) {
  const bounds = viewport.getBoundingClientRect();
  const {clientX, clientY} = anchor ?? {clientX: bounds.x + bounds.width / 2, clientY: bounds.y + bounds.height / 2};
  const before = image.getBoundingClientRect();
  zoom = Math.min(MAX_ZOOM, Math.max(1, value));
  const scale = zoom * Math.min(bounds.width / image.naturalWidth, bounds.height / image.naturalHeight);
  Object.assign(image.style, {width: `${scale * image.naturalWidth}px`, height: `${scale * image.naturalHeight}px`});
  image.classList.toggle("zoomed", zoom > 1);
  const after = image.getBoundingClientRect();
  viewport.scrollBy(
    after.x + (clientX - before.x) / before.width * after.width - clientX,
    after.y + (clientY - before.y) / before.height * after.height - clientY,
  );
  getElement("zoom-out").disabled = zoom === 1;
}

// Match every word of `text`, ignoring case, accents and separators. Exact matches come first, then prefixes.
function searchClasses(text) {
  const normalize = name => name.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[\s_]+/g, " ").trim();
  const query = normalize(text);
  const words = query.split(" ");
  const getRank = name => [name === query, name.startsWith(query), ` ${name}`.includes(` ${query}`), true].indexOf(true);
  return knownLabels
    .map(label => ({label, name: normalize(job.classes[label])}))
    .filter(({name}) => words.every(word => name.includes(word)))
    .sort((first, second) => getRank(first.name) - getRank(second.name))
    .map(({label}) => label);
}

function listVisibleLabels() {
  if (search.value.trim()) return searchClasses(search.value);
  if (knownLabels.length <= DIGIT_KEY_COUNT) return knownLabels;
  return [...new Set([...current.candidates, getLabel(current)])].filter(label => label !== null && label !== job.unknownLabel);
}

function renderClasses() {
  const labels = listVisibleLabels();
  const hadFocus = getElement("classes").contains(document.activeElement);
  const buttons = labels.slice(0, MAX_MATCH_COUNT).map((label, index) => {
    const key = search.value.trim() ? (index ? "" : "↵") : `${index + 1}`;
    return createElement(
      "button", {ariaPressed: label === getLabel(current), onclick: ignoreDoubleClick(() => setLabel(label))},
      key && createElement("kbd", {}, key),
      createElement("span", {}, job.classes[label]),
      label === current.candidates[0] ? createElement("small", {}, "most likely") : "",
    );
  });
  const omittedCount = labels.length - buttons.length;
  const note = omittedCount ? `${omittedCount} more classes match.` : !labels.length && "No class matches.";
  getElement("classes").replaceChildren(...buttons, note ? createElement("p", {className: "note"}, note) : "");
  if (hadFocus) buttons[0]?.focus();
}

function createThumbnails() {
  const buttons = state.items.map(({id, path}) => createElement(
    "button", {title: path, tabIndex: -1, onclick: () => showItem(findItem(id))},
    job.hasImages ? createElement("img", {alt: "", loading: "lazy", src: getImageUrl(id, "thumbnails")}) : "",
    createElement("span", {}),
  ));
  const note = `${formatCount(state.omittedLabelCount, "earlier label")} not shown`;
  getElement("thumbnails").replaceChildren(state.omittedLabelCount ? createElement("p", {className: "note"}, note) : "", ...buttons);
}

function renderLabels() {
  getElement("thumbnails").querySelectorAll("button").forEach((button, index) => {
    const item = state.items[index];
    const label = getLabel(item);
    button.ariaCurrent = item === current;
    button.classList.toggle("labeled", label !== null);
    button.lastChild.textContent = job.classes[label] ?? (skippedIds.has(item.id) ? "skipped" : index + 1);
  });
  getElement("position").textContent = `${state.items.indexOf(current) + 1} / ${state.items.length}`;
  getElement("unknown").ariaPressed = getLabel(current) === job.unknownLabel;
  getElement("clear").disabled = !(current.id in state.labels);
  renderClasses();
}

// The same rule as `select_holdout_indices`: the labels in the longest prefix that has few enough skips.
function countHoldoutLabels(labeledIds) {
  let [labelCount, holdoutCount] = [0, 0];
  state.randomOrder.forEach(([id, isGiven], index) => {
    if (!isGiven && !labeledIds.has(id)) return;
    labelCount += 1;
    if (labelCount / (index + 1) >= job.minResponseRate) holdoutCount = labelCount;
  });
  return holdoutCount;
}

// Return how many of `items`, labeled in order, complete the held-out sample, or null if all are too few.
function countMissingLabels(items) {
  const labeledIds = new Set(Object.keys(state.labels));
  for (let count = 0; count <= items.length; labeledIds.add(items[count++]?.id)) {
    if (countHoldoutLabels(labeledIds) >= state.requiredHoldoutCount) return count;
  }
  return null;
}

function describeVerdictProgress() {
  if (state.requiredHoldoutCount === null) return state.conclusion;
  const pending = state.items.filter(isPending);
  const skipped = state.items.filter(item => getLabel(item) === null && !isPending(item));
  const count = countMissingLabels([...pending, ...skipped]);
  const action = job.download ? "save them and adapt" : "adapt";
  if (count === 0) return `Enough labels to try for a verdict: ${action} again.`;
  if (count === null) {
    const holdoutCount = countHoldoutLabels(new Set(state.items.map(item => item.id)));
    return `A verdict needs about ${pending.length + skipped.length + state.requiredHoldoutCount - holdoutCount} more labels, more than this page has.`;
  }
  const skippedCount = count - pending.length;
  return `A verdict needs ${state.conclusion ? "about" : "at least"} ${formatCount(count, "more label")}` +
    (skippedCount > 0 ? `, including ${skippedCount} that you skipped.` : ".");
}

function renderStatus() {
  const labelCount = state.items.filter(item => getLabel(item) !== null).length;
  getElement("count").textContent = `${labelCount} of ${state.items.length} labeled`;
  getElement("hint").textContent = describeVerdictProgress();
  getElement("undo").disabled = !undoStack.length;
  if (job.download) return getElement("save").disabled = !Object.keys(state.labels).length;
  getElement("adapt").disabled = !state.hasNewLabels || Boolean(state.progress);
  getElement("task").hidden = !state.progress;
  getElement("task-name").textContent = state.progress?.description;
  if (state.progress?.fraction) getElement("progress").value = state.progress.fraction;
  else getElement("progress").removeAttribute("value");
}

function showResult() {
  const {summary, model, changes, changesTitle} = state.result;
  getElement("dialog-title").textContent = summary[0];
  getElement("summary").replaceChildren(...summary.slice(1).map(line => createElement("p", {}, line)));
  getElement("model").textContent = model;
  getElement("changes-title").textContent = changesTitle;
  getElement("changes").replaceChildren(...changes.map(([id, path, before, after]) => createElement(
    "figure", {title: path},
    job.hasImages ? createElement("img", {alt: path, src: `thumbnails/${id}`}) : createElement("code", {}, path),
    createElement("figcaption", {}, createElement("s", {className: "note"}, before), createElement("b", {}, after)),
  )));
  if (!dialog.open) dialog.showModal();
}

// Input

function handleSearchKey(event) {
  const [firstMatch] = search.value.trim() ? searchClasses(search.value) : [];
  if (event.key === "Enter" && firstMatch !== undefined) setLabel(firstMatch);
  else if (event.key === "Escape") showItem(current);
  else if (event.key === "ArrowDown") getElement("classes").querySelector("button")?.focus();
  else return;
  event.preventDefault();
}

function getKeyAction({key, code, target}) {
  const digit = Number((/^\d$/.test(key) ? key : /^Digit(\d)$/.exec(code)?.[1]) ?? NaN);  // AZERTY shifts its digits.
  const focusSibling = name => getElement("classes").contains(target) ? (target[name] ?? search).focus() : null;
  const shortcuts = {
    "/": () => search.focus(), "+": () => setZoom(2 * zoom), "=": () => setZoom(2 * zoom), "-": () => setZoom(zoom / 2),
    s: skipItem, z: undoAction, delete: () => setLabel(null), backspace: () => setLabel(null), escape: () => showItem(current),
    arrowleft: () => moveSelection(-1), arrowright: () => moveSelection(1),
    arrowup: () => focusSibling("previousElementSibling"), arrowdown: () => focusSibling("nextElementSibling"),
  };
  const label = digit === 0 ? job.unknownLabel : search.value.trim() ? null : listVisibleLabels()[digit - 1];
  return shortcuts[key.toLowerCase()] ?? (Number.isInteger(label) ? () => setLabel(label) : null);
}

document.onkeydown = event => {
  const hasModifier = event.altKey || ((event.ctrlKey || event.metaKey) && event.key !== "z");
  if (dialog.open || hasModifier || event.isComposing) return;
  if (event.repeat && event.key === "Enter") return event.preventDefault();
  if (event.target === search) return handleSearchKey(event);
  const action = getKeyAction(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) action();
};

let dragDistance = 0;
image.onpointerdown = () => dragDistance = 0;
image.onpointermove = event => {
  if (event.pointerType !== "mouse" || !event.buttons) return;
  dragDistance += Math.hypot(event.movementX, event.movementY);
  viewport.scrollBy(-event.movementX, -event.movementY);
};
image.onclick = event => dragDistance < 5 && setZoom(zoom > 1 ? 1 : 3, event);
viewport.addEventListener("wheel", event => {
  event.preventDefault();
  setZoom(zoom * 1.002 ** -event.deltaY, event);
}, {passive: false});
new ResizeObserver(() => setZoom(zoom)).observe(viewport);
getElement("zoom-in").onclick = () => setZoom(2 * zoom);
getElement("zoom-out").onclick = () => setZoom(zoom / 2);
getElement("unknown").onclick = ignoreDoubleClick(() => setLabel(job.unknownLabel));
getElement("skip").onclick = ignoreDoubleClick(skipItem);
getElement("clear").onclick = () => setLabel(null);
getElement("undo").onclick = undoAction;
getElement("unknown").hidden = job.unknownLabel === null;
search.hidden = knownLabels.length <= DIGIT_KEY_COUNT;
search.placeholder = `Search ${knownLabels.length.toLocaleString("en")} classes${matchMedia("(pointer: coarse)").matches ? "" : "  ( / )"}`;
search.oninput = renderClasses;

async function pollState(previousError) {
  const error = await sendRequest("GET", "state").catch(error => error.message);
  if (error !== previousError) showError(error);
  setTimeout(pollState, POLL_INTERVAL, error);
}

if (job.download) {
  try {
    migrateLocalLabels();
    state.labels = readLocalLabels();
  } catch (error) {
    showError(`This browser blocks local storage; use cowa label or questions.csv. ${error.message}`);
  }
  window.onstorage = () => setState({...state, labels: readLocalLabels()});
  getElement("save").onclick = downloadLabels;
} else {
  getElement("show-result").onclick = showResult;
  getElement("adapt").onclick = () => {
    showError(state.error = "");
    sendRequest("POST", "adapt").catch(error => showError(error.message));
  };
  setTimeout(pollState, POLL_INTERVAL);
}
// Unlabeled images before the last label were skipped.
state.items.slice(0, state.items.findLastIndex(item => item.id in state.labels) + 1)
  .filter(isPending).forEach(item => skippedIds.add(item.id));
createThumbnails();
showItem(findFirstPending());
