"""Names and keywords that scripts for transformers and PEFT use, and that BERT itself does not need."""
