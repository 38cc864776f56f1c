"""What the proxy costs, beside nginx and LiteLLM."""
