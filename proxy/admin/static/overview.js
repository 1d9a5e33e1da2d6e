import { badge, clock, count, el, empty, fill, seconds, sized, table, usd, $ } from "./dom.js";

const STOPS = {
  loop_detected: "loop", budget_exceeded: "budget", step_limit: "steps", time_limit: "time", stopped_by_operator: "operator",
};

export function status(conversation) {
  if (conversation.status === "stopped") return badge("bad", `stopped: ${STOPS[conversation.code] ?? conversation.code}`);
  if (conversation.status === "finished") return badge("plain", "finished");
  if (conversation.looping) return badge("warn", "looping");
  return conversation.idle_seconds > 600 ? badge("plain", "idle") : badge("good", "running");
}

export function drawOverview(overview) {
  $("mode").hidden = overview.mode !== "shadow";
  drawSpend(overview);
  fill("budgets", overview.budgets.length ? overview.budgets.map(budget) : empty("No budgets. Add some under budgets in the policy."));
  fill("upstreams", overview.upstreams.map(upstream));
  fill("agents", overview.agents.map(({ name, paused }) =>
    el(`button.small.${paused ? "danger" : ""}`, { "data-key": name, "data-change": paused ? "resume" : "pause" },
      `${paused ? "Resume" : "Pause"} ${name}`)));
}

function drawSpend({ today, spend_by_minute: minutes }) {
  const peak = Math.max(...minutes.map((minute) => minute.usd));
  const figure = (value, label) => el("", el("strong", value), el("span.muted", label));
  const column = ({ at, usd: amount }) =>
    el("", { title: `${clock(at)}: ${usd(amount)}` }, sized(el(amount ? "i.some" : "i"), "height", peak ? amount / peak : 0));
  fill("spend",
    el(".figures", figure(usd(today.spent_usd), "today (UTC)"), figure(count(today.calls), "calls"), figure(count(today.stops), "stops")),
    el(".chart", { role: "img", "aria-label": `Spend in each of the last 60 minutes, at most ${usd(peak)}` }, minutes.map(column)),
    el(".row.spread.muted.fine", el("span", clock(minutes[0].at)), el("span", `peak ${usd(peak)} a minute`), el("span", "now")));
}

function budget({ name, agent, scope, window, share, spent_usd: spent, max_usd: cap, accounts }) {
  const whose = agent || (scope === "all" ? "everyone" : accounts.length > 1 ? `top ${scope}` : `each ${scope}`);
  const tone = share >= 0.9 ? "bad" : share >= 0.7 ? "warn" : "good";
  return el(".item",
    el(".row.spread", el("span", el("b", name), el("span.muted", ` ${whose}, ${{ total: "in all", day: "today" }[window] ?? `this ${window}`}`)),
      el("span.number", cap === null ? usd(spent) : `${usd(spent)} of ${usd(cap)}`)),
    cap !== null && el(".bar", { role: "meter", "aria-label": name, "aria-valuenow": Math.round(share * 100) }, sized(el(`i.${tone}`), "width", share)));
}

function upstream({ name, attempts, failure_share: failing, seconds: latency, open_breakers: open }) {
  const state = open ? badge("bad", "breaker open") : !attempts ? badge("plain", "no calls yet")
    : failing > 0.1 ? badge("warn", `${Math.round(failing * 100)}% failing`) : badge("good", "healthy");
  return el(".item.row.spread", el("span", el("b", name), attempts > 0 && el("span.muted", ` ${seconds(latency)}`)), state);
}

export function drawConversations(conversations, openId) {
  if (!conversations.length) {
    return fill("conversations", empty(`Nothing here yet. Point an agent's base_url at ${location.origin}/v1 and its runs appear.`));
  }
  const columns = [["Conversation"], ["Status"], ["Steps", "number.extra"], ["Spent", "number"], ["A minute", "number.extra"]];
  fill("conversations", table(columns, conversations.map((c) => [
    c.id === openId ? "tr.chosen" : "tr", { "data-id": c.id },
    [el("a", { href: `#${c.id}`, "data-key": c.id }, c.label || c.id.slice(0, 8)), el(".muted.fine", [c.agent, c.model].filter(Boolean).join(" · "))],
    status(c), count(c.steps), usd(c.spent_usd), c.burn_usd_per_minute ? usd(c.burn_usd_per_minute) : "–",
  ])));
}
