import { drawConversation } from "./conversation.js";
import { $ } from "./dom.js";
import { drawConversations, drawOverview } from "./overview.js";

const PAGE = 25;
const REFRESH_MS = 2000;
const state = { offset: 0, conversation: null, step: null, capture: false, refreshes: 0, troubleUntil: 0 };
const openId = () => (/^#[0-9a-f]+$/.test(location.hash) ? location.hash.slice(1) : null);

async function admin(path, body) {
  const response = await fetch(`admin/${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { Authorization: `Bearer ${sessionStorage.getItem("token")}` },
    signal: AbortSignal.timeout(10000),
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error.message), { status: response.status });
  return answer;
}

function say(trouble, forMs = 0) {
  if (!trouble && Date.now() < state.troubleUntil) return;
  state.troubleUntil = Date.now() + forMs;
  $("trouble").textContent = trouble;
  $("trouble").hidden = !trouble;
}

function showTrouble(error, forMs) {
  if (error.status === 401) sessionStorage.removeItem("token");
  if (error.status === 401) say("That is not this proxy's admin token.", 6000);
  else say(error.status ? error.message : "Can't reach the proxy, so these figures may be old. Trying again.", forMs);
}

async function refresh() {
  const signedIn = Boolean(sessionStorage.getItem("token"));
  $("sign-in").hidden = signedIn;
  document.querySelector("main").hidden ||= !signedIn;
  if (!signedIn) return;
  const [id, mine] = [openId(), ++state.refreshes];
  try {
    const [overview, listing, conversation] = await Promise.all([
      admin("overview"),
      admin(`conversations?${$("filter").value}&limit=${PAGE}&offset=${state.offset}`),
      id && admin(`conversations/${id}`).catch((error) => (error.status === 404 ? null : Promise.reject(error))),
    ]);
    if (mine !== state.refreshes) return;
    say(id && !conversation ? "There is no such conversation. It may have expired." : "");
    document.querySelector("main").hidden = false;
    const isNewlyOpen = conversation && conversation.id !== state.conversation?.id;
    Object.assign(state, { conversation, capture: overview.capture, step: isNewlyOpen ? null : state.step });
    drawOverview(overview);
    drawConversations(listing.conversations, id);
    $("newer").hidden = state.offset === 0;
    $("older").hidden = listing.next_offset === null;
    drawDetail();
    if (isNewlyOpen) $("detail").focus();
  } catch (error) {
    showTrouble(error);
    if (error.status === 401) refresh();
  }
}

// Until a step is chosen, the timeline follows the latest.
const chosenStep = () => state.step ?? state.conversation.calls.length - 1;

function drawDetail() {
  $("detail").hidden = !state.conversation;
  if (!state.conversation) return;
  drawConversation(state.conversation, chosenStep(), state.capture);
  if (state.step === null) $("timeline").scrollTop = $("timeline").scrollHeight;
}

function chooseStep(index) {
  state.step = Math.max(0, Math.min(index, state.conversation.calls.length - 1));
  drawDetail();
  $("timeline").querySelector(".chosen button")?.focus();
}

async function change(path, body, thenFocus) {
  await admin(path, body).catch((error) => showTrouble(error, 6000));
  await refresh();
  thenFocus?.focus();
}

function turnPage(offset) {
  state.offset = offset;
  refresh();
}

function closeDetail() {
  $("conversations").querySelector(".chosen a")?.focus();
  location.hash = "";
}

function arrive() {
  // The token travels in the fragment, which no server or log sees, and is taken out of the address at once.
  if (location.hash.startsWith("#token=")) {
    sessionStorage.setItem("token", decodeURIComponent(location.hash.slice(7)));
    history.replaceState(null, "", location.pathname);
  }
  refresh();
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  state.troubleUntil = 0;
  refresh();
};
$("controls").onsubmit = (event) => {
  event.preventDefault();
  change(`conversations/${state.conversation.id}/resume`, { add_usd: $("add-usd").value.trim() || null }, $("stop"));
  $("add-usd").value = "";
};
$("stop").onclick = () => change(`conversations/${state.conversation.id}/stop`, {}, $("resume"));
$("close").onclick = closeDetail;
$("filter").onchange = () => turnPage(0);
$("older").onclick = () => turnPage(state.offset + PAGE);
$("newer").onclick = () => turnPage(state.offset - PAGE);
$("agents").onclick = ({ target: { dataset } }) => {
  if (dataset.change === "resume" || (dataset.change && confirm(`Pause ${dataset.key}? Its calls in flight end, and new ones are refused.`))) {
    change(`agents/${encodeURIComponent(dataset.key)}/${dataset.change}`, {});
  }
};
$("conversations").onclick = ({ target }) => {
  const id = target.closest("tr")?.dataset.id;
  if (id) location.hash = id;
};
$("timeline").onclick = ({ target }) => {
  const index = target.closest("tr")?.dataset.index;
  if (index) chooseStep(Number(index));
};
$("detail").onkeydown = (event) => {
  const move = { ArrowUp: -1, ArrowDown: 1, Home: -Infinity, End: Infinity }[event.key];
  if (event.key === "Escape") closeDetail();
  if (move && event.target.tagName !== "INPUT") {
    event.preventDefault();
    chooseStep(chosenStep() + move);
  }
};
addEventListener("hashchange", arrive);
arrive();
(async () => {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    if (!document.hidden) await refresh();
  }
})();
