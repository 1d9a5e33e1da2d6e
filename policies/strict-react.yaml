# A short ReAct task on a small model: ten steps, three minutes and two cents.
# Two cents cover few calls to a frontier model, so pair this with a cheap one such as gpt-6-luna.
version: 1

conversation:
  max_usd: 0.02
  max_steps: 10
  max_duration: 3m
  max_output_tokens_per_call: 1000
  tell_model: true         # at 70% and 90%, so that it can wrap up

timeouts:
  attempt: 30s
  reply_start: 3m

tools:
  empty_results: mark
  max_result_chars: 8000

context:
  max_input_tokens: 16k
  fit_window: true
  on_overflow: trim
