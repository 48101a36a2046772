"""Fine-tuning and evaluation of embedders and rerankers."""
