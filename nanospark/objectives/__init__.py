"""A dataset, a model, its first weights and how it is saved: for next-token prediction, chat and denoising."""
