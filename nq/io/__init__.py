"""GGUF, safetensors, UQFF and imatrix files: read by memory mapping, and written atomically."""
