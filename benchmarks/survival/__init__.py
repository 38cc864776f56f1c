"""Which clients finish a task through which faults: alone, behind LiteLLM and behind tideover."""
