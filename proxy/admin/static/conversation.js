import { badge, count, el, empty, fill, seconds, table, usd, $ } from "./dom.js";
import { status } from "./overview.js";

export function drawConversation(c, chosen, capture) {
  const stopped = c.status === "stopped";
  const why = c.code === "stopped_by_operator" ? "An operator stopped this run." : c.reason;
  const spent = c.max_usd === null ? usd(c.spent_usd) : `${usd(c.spent_usd)} of ${usd(c.max_usd)}`;
  fill("detail-head",
    el(".row.wrap", el("h2.name", c.label || c.id), status(c)),
    el("p.muted", `${c.agent} · ${c.model} · ${count(c.steps)} steps · ${count(c.tokens)} tokens · ${spent}`),
    why && el("p.why.bad", why),
    !c.reason && c.looping && el("p.why.warn", `Flagged as looping: it ${c.looping}.`));
  $("stop").hidden = stopped;
  $("resume").hidden = $("more").hidden = !stopped;

  const columns = [["Step"], ["Tool"], ["Guards"], ["Model", "extra"], ["Tokens", "number.extra"], ["Cost", "number"], ["Time", "number.extra"]];
  fill("timeline", c.calls.length ? table(columns, c.calls.map((call, index) => [
    `tr.${call.repeating ? "repeating" : ""}.${index === chosen ? "chosen" : ""}`, { "data-index": index },
    el("button.link", { "data-key": index, tabindex: index === chosen ? 0 : -1, "aria-label": `Step ${call.step}` }, String(call.step)),
    el("code", call.tools.join(", ")), verdicts(call), call.answered_by || "–",
    count(call.input_tokens + call.output_tokens), (call.estimated ? "~" : "") + usd(call.cost_usd), seconds(call.seconds),
  ])) : empty("No call has finished yet."));
  fill("step", c.calls[chosen] && step(c.calls[chosen], capture));
}

function verdicts(call) {
  return el(".row.wrap.tight",
    call.code && badge("bad", call.code),
    call.repeating && badge("warn", "↻ repeats"),
    [...call.actions, ...call.findings].map((name) => badge("note", name)));
}

function step(call, capture) {
  const tokens = `${count(call.input_tokens)} tokens in, ${count(call.output_tokens)} out`;
  const facts = [call.answered_by, tokens, seconds(call.seconds), call.limit && `bound by ${call.limit}`];
  const texts = Object.entries(call.texts);
  return [
    el("h3", `Step ${call.step} `, el("span.muted", facts.filter(Boolean).join(" · "))),
    call.why && el("p", `No progress before this call: the run ${call.why}.`),
    texts.length > 0 && el("dl", texts.flatMap(([name, text]) => [el("dt", name), el("dd", text)])),
    !texts.length && !capture && el("p.muted", "Thoughts, actions and observations show here when capture is set in the policy."),
  ];
}
