"""Text processing: normalization, overlap detection, tokenization, chunking and batch packing."""
