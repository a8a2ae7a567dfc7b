"""`Linear` and `Embedding` layers, their tensor-parallel shards, and background quantization."""
