"""Fine-tuning: planning, objectives, hard-negative mining, the training loop and model selection."""
