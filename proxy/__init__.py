"""loopfuse, a guarding proxy for LLM agents. The package offers no Python API: use the `loopfuse` command."""
