# Try limits on real traffic before enforcing them. Nothing is changed or refused.
# What would have happened shows as would-stop, would-nudged and so on, in headers, the log and metrics.
version: 1
mode: shadow

conversation:
  max_usd: 5
  max_steps: 100

budgets:
  - {name: daily, scope: key, window: day, max_usd: 100}

# To tune a policy with `loopfuse replay`, record the traffic. The file holds prompts and replies.
# capture: capture.jsonl
