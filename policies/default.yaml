# The built-in policy, written out. Every key is optional, and null turns a limit off.
# `loopfuse schema` describes every key, and gives your editor completion.
version: 1
mode: enforce              # shadow: meter and report, but change and refuse nothing

# Without upstreams, calls go to OpenAI (and /v1/messages to Anthropic) with the caller's own key.
# upstreams:
#   local:
#     base_url: http://localhost:11434/v1
#     dialect: ollama
#     price: {input: 0, output: 0}

conversation:
  max_usd: 25
  max_steps: 250           # model calls since a person last spoke
  max_duration: null       # such as 30m
  warn_at: [70%, 90%]
  downgrade_at: 80%        # needs fallbacks under models; see the fallback-chain preset

budgets:
  - {name: daily, scope: key, window: day, max_usd: 100}

loops:
  enabled: true
  exempt_tools: []         # globs of tools that may repeat freely, such as "wait_*"

retries:
  attempts: 3

on_stop: error             # answer: end a stopped run with a last answer instead
