"""Reading checkpoints, vocabularies and hub repositories as GGUF tensors and metadata."""
