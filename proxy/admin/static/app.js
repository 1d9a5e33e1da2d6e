// Signing in, choosing a view, and keeping it fresh.

import { address, query } from "./address.js";
import { ask, insist, token, unsent } from "./admin.js";
import { showBudgets } from "./budgets.js";
import { showConversation } from "./conversation.js";
import { showCosts } from "./costs.js";
import { $, say } from "./dom.js";
import { showKeys } from "./keys.js";
import { showListing } from "./listing.js";
import { showOverview } from "./overview.js";
import { showWaiting } from "./waiting.js";

const REFRESH_MS = 2000;
const WRONG_TOKEN = "That is not this proxy's admin token.";
const VIEWS = { "": [showOverview, showListing, showConversation], costs: [showCosts], budgets: [showBudgets], keys: [showKeys] };
const main = document.querySelector("main");
const lastAddresses = new Map(); // by view
let refreshes = 0;
let freshAt = null;

// Each view is given the overview, whether the user has just moved, and a test of whether it may still draw.
async function refresh(hasMoved = false) {
  const mine = ++refreshes;
  const isLatest = () => mine === refreshes;
  const view = Object.hasOwn(VIEWS, address().view ?? "") ? address().view ?? "" : "";
  lastAddresses.set(view, location.hash);
  $("sign-in").hidden = Boolean(token.get());
  if (!token.get()) {
    showTrouble(null);
    return showSignedIn(false);
  }
  try {
    for (const [path, words] of unsent) await insist(path, words).catch((error) => say("undone", `Could not ${words}. ${error.message}`));
    const overview = await ask("overview");
    if (!isLatest()) return;
    showSignedIn(true);
    for (const each of main.querySelectorAll("[data-view]")) each.hidden = each.dataset.view !== view;
    showTabs(view);
    $("mode").hidden = overview.mode !== "shadow";
    $("read-only").hidden = overview.may_change;
    main.classList.toggle("read-only", !overview.may_change);
    await Promise.all([showWaiting, ...VIEWS[view]].map((show) => show(overview, hasMoved, isLatest)));
    freshAt = new Date();
    showTrouble(null);
  } catch (error) {
    if (error.status !== 401) return isLatest() && showTrouble(error);
    token.forget();
    say("token-trouble", WRONG_TOKEN);
    refresh();
  }
}

// A tab leads back to where the user left its view. That of the present view starts it afresh.
function showTabs(view) {
  for (const tab of document.querySelectorAll("nav a")) {
    const own = tab.dataset.view;
    tab.ariaCurrent = own === view ? "page" : null;
    tab.href = (own !== view && lastAddresses.get(own)) || `#${query({ view: own })}`;
  }
}

function showSignedIn(isSignedIn) {
  main.hidden = document.querySelector("nav").hidden = !isSignedIn;
}

function showTrouble(error) {
  const old = error && `${error.message} ${freshAt ? `These figures are from ${freshAt.toLocaleTimeString()}. ` : ""}Trying again.`;
  const next = token.get() ? "Keep this page open" : "Enter the token here";
  const waiting = unsent.size && `Not yet done: ${[...unsent.values()].join(", ")}. ${next}, and it will be sent again.`;
  $("trouble").textContent = [old, waiting].filter(Boolean).join(" ");
  $("trouble").hidden = !$("trouble").textContent;
  main.classList.toggle("stale", Boolean(error));
}

function signIn(pasted) {
  say("token-trouble", token.set(pasted) ? "" : `${WRONG_TOKEN} A token has only plain letters, digits and signs.`);
}

function arrive() {
  // The token travels in the fragment, which no server or log sees, and is taken out of the address at once.
  const [, given, rest] = location.hash.match(/^#token=([^&]*)&?(.*)/) ?? [];
  if (given !== undefined) {
    history.replaceState(null, "", rest ? `#${rest}` : location.pathname);
    signIn(new URLSearchParams(`token=${given.replaceAll("+", "%2B")}`).get("token"));
  }
  refresh(true);
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  signIn($("token").value);
  refresh(true);
};
$("undone").onclick = () => say("undone", "");
addEventListener("hashchange", arrive);
addEventListener("refresh", () => refresh(true));
addEventListener("beforeunload", (event) => unsent.size && event.preventDefault());
arrive();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  if (!document.hidden || unsent.size) await refresh();
}
