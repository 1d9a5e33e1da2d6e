# Long coding runs: many steps, large prompts, and tools that wait for builds.
version: 1

conversation:
  max_usd: 50
  max_steps: 1000
  max_duration: 4h
  tell_model: true

budgets:
  - {name: daily, scope: key, window: day, max_usd: 200}
  - {name: monthly, scope: key, window: month, max_usd: 2000}

loops:
  exempt_tools: ["wait*", "sleep*"]   # add the tools with which your agent watches a background job

retries:
  attempts: 5
  max_wait: 5m

context:
  on_overflow: error       # coding agents compact their own history when they see this error
