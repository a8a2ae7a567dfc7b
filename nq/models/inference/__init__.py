"""Running a model: the decoder, its KV cache, generation and evaluation."""
