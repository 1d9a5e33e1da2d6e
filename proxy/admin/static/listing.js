// The list of conversations, with its search and filters.

import { address, fieldsOf, go, link, query, showIn } from "./address.js";
import { ask } from "./admin.js";
import { $, count, dotted, el, empty, fill, plural, table, usd } from "./dom.js";
import { nameOf, status, tagsOf, wouldStop } from "./status.js";

const PAGE = 25;
const FILTERS = ["q", "status", "agent", "tag", "from", "to"];
const TYPING_MS = 250;
const HOLD_MS = 5000;
let shown = { asked: "", rows: [] };
let isPointedAt = false;
let heldUntil = 0;
let typing;

export async function showListing(overview, hasMoved, isLatest) {
  const now = address();
  const filters = Object.fromEntries(FILTERS.map((name) => [name, now[name]]));
  const asked = String(query({ ...filters, sort: now.sort || "burn", offset: now.offset, limit: PAGE }));
  if (hasMoved) showIn($("filters"));
  if (hasMoved && (now.agent || now.tag || now.from || now.to)) $("filters").querySelector("details").open = true;
  const listing = await ask(`conversations?${asked}`).catch((error) => (error.status === 400 ? error : Promise.reject(error)));
  if (!isLatest()) return;
  $("newer").hidden = !(now.offset > 0);
  $("older").hidden = !listing.next_offset;
  if (listing instanceof Error) return draw(asked, [], listing.message, "");
  if (isPointedAt || now.id) holdOrder();
  const isHeld = asked === shown.asked && Date.now() < heldUntil;
  const rows = isHeld ? await inSameOrder(listing.conversations) : listing.conversations;
  if (!isLatest()) return;
  const first = Number(now.offset ?? 0);
  const total = `${listing.has_more_than_count ? "over " : ""}${plural(listing.count, "conversation")}`;
  const nothing = Object.values(filters).some(Boolean) || first ? "No conversations match."
    : `Nothing here yet. Point an agent's base_url at ${new URL("v1", location)} and its conversations appear.`;
  const found = listing.count > PAGE ? `${count(first + 1)} to ${count(first + listing.conversations.length)} of ${total}` : total;
  draw(asked, rows, nothing, dotted(found, rows.some((c, at) => c.id !== listing.conversations[at]?.id) && "order held"));
}

const holdOrder = () => (heldUntil = Date.now() + HOLD_MS);

// While someone is pointing at the list or reading from it, its rows keep their places. New ones go at the end.
async function inSameOrder(fresh) {
  const byId = new Map(fresh.map((c) => [c.id, c]));
  const alone = async (c) => (await ask(`conversations?q=${c.id}&limit=1`)).conversations[0];
  const kept = (await Promise.all(shown.rows.map((c) => byId.get(c.id) ?? alone(c)))).filter(Boolean);
  return [...kept, ...fresh.filter((c) => !kept.some(({ id }) => id === c.id))].slice(0, PAGE);
}

function draw(asked, rows, nothing, found) {
  shown = { asked, rows };
  $("found").textContent = rows.length ? found : "";
  if (!rows.length) return fill("conversations", empty(nothing));
  const columns = [["Conversation"], ["Status"], ["Steps", "number.extra"], ["Spent", "number"], ["A minute", "number"]];
  fill("conversations", table(columns, rows.map((c) => [
    c.id === address().id ? "tr.choice.chosen" : "tr.choice", { "data-id": c.id },
    [el("a", { href: link({ id: c.id }), "data-key": c.id }, nameOf(c)), el(".muted.fine", dotted(c.agent, c.model, ...tagsOf(c)))],
    el(".row.wrap.tight", status(c), wouldStop(c)), count(c.steps), usd(c.spent_usd), c.burn_usd_per_minute ? usd(c.burn_usd_per_minute) : "–",
  ])));
}

const filter = () => go({ ...fieldsOf($("filters")), offset: "" }, { replace: true });
const turnPage = (pages) => go({ offset: Math.max(0, Number(address().offset ?? 0) + pages * PAGE) });

$("filters").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(filter, TYPING_MS);
};
$("filters").onsubmit = (event) => {
  event.preventDefault();
  filter();
};
$("older").onclick = () => turnPage(1);
$("newer").onclick = () => turnPage(-1);
$("conversations").onpointerenter = $("conversations").onpointerleave = ({ type }) => (isPointedAt = type === "pointerenter");
$("conversations").onpointerdown = $("conversations").onkeydown = () => void holdOrder();
$("conversations").onclick = (event) => {
  const id = event.target.closest("tr")?.dataset.id;
  if (!id || event.metaKey || event.ctrlKey) return;
  event.preventDefault();
  go({ id });
};
