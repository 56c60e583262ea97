"""The fine-tuning recipe beside the Hugging Face Trainer."""
