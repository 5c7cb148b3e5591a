"""SGLang imports this from vLLM unless the CPU has AMX, and then never calls it."""

rotary_embedding = None
