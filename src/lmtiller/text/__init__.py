"""Reading files as streams, tokenizers, vocabularies and batches."""
