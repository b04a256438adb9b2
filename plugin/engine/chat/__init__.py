"""Tools, reasoning and structured output: what a request adds to a prompt, and how its answer is read."""
