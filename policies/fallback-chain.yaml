# Callers ask for gpt-6.3-astra. If it fails, the others answer in order; the cheaper ones also do when money runs low.
# A caller's key never goes to another upstream, so the proxy holds the keys here.
version: 1

upstreams:
  openai:
    api_key_env: OPENAI_API_KEY
  anthropic:
    api_key_env: ANTHROPIC_API_KEY

models:
  gpt-6.3-astra:
    upstream: openai
    fallbacks: [claude-sonnet-5-5, gpt-6-luna]
  claude-sonnet-5-5:
    upstream: anthropic
  gpt-6-luna:
    upstream: openai

conversation:
  max_usd: 10
  downgrade_at: 80%

retries:
  attempts: 2              # for each model
  fallback_after: 10s      # of waiting on 429s
