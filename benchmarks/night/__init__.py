"""Each hazard of a night, met by each real agent: alone, and under ``tideover run`` at default settings."""
