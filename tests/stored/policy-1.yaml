version: 1
mode: enforce
upstreams:
  main:
    base_url: http://127.0.0.1:9/v1
    api_key_env: KEY
    dialect: vllm
    apis: [chat]
    price: {input: 1, output: 2, cached_input: 0.1, cache_write: 1.25, reasoning: 3}
    rate: {requests_per_minute: 60, tokens_per_minute: 100k, max_concurrent: 4}
    headers: {X-Team: blue}
    ca_file: ca.pem
models:
  big: {upstream: main, name: large, price: {input: 8, output: 40}, context_window: 400k, max_output_tokens: 64k, fallbacks: [small]}
  small: {tools: false, images: false}
unknown_models: refuse
conversation:
  {max_usd: $5, max_total_tokens: 1m, window: day, max_steps: 50, max_duration: 3m, max_output_tokens_per_call: 1000,
   warn_at: [50%], tell_model: true, downgrade_at: 0.6, restart_window: 5s, idle_expiry: 1d}
budgets: [{name: daily, scope: key, window: day, max_usd: 100}]
loops:
  {enabled: true, sensitivity: low, exempt_tools: ["wait*"], nudge: true, temperature: 1, model: big,
   openings_per_minute: 30, on_same_opening: stop,
   notes: {repeat: a, cycle: b, same_result: c, same_error: d, same_thought: e, empty: f, advice: g}}
tools:
  {invalid_calls: reask, empty_results: mark, max_result_chars: 8k, invented_observations: cut, min_steps: 2,
   final_markers: ["DONE"]}
context: {max_input_tokens: 16k, max_messages: 40, fit_window: true, keep_steps: 3, digest_model: small, on_overflow: trim}
retries: {attempts: 2, base_delay: 1s, max_delay: 10s, max_wait: 1m, fallback_after: 5s, budget: 20%}
timeouts: {connect: 2s, reply_start: 5m, attempt: 30s, idle: 1m}
on_stop: answer
on_failure: answer
answers: {stop: Stopped., failure: Failed.}
routes:
  - {alias: auto, keywords: [prove], min_input_tokens: 1, max_input_tokens: 9k, tools: true, images: false, model: big, timeouts: {idle: 2m}}
  - {alias: auto, model: small}
passthrough: ["/v1/audio/*"]
agents:
  a: {key_env: A_KEY, models: [small], requests_per_minute: 10, max_concurrent: 2, budgets: [{name: own, scope: agent, max_usd: 1}]}
  b: {key_sha256: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", mode: shadow}
alerts: [{url: "http://127.0.0.1:9/hook", format: slack, events: [stop]}, {url_env: HOOK}]
on_ledger_failure: allow
drain_timeout: 10s
capture: calls.jsonl
