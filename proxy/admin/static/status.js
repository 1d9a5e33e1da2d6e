// How a conversation is named and its status shown, in the list and in its own panel.

import { badge } from "./dom.js";

const CAUSES = {
  loop_detected: "loop", budget_exceeded: "budget", request_too_costly: "too costly", step_limit: "steps", time_limit: "time",
  stopped_by_operator: "operator",
};

export const nameOf = (c) => c.label || c.id.slice(0, 8);
export const tagsOf = (c) => Object.entries(c.tags).map(([name, value]) => `${name}=${value}`);
export const cause = (code) => CAUSES[code] ?? code;

export function status(c) {
  if (c.status === "stopped") return badge("bad", `stopped: ${cause(c.code)}`);
  if (c.status === "paused") return badge("warn", "paused");
  if (c.status === "finished") return badge("plain", "finished");
  if (c.looping) return badge("warn", "looping");
  return c.idle_seconds > 600 && !c.calls_in_flight ? badge("plain", "idle") : badge("good", "running");
}

export const wouldStop = (c) => c.would_stop && badge("note", `would stop: ${cause(c.would_stop.code)}`);
